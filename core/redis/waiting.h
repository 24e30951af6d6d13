#pragma once

#include <absl/status/statusor.h>

#include <chrono>
#include <condition_variable>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "core/base/mutex.h"
#include "core/redis/address.h"
#include "core/runtime/context.h"

// Bounded waits, which end early if their context is cancelled or its deadline passes.
namespace tensorops::redis {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::milliseconds;

// How often a wait checks its context.
constexpr Milliseconds kWaitSlice(10);

absl::Status Pause(const OpContext& context, Milliseconds length);

// The same port at each IP address of the host, sorted. Never empty.
absl::StatusOr<std::vector<Address>> Resolve(const OpContext& context, const Address& address,
                                             Milliseconds timeout);

// A thread that runs `task` again and again, first after one period. Destruction cancels the
// context of a task in progress.
class PeriodicTask {
 public:
  PeriodicTask(const char* name, Milliseconds period, std::function<void(const OpContext&)> task);
  ~PeriodicTask();

  // Has the task run soon, but at most ten times a second. Thread-safe.
  void RunSoon();

 private:
  bool AwaitNextRun(Milliseconds period);

  Cancellation closing_;
  Mutex mutex_;
  std::condition_variable_any changed_;
  bool run_soon_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace tensorops::redis
