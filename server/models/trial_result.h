#pragma once

#include <absl/status/status.h>

#include "server/models/trial.h"

namespace tensorops::server {

// What a trial's child writes to standard output: these bytes, and then the status's message. Both
// ends are the same program.
struct TrialResult {
  absl::StatusCode code = absl::StatusCode::kOk;
  TrialReport report = {};
};

}  // namespace tensorops::server
