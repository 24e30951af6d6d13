#pragma once

#include <absl/time/clock.h>

#include <functional>
#include <future>

#include "core/maps/store.h"
#include "core/maps/sweep_clock.h"
#include "core/runtime/thread_pool.h"

namespace tensorops {

// Erases a store's expired rows, a few at a time, on a background thread. Reads do not depend on
// it: they pass over expired rows themselves. Its schedule follows the steady clock.
class Sweeper {
 public:
  // The store must outlive it. `wall_clock` is the clock that write times come from.
  explicit Sweeper(MapStore& store, std::function<absl::Time()> wall_clock = absl::Now);
  ~Sweeper();

 private:
  using Steady = SweepClock::Steady;

  void Run();
  absl::Time SweepTime(absl::Duration time_to_live);
  // One pass over the map. Gives the time for the next.
  Steady::time_point SweepWhole(const OpContext& context, Map& map);

  MapStore& store_;
  const std::function<absl::Time()> wall_clock_;
  SweepClock clock_;
  Cancellation cancellation_;
  std::promise<void> stop_;
  const std::future<void> stopped_ = stop_.get_future();
  // Last, because its task uses everything above.
  ThreadPool thread_{"map-sweeper", 1, ThreadPool::Priority::kBackground};
};

}  // namespace tensorops
