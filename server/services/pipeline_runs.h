#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "core/pipeline/pipeline.h"
#include "server/calls/call.h"

// What RunPipeline and ModelInfer share.
namespace tensorops::server {

// Puts a request's inputs in the pipeline's order.
class PipelineInputs {
 public:
  explicit PipelineInputs(const Pipeline& pipeline)
      : declared_(pipeline.inputs()), given_(declared_.size()) {}

  // INVALID_ARGUMENT if the pipeline has no such input, or it was given before.
  absl::Status Add(std::string_view name, Tensor tensor);
  // INVALID_ARGUMENT if one is missing.
  absl::StatusOr<std::vector<Tensor>> Finish() &&;

 private:
  const std::span<const Pipeline::Input> declared_;
  std::vector<std::optional<Tensor>> given_;
};

struct PipelineAnswer {
  // In the order of the pipeline's outputs, and of its map names.
  std::vector<Tensor> outputs;
  std::vector<std::shared_ptr<Map>> maps;
};

absl::StatusOr<std::vector<std::shared_ptr<Map>>> OpenMaps(Call& call, const Pipeline& pipeline);

// Runs the pipeline and has `encode` write the reply. Then it counts the lookups.
absl::Status AnswerPipeline(Call& call, const Pipeline& pipeline, PipelineInputs inputs,
                            absl::FunctionRef<absl::Status(const PipelineAnswer&)> encode);

// Finds the named pipeline for `serve`, and records the outcome in its metrics.
absl::Status WithNamedPipeline(Call& call, std::string_view name,
                               absl::FunctionRef<absl::Status(const Pipeline&)> serve);

}  // namespace tensorops::server
