#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstddef>

#include "core/runtime/work.h"

namespace tensorops::server {

// Predicts a model's work from its recent runs on inputs of about the same size, since its graph
// does not readily tell. Thread-safe.
class RunTimes {
 public:
  // Unknown until a run of about that size has been recorded.
  Work Estimate(double input_bytes) const {
    if (!std::isfinite(input_bytes)) return Work::Unknown();
    const double rate = rates_[Bucket(input_bytes)].load(std::memory_order_relaxed);
    return rate == 0 ? Work::Unknown() : Work{rate * (1 + input_bytes)};
  }

  // A slow run counts at once, and a fast one only gradually.
  void Record(double input_bytes, double nanoseconds) {
    std::atomic<double>& rate = rates_[Bucket(input_bytes)];
    const double latest = nanoseconds / (1 + input_bytes);
    rate.store(std::max(latest, (latest + rate.load(std::memory_order_relaxed)) / 2),
               std::memory_order_relaxed);
  }

 private:
  static constexpr int kBuckets = 32;

  static size_t Bucket(double input_bytes) {
    return static_cast<size_t>(std::min(std::ilogb(1 + input_bytes), kBuckets - 1));
  }

  // In nanoseconds for each byte, by the logarithm of the inputs' size.
  std::array<std::atomic<double>, kBuckets> rates_ = {};
};

}  // namespace tensorops::server
