#pragma once

#include <absl/status/statusor.h>

#include <string>

#include "client/load/workload/call_kind.h"
#include "tensorops/client_options.h"

namespace tensorops::load {

// Runs named pipelines at `address` by the Open Inference Protocol, with JSON over HTTP. It has the
// TLS settings, token and timeout of `options`, one thread, and a connection for each call in
// flight. Its calls must have ended before the last copy of it is destroyed.
absl::StatusOr<RunNamed> RunByHttp(const std::string& address, const ClientOptions& options);

}  // namespace tensorops::load
