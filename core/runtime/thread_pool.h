#pragma once

#include <absl/functional/function_ref.h>

#include <atomic>
#include <cstddef>
#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "core/base/mutex.h"

namespace tensorops {

// Threads that run tasks first come, first served. Thread-safe. The queue has no bound of its own:
// callers are admitted before they get here.
class ThreadPool {
 public:
  enum class Priority {
    kNormal,
    // Yields the CPU to normal threads, but keeps a share of it, so it slows and never starves.
    kBackground,
  };

  // For as long as it lives, its thread stands in for a worker, so that the loops which it runs
  // spread over no more threads than a worker's would. Workers stay awake between those loops, so
  // it is for short work on a pool that is otherwise idle.
  class Guest {
   public:
    explicit Guest(ThreadPool& pool);
    ~Guest();
    Guest(const Guest&) = delete;
    Guest& operator=(const Guest&) = delete;

   private:
    ThreadPool& pool_;
  };

  // `name` (at most 15 characters) shows in top and perf.
  ThreadPool(const std::string& name, size_t threads, Priority priority = Priority::kNormal);
  // Runs what is queued, then stops.
  ~ThreadPool();

  size_t threads() const { return workers_.size(); }

  void Submit(std::function<void()> task);

  // Calls `piece(i)` for every i below `count`, on this thread and on workers that are free, at
  // most threads() in all. It never waits for a queued task, so a task may call it. While
  // no worker is free it is a plain loop, so a loop within a loop costs no hand-off.
  void ParallelFor(size_t count, absl::FunctionRef<void(size_t)> piece);

  // Lets any thread that waits for this core have it. Long work calls it between pieces, with no
  // lock that readers need, because the kernel would otherwise leave that thread waiting until its
  // next tick, milliseconds later.
  static void GiveWay();

 private:
  struct Task {
    std::function<void()> run;
    // False for a loop's helper, which the loop counts.
    bool takes_spare_worker;
  };

  void Enqueue(Task task);
  // Nothing once the pool has stopped.
  std::optional<Task> AwaitTask();
  void StayAwakeForGuests() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Work();

  Mutex mutex_;
  Condition changed_;
  std::deque<Task> queue_ ABSL_GUARDED_BY(mutex_);
  // Workers that will look at the queue again without being woken.
  size_t awake_workers_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  // The workers less the guests, and the tasks that are running or queued.
  std::atomic<ptrdiff_t> spare_workers_;
  // These two are what an awake worker watches.
  std::atomic<bool> has_tasks_ = false;
  std::atomic<int> guests_ = 0;
  std::vector<std::thread> workers_;
};

}  // namespace tensorops
