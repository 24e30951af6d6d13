#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <vector>

#include "client/load/clock.h"
#include "client/load/maps.h"
#include "client/load/random.h"
#include "client/load/scenario.h"
#include "tensorops/client.h"

namespace tensorops::load {

enum class Answer { kUnchecked, kRight, kWrong };

struct Outcome {
  // Taken before the answer is checked.
  Clock::time_point time;
  absl::Status status = {};
  Answer answer = Answer::kUnchecked;
};

using OnOutcome = std::function<void(const Outcome&)>;
// Sends a request that has been built. `on_outcome` runs once, as a Future's callback does.
using Send = std::function<void(const AsyncClient&, OnOutcome on_outcome)>;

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

  // Builds one request of a kind, whose reply is to be checked or not.
  using Builder = std::function<Send(Random&, bool check)>;

  // `maps` stand for the scenario's, in order.
  static absl::StatusOr<Workload> Create(const Scenario& scenario,
                                         const std::vector<TargetMap>& maps);

  Call Draw(Random& random) const;

  size_t kinds() const { return builders_.size(); }
  // About how much memory a call in flight holds, on average.
  double mean_call_bytes() const { return weighted_bytes_ / weight_sums_.back(); }

 private:
  Workload() = default;

  std::vector<Builder> builders_;
  // Of the weights up to and including each kind's.
  std::vector<double> weight_sums_;
  double weighted_bytes_ = 0;
};

}  // namespace tensorops::load
