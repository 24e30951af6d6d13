#pragma once

#include <absl/status/status.h>

#include <utility>

#include "core/runtime/context.h"

namespace tensorops {

// While it lives, this thread's waits on the network end as soon as `context` is unwanted. So a
// deadline reaches a remote store through calls that have no OpContext. The innermost one counts.
class WaitScope {
 public:
  explicit WaitScope(const OpContext& context, ThreadPool* waiters = nullptr)
      : context_(context), waiters_(waiters), outer_(std::exchange(current_, this)) {}
  WaitScope(const WaitScope&) = delete;
  WaitScope& operator=(const WaitScope&) = delete;
  ~WaitScope() { current_ = outer_; }

  static absl::Status CheckWanted() {
    return current_ == nullptr ? absl::OkStatus() : current_->context_.CheckWanted();
  }

  // The threads over which to spread lookups, in place of the context's. Null unless they wait on
  // the network.
  static ThreadPool* waiters() { return current_ == nullptr ? nullptr : current_->waiters_; }

 private:
  static inline thread_local const WaitScope* current_ = nullptr;
  const OpContext& context_;
  ThreadPool* const waiters_;
  const WaitScope* const outer_;
};

}  // namespace tensorops
