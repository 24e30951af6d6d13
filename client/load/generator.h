#pragma once

#include <optional>
#include <span>

#include "client/load/measures/step.h"
#include "client/load/workload/maps.h"
#include "client/load/workload/workload.h"
#include "tensorops/client.h"

namespace tensorops::load {

// Applies `load` through a warm-up and a measurement, spread evenly over the connections, and
// returns when every call has ended. Returns nothing if it is stopped before the measurement
// begins.
std::optional<Step> RunStep(const Workload& workload, std::span<const Client> connections,
                            Load load, const Timing& timing, const Controls& controls);

}  // namespace tensorops::load
