#pragma once

#include <algorithm>
#include <cmath>
#include <optional>

namespace tensorops::load {

// Searches for the highest rate that passes. It doubles or halves the rate until one has passed and
// one has failed, and then narrows the gap between them.
class RateSearch {
 public:
  // It goes no lower than `least_rate`.
  RateSearch(double first_rate, double least_rate)
      : least_rate_(std::ceil(least_rate)), next_(std::max(std::round(first_rate), least_rate_)) {}

  // The next rate to try, a whole number. Absent when the search is over.
  std::optional<double> next() const { return next_; }

  void Report(bool held) {
    (held ? highest_held_ : lowest_failed_) = next_;
    if (!lowest_failed_) {
      next_ = *highest_held_ * 2;
    } else if (!highest_held_) {
      next_ = std::max(std::round(*lowest_failed_ / 2), least_rate_);
    } else if (*lowest_failed_ > *highest_held_ * kPrecision) {
      next_ = std::round(std::sqrt(*highest_held_ * *lowest_failed_));
    } else {
      next_.reset();
    }
    if (next_ == highest_held_ || next_ == lowest_failed_) next_.reset();
  }

 private:
  static constexpr double kPrecision = 1.05;

  double least_rate_;
  std::optional<double> next_;
  std::optional<double> highest_held_;
  std::optional<double> lowest_failed_;
};

}  // namespace tensorops::load
