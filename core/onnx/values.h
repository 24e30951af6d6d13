#pragma once

#include <absl/status/statusor.h>
#include <onnxruntime_cxx_api.h>

#include <optional>

#include "core/runtime/budget.h"
#include "tensorops/tensor.h"

// Between our tensors and ONNX Runtime's. These may throw what the runtime throws.
namespace tensorops::onnx {

// None if we have no such dtype.
std::optional<DType> DTypeOfElement(ONNXTensorElementDataType type);

// Views numbers, so `tensor` must outlive the result. The runtime needs its own copy of strings.
Ort::Value ToValue(const Tensor& tensor);

// A copy, because a model's output may be a view of its input or of its weights.
absl::StatusOr<Tensor> FromValue(const Ort::Value& value, Budget& budget);

}  // namespace tensorops::onnx
