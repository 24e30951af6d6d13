#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string_view>
#include <vector>

#include "client/cpp/transport.h"
#include "tensorops/pipeline.h"

namespace tensorops::v1 {
class Pipeline;
}

// The requests and replies of PipelineService.
namespace tensorops::client_internal {

std::shared_ptr<DeclaredInputs> MakeDeclaredInputs();

absl::StatusOr<PipelineSpec> WrapPipeline(v1::Pipeline message);

// Fails if an input does not convert to the dtype that `pipeline` declares.
absl::StatusOr<Request> InlinePipelineRequest(const Route& route, const PipelineSpec& pipeline,
                                              const ByName<Tensor>& inputs,
                                              const RunOptions& options);

// Converts the inputs to the pipeline's cached declaration, if there is one. If the server refuses
// them, the call fetches the pipeline, and runs once more if it declares other dtypes.
absl::StatusOr<Request> NamedPipelineRequest(const Route& route, std::string_view name,
                                             int64_t version, const ByName<Tensor>& inputs,
                                             const RunOptions& options);

// Its reply also brings `declared` up to date.
Request ListPipelinesRequest(const std::shared_ptr<DeclaredInputs>& declared, std::string_view name,
                             int64_t version);

absl::StatusOr<Request> PublishRequest(Method method, std::string_view name,
                                       const PipelineSpec& pipeline, const PublishOptions& options);

// A NOT_FOUND error lists the pipelines, or the versions, that exist.
absl::StatusOr<VersionedPipeline> FindPipeline(const Client& client, std::string_view name,
                                               int64_t version = 0);

// Whether it has an `onnx` step.
bool RunsModel(const PipelineSpec& pipeline);

// Maps each tensor that some step uses as keys to the name of that step's map; the first such step
// wins. Inputs go by their external names.
ByName<std::string> MapsByKeys(const PipelineSpec& pipeline);

// For each input that is the key of a stored one: the name of its table.
ByName<std::string> TablesByKeys(const PipelineSpec& pipeline);

absl::StatusOr<VersionedResult> DecodePipelineResult(const Reply& reply);
absl::StatusOr<std::vector<VersionedPipeline>> DecodePipelineList(const Reply& reply);

}  // namespace tensorops::client_internal
