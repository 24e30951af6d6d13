#pragma once

#include <absl/status/status.h>

#include "core/pipeline/pipeline.h"
#include "server/calls/call.h"
#include "tensorops/v1/pipeline.pb.h"

namespace tensorops::server {

// Runs one check of the call's request. CHECK_FAILED names the output and the first element that
// differs. Its lookups are not counted.
absl::Status RunCheck(Call& call, const Pipeline& pipeline, Pipeline::Maps maps,
                      const v1::PublishPipelineRequest::Check& check);
// Only its lookups, and the steps that they depend on.
absl::Status RunLookupsOfCheck(Call& call, const Pipeline& pipeline, Pipeline::Maps maps,
                               const v1::PublishPipelineRequest::Check& check);

}  // namespace tensorops::server
