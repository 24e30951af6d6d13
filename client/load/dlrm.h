#pragma once

#include <vector>

#include "client/load/call_kind.h"
#include "client/load/maps.h"
#include "client/load/scenario.h"

namespace tensorops::load {

// Calls of a pipeline with a DLRM's shape: it bucketizes each dense column, and pools a bag of keys
// from each of the plan's maps, which must be synthetic. `maps` stand for the scenario's, in order.
absl::StatusOr<CallKind> BuildDlrmCalls(const CallPlan& plan, const std::vector<TargetMap>& maps,
                                        Random& random);

}  // namespace tensorops::load
