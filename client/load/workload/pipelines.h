#pragma once

#include <vector>
#include "client/load/workload/call_kind.h"
#include "client/load/workload/maps.h"

namespace tensorops::load {

// Calls of a pipeline with a DLRM's shape: it bucketizes each dense column, and pools a bag of keys
// from each of the plan's maps, which must be synthetic. `maps` stand for the scenario's, in order.
absl::StatusOr<CallKind> BuildDlrmCalls(const CallPlan& plan, const std::vector<TargetMap>& maps,
                                        Random& random);

// Calls of one of the server's own pipelines, whose answers are checked against earlier ones. It
// makes some calls itself, so that inputs that cannot work fail here, with the server's reason.
absl::StatusOr<CallKind> BuildServerPipelineCalls(const CallPlan& plan,
                                                  std::span<const Client> servers,
                                                  const RunNamed& run, const Controls& controls,
                                                  Random& random);

}  // namespace tensorops::load
