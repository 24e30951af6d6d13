#pragma once

#include <onnxruntime_cxx_api.h>

#include <optional>
#include <string>
#include <string_view>

namespace tensorops::onnx {

// The file without the nodes that the runtime would compute wrongly or crash on, or none if it has
// no such node. Adds the kernels that the result needs to `options`. Throws if the model is invalid
// or a node has no replacement.
std::optional<std::string> RepairModel(std::string_view file, Ort::SessionOptions& options);

}  // namespace tensorops::onnx
