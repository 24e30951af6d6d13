#pragma once

#include <chrono>

namespace tensorops::load {

using Clock = std::chrono::steady_clock;
using Duration = std::chrono::nanoseconds;

inline double ToSeconds(Duration duration) {
  return std::chrono::duration<double>(duration).count();
}

inline double ToMilliseconds(Duration duration) {
  return std::chrono::duration<double, std::milli>(duration).count();
}

inline Duration FromSeconds(double seconds) {
  return std::chrono::round<Duration>(std::chrono::duration<double>(seconds));
}

}  // namespace tensorops::load
