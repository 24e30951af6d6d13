#pragma once

#include <algorithm>
#include <limits>

namespace tensorops {

// An estimate of what an op will do, made from its operands' shapes before it runs. A server
// chooses a call's thread by it, so it need only be right within a small factor, and should err on
// the high side. It is in floating point because a request can declare shapes of any size.
struct Work {
  static constexpr double kUnbounded = std::numeric_limits<double>::infinity();

  static constexpr Work Unknown() { return {kUnbounded}; }

  // False for NaN, which is what an unbounded count of empty things comes to.
  bool Within(double limit) const { return nanoseconds <= limit; }

  Work& operator+=(const Work& other) {
    nanoseconds += other.nanoseconds;
    offloadable_bytes = std::max(offloadable_bytes, other.offloadable_bytes);
    return *this;
  }

  // Of one core.
  double nanoseconds = 0;
  // The largest input of an op that has a GPU kernel, and so might wait for the device.
  double offloadable_bytes = 0;
};

}  // namespace tensorops
