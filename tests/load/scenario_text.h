#pragma once

#include <string_view>

#include "client/load/workload/scenario.h"
#include "tests/support/matchers.h"

namespace tensorops::load {

inline absl::StatusOr<Scenario> ScenarioOf(std::string_view json) {
  cli::Input input = cli::Input::FromBytes("test", json);
  return ReadScenario(input);
}

}  // namespace tensorops::load
