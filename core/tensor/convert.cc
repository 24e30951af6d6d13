#include "core/tensor/convert.h"

#include "core/base/status.h"

namespace tensorops {
namespace {

template <typename T>
constexpr bool kIsReal = kIsInteger<T> || kIsFloat<T>;

template <typename From, typename To>
std::optional<size_t> ConvertEach(std::span<const From> from, std::span<To> to,
                                  Conversion conversion) {
  // The usual conversion. Without a branch the loop is vectorised, and only an infinity needs more.
  if constexpr (std::is_floating_point_v<From> && std::is_floating_point_v<To>) {
    int has_infinity = 0;
    for (size_t i = 0; i < from.size(); ++i) {
      to[i] = static_cast<To>(from[i]);
      has_infinity |= std::abs(to[i]) > std::numeric_limits<To>::max() ? 1 : 0;
    }
    if (has_infinity == 0) return std::nullopt;
  }
  for (size_t i = 0; i < from.size(); ++i) {
    const std::optional<To> element = ConvertNumber<To>(from[i], conversion);
    if (!element) return i;
    to[i] = *element;
  }
  return std::nullopt;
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

std::optional<size_t> ConvertElements(const Tensor& from, DType dtype, TensorBuilder& to,
                                      Conversion conversion) {
  return VisitDType(from.dtype(), [&]<typename From>(From) {
    return VisitDType(dtype, [&]<typename To>(To) -> std::optional<size_t> {
      if constexpr (kIsReal<From> && kIsReal<To>) {
        return ConvertEach(from.values<From>(), to.values<To>(), conversion);
      }
      return 0;
    });
  });
}

absl::StatusOr<Tensor> ConvertNumbers(const Tensor& tensor, DType dtype) {
  if (tensor.dtype() == dtype) return tensor;
  if (!IsReal(tensor.dtype()) || !IsReal(dtype)) {
    return InvalidArgument("it is {}, which does not convert to {}", DTypeName(tensor.dtype()),
                           DTypeName(dtype));
  }
  TensorBuilder builder(dtype, tensor.shape(), tensor.size());
  if (const std::optional<size_t> refused = ConvertElements(tensor, dtype, builder)) {
    return Refuse(tensor, *refused, dtype);
  }
  return std::move(builder).Finish();
}

}  // namespace tensorops
