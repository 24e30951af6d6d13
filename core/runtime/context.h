#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

#include <cstddef>

#include "core/runtime/budget.h"
#include "core/runtime/cancellation.h"

namespace tensorops {

class ThreadPool;

// What one call of an op may use. The pointers may be null, and must otherwise outlive it.
class OpContext {
 public:
  // One thread, no limit, never cancelled.
  OpContext() = default;
  explicit OpContext(ThreadPool* pool, Budget budget = {},
                     const Cancellation* cancellation = nullptr)
      : pool_(pool), budget_(budget), cancellation_(cancellation) {}

  // For the op's results and its bookkeeping.
  Budget& budget() { return budget_; }

  size_t threads() const;

  absl::Status CheckWanted() const {
    return cancellation_ == nullptr ? absl::OkStatus() : cancellation_->Check();
  }

  // The failure of work that was skipped because CheckWanted had failed.
  absl::Status WhyAbandoned() const;

  // Calls `range(begin, end)` for consecutive ranges of `grain` items that cover `count`, on
  // several threads. If the call is cancelled, the remaining ranges are skipped and it fails.
  absl::Status ForRanges(size_t count, size_t grain,
                         absl::FunctionRef<void(size_t, size_t)> range) const;

 private:
  ThreadPool* pool_ = nullptr;
  Budget budget_;
  const Cancellation* cancellation_ = nullptr;
};

}  // namespace tensorops
