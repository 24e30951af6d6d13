#include "client/load/report/report.h"

#include <cmath>

#include "client/load/measures/step.h"
#include "client/load/report/chart.h"

namespace tensorops::load {
namespace {

constexpr int kPageWidth = 960;

constexpr char kPage[] = R"(<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Load test: {title}</title>
<style>body {{ max-width: {width}px }}{page_style}{chart_style}</style>
</head>
<body>
{body}</body>
</html>
)";

constexpr char kPageStyle[] = R"(
:root { color-scheme: light dark; --page: #fff; --text: #1b1f24; --muted: #59626c;
  --rule: #e1e5e9; --good: #17753a; --bad: #c22b2b; --warning: #b07800 }
@media (prefers-color-scheme: dark) {
  :root { --page: #14171b; --text: #e4e8ec; --muted: #9aa4af; --rule: #2d333a; --good: #52c27a;
    --bad: #f27878 }
}
body { margin: 32px auto; padding: 0 16px; background: var(--page); color: var(--text);
  font: 15px/1.5 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { margin: 0; font-size: 26px }
h2 { margin: 36px 0 8px; font-size: 19px }
p { margin: 10px 0 }
.passed { color: var(--good) }
.failed { color: var(--bad) }
.headline { font-size: 18px }
.setup { margin: 0; color: var(--muted) }
details .setup { margin: 14px 0 6px; font-size: 13px }
.problem, .warning { padding-left: 12px; border-left: 3px solid var(--bad) }
.warning { border-color: var(--warning) }
.table { margin-top: 14px; overflow-x: auto }
table { width: 100%; border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: 5px 10px; border-bottom: 1px solid var(--rule); text-align: right;
  vertical-align: top; white-space: nowrap }
th { color: var(--muted); font-weight: 600 }
tr > :first-child { padding-left: 0; text-align: left }
tr > :last-child { min-width: 11em; padding-left: 24px; text-align: left; white-space: normal }
details { padding: 10px 0; border-bottom: 1px solid var(--rule) }
summary { cursor: pointer; font-weight: 600 }
summary span { display: inline-block; margin-left: 16px; color: var(--muted); font-weight: 400 }
.pair { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(400px, 100%), 1fr));
  column-gap: 24px }
)";

const Axis kLatencyAxis = {"Latency", Scale::kLatency};
const Axis kTimeAxis = {"Seconds after warm-up", Scale::kNumber};

std::string Paragraph(std::string_view style, std::string_view text) {
  return fmt::format("<p class=\"{}\">{}</p>\n", style, Escaped(text));
}

std::string TableHtml(const Table& table) {
  const auto row_html = [](std::string_view tag, const std::vector<std::string>& cells) {
    std::string html = "<tr>";
    for (const std::string& cell : cells) html += fmt::format("<{0}>{1}</{0}>", tag, Escaped(cell));
    return html + "</tr>\n";
  };
  std::string html = R"(<div class="table"><table>)" + row_html("th", table.header);
  for (const auto& row : table.rows) html += row_html("td", row);
  return html + "</table></div>\n";
}

Chart LatencyAgainstThroughput(const Report& report) {
  Chart chart{
      "Latency against throughput", {"Good replies a second", Scale::kNumber}, kLatencyAxis};
  for (const Percentile& percentile : {kP50, kP99, kP999}) {
    Series& series = chart.series.emplace_back(Series{std::string(percentile.name)});
    for (const Step& step : report.steps) {
      // A search's probe is a closed loop, whose latency is not comparable.
      if (report.plan.searches() && !step.load.is_open()) continue;
      if (step.total.latency.count() == 0) continue;
      const Duration latency = step.total.latency.Quantile(percentile.fraction);
      series.points.push_back({step.throughput(), ToSeconds(latency),
                               fmt::format("{}: {} of {}", LoadText(step.load), percentile.name,
                                           DurationText(latency))});
    }
  }
  if (const auto limit = report.plan.thresholds.max_p99) chart.limit = ToSeconds(*limit);
  return chart;
}

// The curve ends at the slowest call, where the samples run out.
Series PercentileCurve(std::string name, const Histogram& latency) {
  constexpr double kPointsPerNine = 24;
  Series series{std::move(name)};
  const double last = std::log10(static_cast<double>(latency.count())) * kPointsPerNine;
  for (int i = 0; i <= last; ++i) {
    const double fraction = 1 - std::pow(10, -i / kPointsPerNine);
    const bool is_last = i + 1 > last;
    series.points.push_back({fraction, ToSeconds(latency.Quantile(is_last ? 1 : fraction))});
  }
  return series;
}

Chart Percentiles(const Scenario& scenario, const Step& step) {
  Chart chart{"Latency by percentile", {"Share of calls", Scale::kPercentile}, kLatencyAxis};
  chart.series.push_back(PercentileCurve("all calls", step.total.latency));
  if (scenario.calls.size() > 1 && scenario.calls.size() < kChartColours) {
    for (size_t i = 0; i < scenario.calls.size(); ++i) {
      chart.series.push_back(PercentileCurve(scenario.calls[i].name, step.kinds[i].latency));
    }
  }
  return chart;
}

double Middle(const Interval& interval) { return ToSeconds(interval.start + interval.length / 2); }

Chart ThroughputTimeline(const Step& step) {
  Series replies{"good replies"};
  Series errors{"errors"};
  for (const Interval& interval : step.timeline) {
    replies.points.push_back({Middle(interval), interval.PerSecond(interval.replies)});
    errors.points.push_back({Middle(interval), interval.PerSecond(interval.errors)});
  }
  return {"Throughput over time", kTimeAxis, {"Calls a second", Scale::kNumber}, {replies, errors}};
}

Chart LatencyTimeline(const Step& step) {
  Chart chart{"Latency over time", kTimeAxis, kLatencyAxis};
  for (const Percentile& percentile : {kP50, kP99}) {
    Series& series = chart.series.emplace_back(Series{std::string(percentile.name)});
    for (const Interval& interval : step.timeline) {
      if (interval.latency.count() == 0) continue;
      series.points.push_back(
          {Middle(interval), ToSeconds(interval.latency.Quantile(percentile.fraction))});
    }
  }
  return chart;
}

std::string StrainText(const Step& step) {
  std::string text = fmt::format("The tester's busiest thread wanted a CPU {:.0f}% of the time.",
                                 100 * step.generator.busiest_thread);
  if (step.generator.send_delay.count() == 0) return text;
  return text + fmt::format(" It sent 99% of the calls within {} of when they were due.",
                            DurationText(step.generator.send_delay.Quantile(0.99)));
}

std::string StepHtml(const Report& report, const CheckedStep& step) {
  const Scenario& scenario = report.plan.scenario;
  std::string digest = NumberText(step.throughput()) + " replies/s";
  if (step.total.latency.count() > 0) {
    digest += ", p99 " + DurationText(step.total.latency.Quantile(0.99));
  }
  std::string html = fmt::format("<details{}><summary>{}<span>{}</span><span>{}</span></summary>\n",
                                 &step == &FeaturedStep(report) ? " open" : "", LoadText(step.load),
                                 digest, StepNotes(report, step));
  for (const std::string& breach : step.breaches) html += Paragraph("problem", breach);
  html += TableHtml(CallsTable(scenario, step));
  html += ChartHtml(Percentiles(scenario, step), kPageWidth, 300);
  html += R"(<div class="pair">)" + ChartHtml(ThroughputTimeline(step), kPageWidth / 2, 250) +
          ChartHtml(LatencyTimeline(step), kPageWidth / 2, 250) + "</div>\n";
  return html + Paragraph("setup", StrainText(step)) + "</details>\n";
}

}  // namespace

std::string HtmlReport(const Report& report) {
  std::string body = fmt::format("<h1>Load test <span class=\"{0}\">{0}</span></h1>\n",
                                 report.problems.empty() ? "passed" : "failed");
  if (report.best) body += Paragraph("headline", Headline(report));
  for (const std::string& line : SetupLines(report)) body += Paragraph("setup", line);
  body += Paragraph("setup", absl::FormatTime("%F %T UTC", report.start_time, absl::UTCTimeZone()));
  for (const std::string& problem : report.problems) body += Paragraph("problem", problem);
  for (const std::string& warning : report.warnings) body += Paragraph("warning", warning);

  if (report.steps.size() > 1) body += ChartHtml(LatencyAgainstThroughput(report), kPageWidth, 340);
  body += TableHtml(StepsTable(report));
  if (const Table errors = ErrorsTable(report); !errors.rows.empty()) {
    body += "<h2>Errors</h2>\n" + TableHtml(errors);
  }
  body += "<h2>Each step</h2>\n";
  for (const CheckedStep& step : report.steps) body += StepHtml(report, step);
  return fmt::format(kPage, fmt::arg("title", Escaped(report.plan.scenario.name)),
                     fmt::arg("width", kPageWidth), fmt::arg("page_style", kPageStyle),
                     fmt::arg("chart_style", &kChartStyle[0]), fmt::arg("body", body));
}

}  // namespace tensorops::load
