#pragma once

#include <absl/status/statusor.h>

#include <string>

#include "tensorops/tensor.h"

namespace tensorops {

// TensorFlow's limit.
constexpr size_t kMaxRank = 254;

// INVALID_ARGUMENT for a negative size or too many axes, or if the sizes that are not zero
// multiply past 2^63 - 1. So no product over some of a checked shape's axes can overflow.
absl::StatusOr<size_t> CountElements(const Shape& shape);

// The axes of `outer`, then those of `inner`.
Shape Concatenate(const Shape& outer, const Shape& inner);

// "[2, 3]", cut short if there are many axes.
std::string ShapeText(const Shape& shape);

// "DT_FLOAT [2, 3]".
std::string TypeText(DType dtype, const Shape& shape);
inline std::string TypeText(const Tensor& tensor) {
  return TypeText(tensor.dtype(), tensor.shape());
}

// For errors: "7, 8", with only the first few elements.
std::string ElementsText(const Tensor& tensor);
// The same with its type: "DT_INT64 [2] {7, 8}".
std::string Summary(const Tensor& tensor);

}  // namespace tensorops
