#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <vector>

#include "core/pipeline/pipeline.h"
#include "tensorops/v1/pipeline.pb.h"
#include "wire/tensor_decoder.h"

namespace tensorops::server {

class PipelineModels;

// Checks a pipeline, and does once what its runs have in common. The result views `message`, which
// `decoder` is for, and its memory is charged to the decoder's budget. Its models are added to
// `models`, which it also views. Without that, an `onnx` step is refused.
absl::StatusOr<Pipeline> CompilePipeline(const v1::Pipeline& message, wire::TensorDecoder& decoder,
                                         PipelineModels* models = nullptr);

// What map_names() would be if the pipeline were compiled without models, at far less cost.
std::vector<std::string> MapNamesOf(const v1::Pipeline& message);

}  // namespace tensorops::server
