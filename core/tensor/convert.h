#pragma once

#include <absl/status/statusor.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>
#include <type_traits>
#include <utility>

#include "core/tensor/builder.h"
#include "core/tensor/visit.h"

// Checked conversions among the integer and the real floating-point element types.
namespace tensorops {

template <typename T>
constexpr bool kIsFloat =
    std::is_floating_point_v<T> || std::is_same_v<T, Half> || std::is_same_v<T, Bfloat16>;

inline bool IsFloat(DType dtype) {
  return VisitDType(dtype, []<typename T>(T) { return kIsFloat<T>; });
}

inline bool IsReal(DType dtype) { return IsInteger(dtype) || IsFloat(dtype); }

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

// Under either, a float is rounded to a narrower one, and these are refused: a number out of range,
// and a fraction or a NaN for an integer.
enum class Conversion {
  // Nobody asked for it, and the numbers may be ids. So an integer is never rounded, and none is
  // made of a float so large that it may be a rounded one.
  kImplicit,
  // The user named the dtype. An integer is rounded to a float, and a whole float below 2^53 is
  // taken for an integer.
  kExplicit,
};

// From here on, several integers round to one T.
template <typename T>
constexpr double kAmbiguousFrom = static_cast<double>(uint64_t{1} << kSignificandBits<T>);

// Nothing for a fraction, a NaN, or a number out of range.
template <typename T>
std::optional<T> ToInteger(double value) {
  using Limits = std::numeric_limits<T>;
  constexpr double kEnd = 2 * static_cast<double>(uint64_t{1} << (Limits::digits - 1));
  if (!(value >= static_cast<double>(Limits::min()) && value < kEnd)) return std::nullopt;
  const auto whole = static_cast<T>(value);
  return static_cast<double>(whole) == value ? std::optional(whole) : std::nullopt;
}

// Nothing if it is refused.
template <typename To, typename From>
std::optional<To> ConvertNumber(From value, Conversion conversion = Conversion::kImplicit) {
  [[maybe_unused]] const bool is_explicit = conversion == Conversion::kExplicit;
  if constexpr (kIsInteger<From> && kIsInteger<To>) {
    return std::in_range<To>(value) ? std::optional(static_cast<To>(value)) : std::nullopt;
  } else if constexpr (kIsInteger<To>) {
    const double limit = is_explicit ? kAmbiguousFrom<double> : kAmbiguousFrom<From>;
    return std::abs(Widen(value)) < limit ? ToInteger<To>(Widen(value)) : std::nullopt;
  } else if constexpr (kIsInteger<From>) {
    // By way of a double, a float would be rounded twice.
    using Via = std::conditional_t<std::is_same_v<To, float>, float, double>;
    const std::optional<To> rounded = ConvertNumber<To>(static_cast<Via>(value));
    const bool is_taken = rounded && (is_explicit || ToInteger<From>(Widen(*rounded)) == value);
    return is_taken ? rounded : std::nullopt;
  } else {
    const To narrow = Narrow<To>(Widen(value));
    if (std::isinf(Widen(narrow)) && !std::isinf(Widen(value))) return std::nullopt;
    return narrow;
  }
}

// Fills `to`, which has as many elements as `from`; both dtypes must be real. Gives the index of
// the first element that is refused, if one is, and stops there.
std::optional<size_t> ConvertElements(const Tensor& from, DType dtype, TensorBuilder& to,
                                      Conversion conversion = Conversion::kImplicit);

// An implicit conversion, whose INVALID_ARGUMENT names the element. A tensor that has `dtype` is
// returned as it is.
absl::StatusOr<Tensor> ConvertNumbers(const Tensor& tensor, DType dtype);

}  // namespace tensorops
