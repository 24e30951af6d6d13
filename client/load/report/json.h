#pragma once

#include <string>

#include "client/load/runner.h"

namespace tensorops::load {

// Scripts rely on its fields, which docs/load-testing.md lists.
std::string JsonReport(const Report& report);

}  // namespace tensorops::load
