#pragma once

#include <absl/status/statusor.h>

#include "client/io/file.h"
#include "tensorops/pipeline.h"

namespace tensorops::cli {

// From a map's .pb export: its types, and the rows of those of `keys` that it has.
absl::StatusOr<CheckRows> ReadCheckRows(Input& input, const Tensor& keys);

}  // namespace tensorops::cli
