#pragma once

#include <absl/status/statusor.h>

#include <string_view>

namespace tensorops::server {

struct ModelTraits {
  // If so, the size of its inputs does not bound the time of a run.
  bool has_loops = false;
  bool draws_random_numbers = false;
};

// INVALID_ARGUMENT, naming the cause, unless `file` is plain ONNX that names no other file and has
// only standard operators that are safe to run. Parsing can take many times the file's size.
absl::StatusOr<ModelTraits> InspectModel(std::string_view file);

}  // namespace tensorops::server
