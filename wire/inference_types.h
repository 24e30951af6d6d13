#pragma once

#include <absl/status/statusor.h>

#include <array>
#include <string>
#include <string_view>
#include <utility>

#include "core/base/status.h"
#include "tensorops/dtype.h"

// What the Open Inference Protocol calls the dtypes.
namespace tensorops::wire {

constexpr std::array<std::pair<std::string_view, DType>, 14> kInferenceTypeNames = {{
    {"BOOL", DType::kBool},
    {"UINT8", DType::kUint8},
    {"UINT16", DType::kUint16},
    {"UINT32", DType::kUint32},
    {"UINT64", DType::kUint64},
    {"INT8", DType::kInt8},
    {"INT16", DType::kInt16},
    {"INT32", DType::kInt32},
    {"INT64", DType::kInt64},
    {"FP16", DType::kHalf},
    {"BF16", DType::kBfloat16},
    {"FP32", DType::kFloat},
    {"FP64", DType::kDouble},
    {"BYTES", DType::kString},
}};

inline absl::StatusOr<DType> DTypeOfInferenceName(std::string_view datatype) {
  for (const auto& [name, dtype] : kInferenceTypeNames) {
    if (name == datatype) return dtype;
  }
  return InvalidArgument("datatype is {}, but needs to be one such as FP32, INT64 or BYTES",
                         Quoted(datatype));
}

// Such as "FP32". FAILED_PRECONDITION for the complex dtypes, which the protocol lacks.
inline absl::StatusOr<std::string> InferenceTypeName(DType dtype) {
  for (const auto& [name, candidate] : kInferenceTypeNames) {
    if (candidate == dtype) return std::string(name);
  }
  return Error(absl::StatusCode::kFailedPrecondition,
               "it is {}, which the Open Inference Protocol cannot carry; use RunPipeline",
               DTypeName(dtype));
}

}  // namespace tensorops::wire
