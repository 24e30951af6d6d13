#pragma once

#include <absl/status/statusor.h>

#include "core/pipeline/pipeline.h"
#include "server/models/pipeline_models.h"
#include "tensorops/v1/pipeline.pb.h"

namespace tensorops::server {

// Adds an `onnx` step to the pipeline, and its model to `models`. The step views both `step` and
// `models`. What depends on the model is checked by Pipeline::InferOutputs, once it is loaded.
absl::Status AddOnnxStep(const v1::Step& step, PipelineModels& models, Pipeline& pipeline);

// For a pipeline from a request or a file. A caller who may only read must not run its own model.
inline absl::Status ModelNeedsPublishing() {
  return absl::InvalidArgumentError("an onnx step runs only in a published version");
}

}  // namespace tensorops::server
