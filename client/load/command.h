#pragma once

#include "client/cli/command_line.h"
#include "client/cli/connection.h"

namespace tensorops::load {

// `tensorops load`. It opens connections of its own, as `connection` describes them.
void AddLoadCommand(const cli::Command& root, const cli::ConnectionOptions& connection);

}  // namespace tensorops::load
