#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string_view>
#include <vector>

#include "client/cpp/transport.h"
#include "tensorops/pipeline.h"

// The requests and replies of PipelineService.
namespace tensorops::client_internal {

std::shared_ptr<DeclaredInputs> MakeDeclaredInputs();

// Fails if an input does not convert to the dtype that `pipeline` declares.
absl::StatusOr<Request> InlinePipelineRequest(const PipelineSpec& pipeline,
                                              const ByName<Tensor>& inputs);

// Converts the inputs as `declared` last saw the pipeline declare them, or not at all. If that is
// refused, the call fetches the pipeline, and runs once more if the declaration asks for other
// dtypes.
Request NamedPipelineRequest(const std::shared_ptr<DeclaredInputs>& declared, std::string_view name,
                             const ByName<Tensor>& inputs);

// Its reply also brings `declared` up to date.
Request ListPipelinesRequest(const std::shared_ptr<DeclaredInputs>& declared,
                             std::string_view name);

// NOT_FOUND lists the pipelines that there are.
absl::StatusOr<PipelineSpec> FindPipeline(const Client& client, std::string_view name);

// From each reference that a step of any op takes as keys, to the map of the first such step.
ByName<std::string> MapsByKeys(const PipelineSpec& pipeline);

absl::StatusOr<PipelineResult> DecodePipelineResult(const Reply& reply);
absl::StatusOr<std::vector<PipelineInfo>> DecodePipelineList(const Reply& reply);

}  // namespace tensorops::client_internal
