#include "core/onnx/values.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>
#include <vector>

#include "core/base/status.h"
#include "core/onnx/environment.h"
#include "core/tensor/builder.h"

namespace tensorops::onnx {
namespace {

struct ElementType {
  DType ours;
  ONNXTensorElementDataType theirs;
};

constexpr std::array<ElementType, 16> kElementTypes = {{
    {DType::kFloat, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT},
    {DType::kInt64, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64},
    {DType::kInt32, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32},
    {DType::kDouble, ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE},
    {DType::kBool, ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL},
    {DType::kString, ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING},
    {DType::kHalf, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16},
    {DType::kBfloat16, ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16},
    {DType::kInt8, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8},
    {DType::kInt16, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16},
    {DType::kUint8, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8},
    {DType::kUint16, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16},
    {DType::kUint32, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT32},
    {DType::kUint64, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT64},
    {DType::kComplex64, ONNX_TENSOR_ELEMENT_DATA_TYPE_COMPLEX64},
    {DType::kComplex128, ONNX_TENSOR_ELEMENT_DATA_TYPE_COMPLEX128},
}};

absl::StatusOr<Tensor> CopyStrings(const Ort::Value& value, TensorBuilder views, Budget& budget) {
  const size_t bytes = value.GetStringTensorDataLength();
  RETURN_IF_ERROR(budget.Charge("output", bytes));
  const auto text = std::make_shared<std::string>(bytes, 0);
  char* next = text->data();
  for (size_t i = 0; i < views.size(); ++i) {
    const size_t length = value.GetStringTensorElementLength(i);
    value.GetStringTensorElement(length, i, next);
    views.values<std::string_view>()[i] = {next, length};
    next += length;
  }
  return std::move(views).Finish(text);
}

}  // namespace

std::optional<DType> DTypeOfElement(ONNXTensorElementDataType type) {
  const auto entry = std::ranges::find(kElementTypes, type, &ElementType::theirs);
  return entry == kElementTypes.end() ? std::nullopt : std::optional(entry->ours);
}

Ort::Value ToValue(const Tensor& tensor) {
  const auto type = std::ranges::find(kElementTypes, tensor.dtype(), &ElementType::ours)->theirs;
  if (tensor.dtype() != DType::kString) {
    // The runtime never writes to an input.
    return Ort::Value::CreateTensor(CpuMemory(), const_cast<char*>(tensor.bytes().data()),
                                    tensor.bytes().size(), tensor.shape().data(), tensor.rank(),
                                    type);
  }
  Ort::Value value =
      Ort::Value::CreateTensor(TensorAllocator(), tensor.shape().data(), tensor.rank(), type);
  for (size_t i = 0; i < tensor.size(); ++i) {
    const std::string_view text = tensor.values<std::string_view>()[i];
    std::ranges::copy(text, value.GetResizedStringTensorElementBuffer(i, text.size()));
  }
  return value;
}

absl::StatusOr<Tensor> FromValue(const Ort::Value& value, Budget& budget) {
  const Ort::TensorTypeAndShapeInfo type = value.GetTensorTypeAndShapeInfo();
  const std::optional<DType> dtype = DTypeOfElement(type.GetElementType());
  if (!dtype) return InvalidArgument("the model gave an output of a dtype that is not supported");
  const std::vector<int64_t> sizes = type.GetShape();
  ASSIGN_OR_RETURN(
      TensorBuilder copy,
      TensorBuilder::Create("output", *dtype, Shape(sizes.begin(), sizes.end()), budget));
  if (dtype == DType::kString) return CopyStrings(value, std::move(copy), budget);
  const auto* const data = static_cast<const char*>(value.GetTensorRawData());
  if (dtype == DType::kBool) {
    // A model's constants may have any byte for a bool.
    std::transform(data, data + copy.size(), copy.data(), [](char byte) { return byte != 0; });
  } else {
    std::copy_n(data, copy.size() * ElementBytes(*dtype), copy.data());
  }
  return std::move(copy).Finish();
}

}  // namespace tensorops::onnx
