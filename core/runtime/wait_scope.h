#pragma once

#include <absl/status/status.h>

#include <utility>

#include "core/runtime/context.h"

namespace tensorops {

// While it lives, this thread's waits on the network end as soon as `context` is unwanted. So a
// deadline reaches a remote store through calls that have no OpContext. The innermost one counts.
class WaitScope {
 public:
  explicit WaitScope(const OpContext& context) : outer_(std::exchange(current_, &context)) {}
  WaitScope(const WaitScope&) = delete;
  WaitScope& operator=(const WaitScope&) = delete;
  ~WaitScope() { current_ = outer_; }

  static absl::Status CheckWanted() {
    return current_ == nullptr ? absl::OkStatus() : current_->CheckWanted();
  }

 private:
  static inline thread_local const OpContext* current_ = nullptr;
  const OpContext* const outer_;
};

}  // namespace tensorops
