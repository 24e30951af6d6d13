#pragma once

#include <absl/status/status.h>

#include <atomic>
#include <cstdint>
#include <functional>

#include "core/runtime/cancellation.h"
#include "core/runtime/thread_pool.h"

namespace tensorops::server {

// The handlers that are queued for one pool, or running on it. Thread-safe.
class TaskQueue {
 public:
  struct Limits {
    // Whether to refuse a task that would probably end after its deadline. Without this a standing
    // queue would start each call just before it expires, and finish none.
    bool heeds_deadlines = false;
    size_t most_tasks = SIZE_MAX;
  };

  TaskQueue(ThreadPool& pool, Limits limits) : pool_(pool), limits_(limits) {}
  ~TaskQueue();

  // OVERLOADED if a task should not be queued now.
  absl::Status Check(Cancellation::Clock::time_point deadline) const;
  void Submit(std::function<void()> task);

 private:
  ThreadPool& pool_;
  const Limits limits_;
  std::atomic<size_t> tasks_ = 0;
  std::atomic<int64_t> mean_task_nanoseconds_ = 0;
};

}  // namespace tensorops::server
