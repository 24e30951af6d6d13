#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string>

#include "client/cpp/transport.h"
#include "tensorops/pipeline.h"

namespace tensorops::v1 {
class RunPipelineResponse;
}

// Passes a pipeline's tensors through regions of shared memory: see docs/pipelines.md.
namespace tensorops::client_internal {

// `prefix` is the server's --shared-memory-prefix.
std::shared_ptr<SharedRegions> MakeSharedRegions(std::string prefix);

// Why calls have gone by the socket for lack of memory since this was last asked, or empty.
std::string TakeShortage(SharedRegions& regions);

// Adds `inputs` to `run`, a RunPipeline request: in a region if `regions` is not null and has one
// available, and otherwise in the message. The result may take several RPCs; run's follow_up sees
// only the last reply.
absl::StatusOr<Request> WithInputs(Request run, const ByName<Tensor>& inputs,
                                   const std::shared_ptr<SharedRegions>& regions);

// Adds the outputs that lie in the reply's region to those that came in its message. No other call
// gets the region while any of them lives.
absl::Status AddSharedOutputs(const Reply& reply, const v1::RunPipelineResponse& response,
                              ByName<Tensor>& outputs);

}  // namespace tensorops::client_internal
