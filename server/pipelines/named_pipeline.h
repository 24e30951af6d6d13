#pragma once

#include <memory>

#include "core/pipeline/pipeline.h"
#include "server/pipelines/pipeline_metrics.h"

namespace tensorops::v1 {
class Pipeline;
}

namespace tensorops::server {

class PipelineModels;

struct NamedPipeline {
  std::shared_ptr<const v1::Pipeline> message;
  // Null if it has none.
  std::shared_ptr<PipelineModels> models;
  // Holds views of the definition and the models above.
  Pipeline pipeline;
  std::shared_ptr<PipelineMetrics> metrics;
};

}  // namespace tensorops::server
