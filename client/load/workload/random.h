#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <random>

namespace tensorops::load {

using Random = std::mt19937_64;

// Draws ranks from 0 to `count` - 1, each with a chance in proportion to (rank + 1)^-exponent. An
// exponent of zero is uniform. Abseil's distribution needs one above 1, and real traffic is often
// below; this is Hörmann and Derflinger's rejection-inversion, which takes any and needs no table.
class Zipf {
 public:
  Zipf(uint64_t count, double exponent)
      : count_(count),
        exponent_(exponent),
        least_area_(Area(1.5) - 1),
        most_area_(Area(static_cast<double>(count) + 0.5)),
        squeeze_(2 - InverseArea(Area(2.5) - Height(2))) {}

  uint64_t Draw(Random& random) const {
    if (exponent_ == 0) return std::uniform_int_distribution<uint64_t>(0, count_ - 1)(random);
    while (true) {
      const double area = std::uniform_real_distribution(least_area_, most_area_)(random);
      const double x = InverseArea(area);
      const double nearest = std::clamp(std::round(x), 1.0, static_cast<double>(count_));
      if (nearest - x <= squeeze_ || area >= Area(nearest + 0.5) - Height(nearest)) {
        return static_cast<uint64_t>(nearest) - 1;
      }
    }
  }

 private:
  double Height(double x) const { return std::pow(x, -exponent_); }

  // The integral of Height from 1 to x, in a form that stays accurate near an exponent of 1.
  double Area(double x) const {
    const double power = 1 - exponent_;
    return power == 0 ? std::log(x) : std::expm1(power * std::log(x)) / power;
  }

  double InverseArea(double area) const {
    const double power = 1 - exponent_;
    return std::exp(power == 0 ? area : std::log1p(std::max(power * area, -1.0)) / power);
  }

  uint64_t count_;
  double exponent_;
  double least_area_;
  double most_area_;
  // A draw no further than this below a rank is certain to be accepted.
  double squeeze_;
};

}  // namespace tensorops::load
