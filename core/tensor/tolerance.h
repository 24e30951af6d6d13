#pragma once

#include <cmath>
#include <cstddef>

#include "core/tensor/convert.h"

namespace tensorops {

// How far a float that a model has computed may be from the expected one.
struct Tolerance {
  double rtol = 0;
  double atol = 0;

  // NaN matches only NaN, and an infinity only itself.
  bool Allows(double given, double expected) const {
    if (!std::isfinite(given) || !std::isfinite(expected)) {
      return given == expected || (std::isnan(given) && std::isnan(expected));
    }
    return std::abs(given - expected) <= atol + rtol * std::abs(expected);
  }

  // For one element of two tensors of the same dtype, which must be a float's.
  bool Allows(const Tensor& given, const Tensor& expected, size_t index) const {
    return VisitDType(given.dtype(), [&]<typename T>(T) {
      if constexpr (kIsFloat<T>) {
        return Allows(Widen(given.values<T>()[index]), Widen(expected.values<T>()[index]));
      } else {
        return false;
      }
    });
  }
};

}  // namespace tensorops
