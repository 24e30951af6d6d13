#pragma once

#include <prometheus/histogram.h>

#include <array>
#include <atomic>
#include <memory>

#include "core/pipeline/pipeline.h"
#include "server/config/latency_buckets.h"

namespace tensorops::v1 {
class Pipeline;
}

namespace tensorops::server {

class PipelineModels;

// A pipeline's metrics stay with its name through reloads and new versions. Thread-safe.
struct PipelineMetrics {
  static constexpr size_t kStatusCodes = 17;

  std::array<std::atomic<size_t>, kStatusCodes> runs_by_code = {};
  prometheus::Histogram seconds{LatencyBuckets()};
};

struct NamedPipeline {
  std::shared_ptr<const v1::Pipeline> message;
  // Null if it has none.
  std::shared_ptr<PipelineModels> models;
  // Holds views of the definition and the models above.
  Pipeline pipeline;
  std::shared_ptr<PipelineMetrics> metrics;
};

}  // namespace tensorops::server
