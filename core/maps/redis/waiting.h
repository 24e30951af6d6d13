#pragma once

#include <absl/status/statusor.h>

#include <chrono>
#include <condition_variable>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "core/base/mutex.h"
#include "core/maps/redis/address.h"
#include "core/runtime/context.h"

// Ways to wait that have a bound, and that end once their context is unwanted.
namespace tensorops::redis {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::milliseconds;

// How soon a wait notices that it is no longer wanted.
constexpr Milliseconds kWaitSlice(10);

absl::Status Pause(const OpContext& context, Milliseconds length);

// The same port at each IP address of the host, sorted. Never empty.
absl::StatusOr<std::vector<Address>> Resolve(const OpContext& context, const Address& address,
                                             Milliseconds timeout);

// A thread that runs `task` again and again, first after one period. Destruction cancels the
// context of a task in progress.
class Routine {
 public:
  Routine(const char* name, Milliseconds period, std::function<void(const OpContext&)> task);
  ~Routine();

  // Has the task run soon, but at most ten times a second. Thread-safe.
  void Hurry();

 private:
  bool AwaitTurn(Milliseconds period);

  Cancellation closing_;
  Mutex mutex_;
  std::condition_variable_any changed_;
  bool hurried_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace tensorops::redis
