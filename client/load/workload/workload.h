#pragma once

#include <absl/status/statusor.h>

#include <span>
#include <vector>

#include "client/load/workload/call_kind.h"
#include "client/load/workload/maps.h"
#include "client/load/workload/random.h"
#include "client/load/workload/scenario.h"
#include "tensorops/client.h"

namespace tensorops::load {

// Makes a scenario's calls, and knows their answers. Thread-safe, and must outlive its calls.
class Workload {
 public:
  // The share of replies that are checked is one in this many.
  static constexpr uint64_t kCheckInterval = 16;

  struct Call {
    // An index into Scenario::calls.
    size_t kind;
    Send send;
  };

  // `maps` stand for the scenario's, in order. `servers`, one client for each, are asked about
  // their own pipelines, which `run` then calls.
  static absl::StatusOr<Workload> Create(const Scenario& scenario,
                                         const std::vector<TargetMap>& maps,
                                         std::span<const Client> servers, const RunNamed& run,
                                         const Controls& controls);

  Call Draw(Random& random) const;

  size_t kinds() const { return builders_.size(); }
  // About how much memory a call in flight holds, on average.
  double mean_call_bytes() const { return weighted_bytes_ / weight_sums_.back(); }

 private:
  Workload() = default;

  std::vector<Builder> builders_;
  // The cumulative weights of the kinds of call.
  std::vector<double> weight_sums_;
  double weighted_bytes_ = 0;
};

}  // namespace tensorops::load
