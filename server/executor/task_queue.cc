#include "server/executor/task_queue.h"

#include <chrono>
#include <thread>
#include <utility>

#include "core/base/status.h"

namespace tensorops::server {

absl::Status TaskQueue::Check(Cancellation::Clock::time_point deadline) const {
  const size_t threads = pool_.threads();
  const size_t tasks = tasks_;
  if (tasks >= limits_.most_tasks) {
    return Error(Reason::kOverloaded,
                 "the server is busy: {} calls are waiting for Redis (--max-inflight-calls)",
                 tasks);
  }
  if (!limits_.heeds_deadlines || tasks <= threads) return absl::OkStatus();
  const std::chrono::nanoseconds expected(mean_task_nanoseconds_ *
                                          static_cast<int64_t>(tasks + threads) /
                                          static_cast<int64_t>(threads));
  // The other half of the time is for the network, and for the error in the estimate.
  if (2 * expected < deadline - Cancellation::Clock::now()) return absl::OkStatus();
  return Error(Reason::kOverloaded,
               "the server is busy: with {} calls ahead, this one would miss its deadline", tasks);
}

void TaskQueue::Submit(std::function<void()> task) {
  ++tasks_;
  pool_.Submit([this, task = std::move(task)] {
    const auto start = std::chrono::steady_clock::now();
    task();
    const std::chrono::nanoseconds taken = std::chrono::steady_clock::now() - start;
    mean_task_nanoseconds_ += (taken.count() - mean_task_nanoseconds_) / 16;
    --tasks_;
  });
}

TaskQueue::~TaskQueue() {
  // A task ends its call before it does its bookkeeping here.
  while (tasks_ != 0) std::this_thread::yield();
}

}  // namespace tensorops::server
