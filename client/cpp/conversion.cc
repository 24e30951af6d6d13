#include "client/cpp/conversion.h"

#include <optional>
#include <utility>

#include "client/cpp/floats.h"
#include "core/base/status.h"
#include "core/tensor/builder.h"
#include "core/tensor/visit.h"

namespace tensorops::client_internal {
namespace {

template <typename T>
constexpr bool kIsReal = kIsInteger<T> || kIsFloat<T>;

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

template <typename To, typename From>
std::optional<To> ConvertElement(From value) {
  if constexpr (kIsInteger<From> && kIsInteger<To>) {
    return std::in_range<To>(value) ? std::optional(static_cast<To>(value)) : std::nullopt;
  } else if constexpr (kIsInteger<From>) {
    const To rounded = Narrow<To>(static_cast<double>(value));
    return ToInteger<From>(Widen(rounded)) == value ? std::optional(rounded) : std::nullopt;
  } else if constexpr (kIsInteger<To>) {
    const double wide = Widen(value);
    return std::abs(wide) < kAmbiguousFrom<From> ? ToInteger<To>(wide) : std::nullopt;
  } else {
    return NarrowWithinRange<To>(Widen(value));
  }
}

// The index of the first element that cannot be converted, or else the number of elements.
template <typename To, typename From>
size_t ConvertElements(std::span<const From> from, std::span<To> to) {
  for (size_t i = 0; i < from.size(); ++i) {
    const std::optional<To> element = ConvertElement<To>(from[i]);
    if (!element) return i;
    to[i] = *element;
  }
  return from.size();
}

bool IsReal(DType dtype) {
  return VisitDType(dtype, []<typename T>(T) { return kIsReal<T>; });
}

absl::Status Refuse(const Tensor& tensor, size_t index, DType dtype) {
  std::string text;
  bool may_be_rounded = false;
  VisitDType(tensor.dtype(), [&]<typename T>(T) {
    if constexpr (kIsInteger<T>) {
      text = std::to_string(tensor.values<T>()[index]);
    } else if constexpr (kIsFloat<T>) {
      const double value = Widen(tensor.values<T>()[index]);
      text = fmt::format("{}", value);
      may_be_rounded = std::isfinite(value) && std::abs(value) >= kAmbiguousFrom<T>;
    }
  });
  if (may_be_rounded && IsInteger(dtype)) {
    return InvalidArgument("element {} is {}, which {} may already have rounded; pass it as {}",
                           index, text, DTypeName(tensor.dtype()), DTypeName(dtype));
  }
  return InvalidArgument("element {} is {}, which {} cannot hold", index, text, DTypeName(dtype));
}

}  // namespace

absl::StatusOr<Tensor> ConvertNumbers(const Tensor& tensor, DType dtype) {
  if (tensor.dtype() == dtype) return tensor;
  if (!IsReal(tensor.dtype()) || !IsReal(dtype)) {
    return InvalidArgument("it is {}, which does not convert to {}", DTypeName(tensor.dtype()),
                           DTypeName(dtype));
  }
  TensorBuilder builder(dtype, tensor.shape(), tensor.size());
  size_t converted = 0;
  VisitDType(tensor.dtype(), [&]<typename From>(From) {
    VisitDType(dtype, [&]<typename To>(To) {
      if constexpr (kIsReal<From> && kIsReal<To> && !std::is_same_v<From, To>) {
        converted = ConvertElements(tensor.values<From>(), builder.values<To>());
      }
    });
  });
  if (converted != tensor.size()) return Refuse(tensor, converted, dtype);
  return std::move(builder).Finish();
}

}  // namespace tensorops::client_internal
