#pragma once

#include <absl/status/status.h>

#include <atomic>
#include <chrono>

namespace tensorops {

// Tells work whether anyone still waits for it. Thread-safe, once the deadline is set.
class Cancellation {
 public:
  using Clock = std::chrono::system_clock;

  void set_deadline(Clock::time_point deadline) { deadline_ = deadline; }
  void Cancel() { cancelled_.store(true, std::memory_order_relaxed); }

  // DEADLINE_EXCEEDED or CANCELLED once the work is unwanted.
  absl::Status Check() const {
    if (deadline_ != Clock::time_point::max() && Clock::now() >= deadline_) {
      return absl::DeadlineExceededError("the call's deadline passed");
    }
    if (cancelled_.load(std::memory_order_relaxed)) {
      return absl::CancelledError("the call was cancelled");
    }
    return absl::OkStatus();
  }

 private:
  Clock::time_point deadline_ = Clock::time_point::max();
  std::atomic<bool> cancelled_ = false;
};

}  // namespace tensorops
