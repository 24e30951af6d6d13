#pragma once

#include <variant>

#include "server/config/config.h"

namespace tensorops::server {

// Reads flags, then environment variables, then the config file; the first to give a setting wins.
// After --help, --version or a mistake, it prints what is due and gives the exit status instead.
std::variant<Config, int> ParseFlags(int argc, const char* const* argv);

}  // namespace tensorops::server
