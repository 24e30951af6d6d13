#pragma once

#include <onnxruntime_cxx_api.h>

#include <array>
#include <string_view>

namespace tensorops::onnx {

// The domain of our own operators. The runtime knows it already, whereas a new one would be added
// to a table that other loads read without a lock.
inline constexpr const char* kOwnDomain = "com.microsoft.experimental";

// The runtime's int64 kernels for Mod (with fmod) and Pow pass through a double. Those for the
// others compare the lower 32 bits of two numbers as signed.
inline constexpr std::array<std::string_view, 8> kInt64Operators = {
    "Clip", "Max", "Min", "Mod", "Pow", "ReduceMax", "ReduceMin", "Sign"};
inline constexpr std::string_view kInt64Prefix = "Int64";

// Passes a shape on, and fails if it has no elements.
inline constexpr const char* kNonEmptyShape = "NonEmptyShape";

// Has that, and each of kInt64Operators, with kInt64Prefix before its name, for inputs that are all
// int64. They rely on a node's inputs and attributes being valid for the standard operator.
OrtCustomOpDomain* Int64Kernels();

}  // namespace tensorops::onnx
