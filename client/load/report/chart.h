#pragma once

#include <absl/strings/str_replace.h>
#include <optional>
#include <string>
#include <string_view>
#include <vector>
#include "client/io/text.h"

namespace tensorops::load {

// What an axis measures, which decides its scale and its labels.
enum class Scale {
  // Linear, from zero.
  kNumber,
  // Seconds, logarithmic.
  kLatency,
  // A fraction below 1, stretched so that 0.9, 0.99 and 0.999 are evenly spaced.
  kPercentile,
};

struct Axis {
  std::string title;
  Scale scale;
};

struct Point {
  double x;
  double y;
  // A point with a label gets a marker, with the label as its tooltip.
  std::string label = {};
};

struct Series {
  std::string name;
  std::vector<Point> points = {};
};

struct Chart {
  std::string title;
  Axis x;
  Axis y;
  // At most kChartColours.
  std::vector<Series> series = {};
  // The y value of a horizontal dashed line.
  std::optional<double> limit = {};
};

constexpr size_t kChartColours = 6;

// A line chart, as a <figure> that needs kChartStyle. It escapes all text.
std::string ChartHtml(const Chart& chart, int width, int height);

extern const char kChartStyle[];

// Any bytes, as HTML that shows them and does nothing else, in an element or a quoted attribute.
inline std::string Escaped(std::string_view text) {
  return absl::StrReplaceAll(
      cli::Printable(text),
      {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}, {"'", "&#39;"}});
}

}  // namespace tensorops::load
