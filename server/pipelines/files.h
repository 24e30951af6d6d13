#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

#include <string>

namespace tensorops::server {

constexpr size_t kMostPipelineFiles = 1024;

// Gives `use` the name and the serialized v1::Pipeline of each file in a directory of --pipelines.
// A file may have `limit` bytes. A failure, of `use` too, names its file.
absl::Status ReadPipelineFiles(
    const std::string& directory, size_t limit,
    absl::FunctionRef<absl::Status(const std::string& name, std::string definition)> use);

}  // namespace tensorops::server
