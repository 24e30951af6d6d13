#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <optional>
#include <string>

#include "core/pipeline/step.h"

namespace tensorops {

// Pipeline.Stored of pipeline.proto.
struct StoredColumn {
  std::string table;
  std::string column;
  std::optional<Tensor> default_value;
};

// The op that reads an input of the spec `declared` from a table. Its one operand is the keys.
absl::StatusOr<std::unique_ptr<const StepOp>> NewStoredStep(StoredColumn source,
                                                            const TensorSpec& declared);

}  // namespace tensorops
