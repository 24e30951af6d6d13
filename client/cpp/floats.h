#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>
#include <type_traits>

#include "tensorops/dtype.h"

// Conversions between double and the four real floating-point element types.
namespace tensorops {

template <typename T>
constexpr bool kIsFloat =
    std::is_floating_point_v<T> || std::is_same_v<T, Half> || std::is_same_v<T, Bfloat16>;

template <typename T>
struct Float16Layout {
  static constexpr int kFractionBits = std::is_same_v<T, Half> ? 10 : 7;
  static constexpr int kBias = std::is_same_v<T, Half> ? 15 : 127;
  static constexpr int kSign = 0x8000;
  static constexpr int kInfinity = (2 * kBias + 1) << kFractionBits;
  static constexpr int kNan = kInfinity | 1 << (kFractionBits - 1);
};

// Counting the implicit one.
template <typename T>
constexpr int kSignificandBits = std::is_floating_point_v<T> ? std::numeric_limits<T>::digits
                                                             : Float16Layout<T>::kFractionBits + 1;

// Exact.
template <typename T>
double Widen(T value) {
  if constexpr (std::is_floating_point_v<T>) {
    return value;
  } else {
    using Layout = Float16Layout<T>;
    const int bits = value.bits & ~Layout::kSign;
    const double sign = bits == value.bits ? 1 : -1;
    if (bits > Layout::kInfinity) return std::numeric_limits<double>::quiet_NaN();
    if (bits == Layout::kInfinity) return sign * std::numeric_limits<double>::infinity();
    const int exponent = std::max(bits >> Layout::kFractionBits, 1);
    const int significand = bits - ((exponent - 1) << Layout::kFractionBits);
    return sign * std::ldexp(significand, exponent - Layout::kBias - Layout::kFractionBits);
  }
}

// Rounds once, to the nearest, with ties to even. What is too large becomes infinite.
template <typename T>
T Narrow(double value) {
  if constexpr (std::is_floating_point_v<T>) {
    return static_cast<T>(value);
  } else {
    using Layout = Float16Layout<T>;
    if (std::isnan(value)) return {Layout::kNan};
    const int exponent = std::clamp(std::ilogb(value), 1 - Layout::kBias, Layout::kBias);
    const double significand =
        std::nearbyint(std::ldexp(std::abs(value), Layout::kFractionBits - exponent));
    // Adding lets a significand that rounded up carry into the exponent.
    const double bits = ((exponent + Layout::kBias - 1) << Layout::kFractionBits) + significand;
    const auto magnitude = static_cast<int>(std::min<double>(bits, Layout::kInfinity));
    return {static_cast<uint16_t>(std::signbit(value) ? magnitude | Layout::kSign : magnitude)};
  }
}

// Nothing if a finite number would become infinite.
template <typename T>
std::optional<T> NarrowWithinRange(double value) {
  const T narrow = Narrow<T>(value);
  if (std::isinf(Widen(narrow)) && !std::isinf(value)) return std::nullopt;
  return narrow;
}

}  // namespace tensorops
