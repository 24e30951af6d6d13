#pragma once

#include "server/config/config.h"

namespace tensorops::server {

// Sends all logs, those of gRPC included, to standard error. Whatever a message holds, it takes
// exactly one line.
void ConfigureLogging(const Config& config);

}  // namespace tensorops::server
