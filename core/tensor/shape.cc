#include "core/tensor/shape.h"

#include "core/base/status.h"
#include "core/tensor/visit.h"

namespace tensorops {
namespace {

template <typename Items, typename Print>
std::string JoinFirst(size_t shown, const Items& items, Print print) {
  std::string text;
  for (size_t i = 0; i < items.size(); ++i) {
    if (i != 0) text += ", ";
    if (i == shown) return text + "...";
    text += print(items[i]);
  }
  return text;
}

template <typename T>
std::string ElementText(T element) {
  if constexpr (std::is_arithmetic_v<T>) {
    return fmt::format("{}", element);
  } else if constexpr (std::is_same_v<T, std::string_view>) {
    return Quoted(element);
  } else if constexpr (requires { element.bits; }) {
    return fmt::format("{:#06x}", element.bits);
  } else {
    return fmt::format("{}{:+}j", element.real(), element.imag());
  }
}

}  // namespace

absl::StatusOr<size_t> CountElements(const Shape& shape) {
  if (shape.size() > kMaxRank) {
    return InvalidArgument("shape has {} axes, but at most {} are allowed", shape.size(), kMaxRank);
  }
  int64_t product = 1;
  bool empty = false;
  for (const int64_t size : shape) {
    if (size < 0) {
      return InvalidArgument("shape {} has the size {}, but sizes must be 0 or more",
                             ShapeText(shape), size);
    }
    if (size == 0) {
      empty = true;
    } else if (__builtin_mul_overflow(product, size, &product)) {
      return InvalidArgument("shape {} has sizes that multiply past the limit of 2^63 - 1",
                             ShapeText(shape));
    }
  }
  return empty ? 0 : static_cast<size_t>(product);
}

Shape Concatenate(const Shape& outer, const Shape& inner) {
  Shape shape = outer;
  shape.insert(shape.end(), inner.begin(), inner.end());
  return shape;
}

std::string ShapeText(const Shape& shape) {
  return fmt::format("[{}]", JoinFirst(8, shape, ElementText<int64_t>));
}

std::string TypeText(DType dtype, const Shape& shape) {
  return fmt::format("{} {}", DTypeName(dtype), ShapeText(shape));
}

std::string ElementsText(const Tensor& tensor) {
  return VisitDType(tensor.dtype(), [&]<typename T>(T) {
    return JoinFirst(std::is_same_v<T, std::string_view> ? 1 : 4, tensor.values<T>(),
                     ElementText<T>);
  });
}

std::string Summary(const Tensor& tensor) {
  return fmt::format("{} {{{}}}", TypeText(tensor), ElementsText(tensor));
}

}  // namespace tensorops
