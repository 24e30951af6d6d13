#pragma once

#include <fmt/core.h>

#include <string>

#include "client/load/step.h"

// Quantities as people read them.
namespace tensorops::load {

// To three digits: "152 us", "1.5 ms", "2.01 s".
inline std::string DurationText(Duration duration) {
  const double seconds = ToSeconds(duration);
  if (seconds < 0.9995e-3) return fmt::format("{:.3g} us", seconds * 1e6);
  if (seconds < 0.9995) return fmt::format("{:.3g} ms", seconds * 1e3);
  return seconds < 100 ? fmt::format("{:.3g} s", seconds) : fmt::format("{:.0f} s", seconds);
}

// "0.25", "12,345".
inline std::string NumberText(double number) {
  if (number < 100) return fmt::format("{:.3g}", number);
  std::string text = fmt::format("{:.0f}", number);
  for (size_t end = text.size(); end > 3; end -= 3) text.insert(end - 3, ",");
  return text;
}

inline std::string CountText(int64_t count) { return NumberText(static_cast<double>(count)); }

inline std::string LoadText(Load load) {
  if (load.is_open()) return NumberText(load.rate) + " calls/s";
  return CountText(load.concurrency) + (load.concurrency == 1 ? " caller" : " callers");
}

}  // namespace tensorops::load
