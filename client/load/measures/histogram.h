#pragma once

#include <algorithm>
#include <bit>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <vector>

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

// Counts durations in buckets whose width grows with their value, as HdrHistogram does, so that any
// number of them takes a few kilobytes and none is clipped.
class Histogram {
 public:
  void Record(Duration duration) {
    duration = std::max(duration, Duration::zero());
    const size_t bucket = BucketOf(static_cast<uint64_t>(duration.count()));
    if (bucket >= counts_.size()) counts_.resize(bucket + 1);
    ++counts_[bucket];
    ++count_;
    max_ = std::max(max_, duration);
  }

  int64_t count() const { return count_; }
  Duration max() const { return max_; }

  // The least duration that `fraction` of the samples do not exceed. It is never too low, and at
  // most 1/128 too high. Zero if there are no samples.
  Duration Quantile(double fraction) const {
    // Without the margin, a product that should be whole could round up to the next rank.
    const double rank = std::max(1.0, std::ceil(fraction * static_cast<double>(count_) - 1e-6));
    int64_t seen = 0;
    for (size_t bucket = 0; bucket < counts_.size(); ++bucket) {
      seen += counts_[bucket];
      if (static_cast<double>(seen) >= rank) return std::min(max_, Duration(LargestIn(bucket)));
    }
    return max_;
  }

 private:
  // Each doubling of the value is cut into 2^kPrecisionBits buckets.
  static constexpr size_t kPrecisionBits = 7;

  static size_t BucketOf(uint64_t value) {
    const size_t shift = std::bit_width((value >> kPrecisionBits) | 1) - 1;
    return (shift << kPrecisionBits) + (value >> shift);
  }

  static uint64_t LargestIn(size_t bucket) {
    const size_t shift = std::max<size_t>(bucket >> kPrecisionBits, 1) - 1;
    return ((bucket - (shift << kPrecisionBits) + 1) << shift) - 1;
  }

  std::vector<int64_t> counts_;
  int64_t count_ = 0;
  Duration max_ = {};
};

}  // namespace tensorops::load
