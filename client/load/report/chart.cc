#include "client/load/report/chart.h"

#include <algorithm>
#include <cmath>

#include "client/load/measures/step.h"

namespace tensorops::load {
namespace {

// The margins around the plot, in pixels.
constexpr int kLeft = 72;
constexpr int kRight = 28;
constexpr int kTop = 10;
constexpr int kBottom = 44;

// The roundest values that cover `least` to `most`: at least two, ascending.

std::vector<double> NumberTicks(double most) {
  if (most <= 0) most = 1;
  double step = std::pow(10, std::floor(std::log10(most / 5)));
  for (const double factor : {2.0, 2.5, 2.0}) {
    if (most / step > 6) step *= factor;
  }
  std::vector<double> ticks = {0};
  while (ticks.back() < most * (1 - 1e-9))
    ticks.push_back(step * static_cast<double>(ticks.size()));
  return ticks;
}

std::vector<double> LatencyTicks(double least, double most) {
  const bool decades_only = most > least * 300;
  std::vector<double> ticks;
  for (int exponent = -9;; ++exponent) {
    for (const int digit : {1, 2, 5}) {
      if (decades_only && digit != 1) continue;
      const double tick = digit * std::pow(10, exponent);
      if (tick <= least) ticks.clear();
      ticks.push_back(tick);
      if (tick >= most && ticks.size() > 1) return ticks;
    }
  }
}

std::vector<double> PercentileTicks(double most) {
  std::vector<double> ticks = {0, 0.9};
  while (1 - ticks.back() > (1 - most) * 1.001) ticks.push_back(1 - (1 - ticks.back()) / 10);
  return ticks;
}

// Converts values to pixel coordinates along one axis.
class AxisScale {
 public:
  AxisScale(Scale scale, const std::vector<double>& values, double first_pixel, double last_pixel)
      : scale_(scale), first_pixel_(first_pixel), last_pixel_(last_pixel) {
    const auto [least, most] = std::minmax_element(values.begin(), values.end());
    if (scale == Scale::kNumber) ticks_ = NumberTicks(*most);
    if (scale == Scale::kLatency) ticks_ = LatencyTicks(*least, *most);
    if (scale == Scale::kPercentile) ticks_ = PercentileTicks(*most);
  }

  const std::vector<double>& ticks() const { return ticks_; }

  double PixelOf(double value) const {
    const double first = Stretch(ticks_.front());
    return std::lerp(first_pixel_, last_pixel_,
                     (Stretch(value) - first) / (Stretch(ticks_.back()) - first));
  }

  std::string LabelOf(double tick) const {
    if (scale_ == Scale::kLatency) return DurationText(FromSeconds(tick));
    return scale_ == Scale::kNumber ? NumberText(tick) : fmt::format("{:.9g}%", tick * 100);
  }

 private:
  double Stretch(double value) const {
    if (scale_ == Scale::kLatency) return std::log(std::max(value, ticks_.front()));
    return scale_ == Scale::kNumber ? value : -std::log(1 - value);
  }

  Scale scale_;
  double first_pixel_;
  double last_pixel_;
  std::vector<double> ticks_;
};

class Plot {
 public:
  Plot(AxisScale x, AxisScale y) : x_(std::move(x)), y_(std::move(y)) {}

  std::string Grid(const Chart& chart) const {
    std::string svg;
    for (const double tick : x_.ticks()) {
      svg += fmt::format(R"(<path class="grid" d="M{:.1f} {:.1f}V{}"/>)", x_.PixelOf(tick),
                         bottom(), kTop);
      svg += Text(x_.PixelOf(tick), bottom() + 17, "middle", x_.LabelOf(tick));
    }
    for (const double tick : y_.ticks()) {
      svg += Rule("grid", tick) + Text(kLeft - 7, y_.PixelOf(tick) + 4, "end", y_.LabelOf(tick));
    }
    svg += Text((kLeft + right()) / 2, bottom() + 37, "middle", chart.x.title);
    svg += R"svg(<g transform="rotate(-90)">)svg" +
           Text(-(kTop + bottom()) / 2, 12, "middle", chart.y.title) + "</g>";
    if (chart.limit) {
      svg += Rule("limit", *chart.limit) + Text(kLeft + 6, y_.PixelOf(*chart.limit) + 14, "start",
                                                "p99 limit: " + y_.LabelOf(*chart.limit));
    }
    return svg;
  }

  std::string Line(const Series& series, size_t colour) const {
    std::string points;
    std::string marks;
    for (const Point& point : series.points) {
      const double x = x_.PixelOf(point.x);
      const double y = y_.PixelOf(point.y);
      points += fmt::format("{:.1f},{:.1f} ", x, y);
      // A line through one point would not show.
      if (point.label.empty() && series.points.size() > 1) continue;
      marks += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="4"><title>{}</title></circle>)", x,
                           y, Escaped(point.label));
    }
    return fmt::format(R"(<g class="series{}"><polyline points="{}"/>{}</g>)", colour, points,
                       marks);
  }

 private:
  double right() const { return x_.PixelOf(x_.ticks().back()); }
  double bottom() const { return y_.PixelOf(y_.ticks().front()); }

  std::string Rule(std::string_view style, double value) const {
    return fmt::format(R"(<path class="{}" d="M{} {:.1f}H{:.1f}"/>)", style, kLeft,
                       y_.PixelOf(value), right());
  }

  static std::string Text(double x, double y, std::string_view anchor, std::string_view text) {
    return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>)", x, y, anchor,
                       Escaped(text));
  }

  AxisScale x_;
  AxisScale y_;
};

}  // namespace

// The colours are from Okabe and Ito's palette, which colour-blind readers can tell apart.
const char kChartStyle[] = R"(
figure { margin: 20px 0 0; min-width: 0 }
figcaption { display: flex; flex-wrap: wrap; gap: 2px 14px; align-items: baseline }
figcaption b { margin-right: auto }
figcaption span { font-size: 13px }
figcaption i { display: inline-block; width: 14px; margin-right: 5px; border-top: 3px solid;
  vertical-align: middle }
figure div { overflow-x: auto }
svg { display: block; width: 100%; margin-top: 6px }
svg text { font-size: 12px; fill: var(--muted) }
.grid { stroke: var(--rule) }
.limit { stroke: var(--bad); stroke-dasharray: 5 4 }
polyline { fill: none; stroke: currentColor; stroke-width: 1.8; stroke-linejoin: round }
circle { fill: currentColor }
.series0 { color: #0072b2 } .series1 { color: #d55e00 } .series2 { color: #009e73 }
.series3 { color: #cc79a7 } .series4 { color: #e69f00 } .series5 { color: #56b4e9 }
)";

std::string ChartHtml(const Chart& chart, int width, int height) {
  std::vector<double> xs;
  std::vector<double> ys;
  for (const Series& series : chart.series) {
    for (const Point& point : series.points) {
      xs.push_back(point.x);
      ys.push_back(point.y);
    }
  }
  if (xs.empty()) return "";
  if (chart.limit) ys.push_back(*chart.limit);
  const Plot plot(AxisScale(chart.x.scale, xs, kLeft, width - kRight),
                  AxisScale(chart.y.scale, ys, height - kBottom, kTop));

  std::string legend;
  std::string lines;
  for (size_t i = 0; i < chart.series.size(); ++i) {
    legend +=
        fmt::format(R"(<span><i class="series{}"></i>{}</span>)", i, Escaped(chart.series[i].name));
    // The first series is drawn last, over the others.
    lines.insert(0, plot.Line(chart.series[i], i));
  }
  // On a narrow screen it scrolls, rather than shrink until it cannot be read.
  return fmt::format(
      R"(<figure><figcaption><b>{0}</b>{1}</figcaption><div>)"
      R"(<svg viewBox="0 0 {2} {3}" style="min-width: {4}px" role="img" aria-label="{0}">{5}{6})"
      "</svg></div></figure>\n",
      Escaped(chart.title), legend, width, height, width * 2 / 3, plot.Grid(chart), lines);
}

}  // namespace tensorops::load
