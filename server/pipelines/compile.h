#pragma once

#include <absl/status/statusor.h>

#include "core/pipeline/pipeline.h"
#include "tensorops/v1/pipeline.pb.h"
#include "wire/tensor_decoder.h"

namespace tensorops::server {

// Checks a pipeline, and does once what its runs have in common. The result views `message`, which
// `decoder` is for, and its memory is charged to the decoder's budget.
absl::StatusOr<Pipeline> CompilePipeline(const v1::Pipeline& message, wire::TensorDecoder& decoder);

}  // namespace tensorops::server
