#pragma once

#include "client/load/call_kind.h"
#include "client/load/controls.h"
#include "client/load/scenario.h"

namespace tensorops::load {

// Calls of one of the server's own pipelines, whose answers are not known. It makes one call
// itself, so that inputs that cannot work fail here, with the server's reason.
absl::StatusOr<CallKind> BuildServerPipelineCalls(const CallPlan& plan, const Client& server,
                                                  const Controls& controls, Random& random);

}  // namespace tensorops::load
