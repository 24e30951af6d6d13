#include "core/runtime/context.h"

#include <algorithm>
#include <atomic>
#include <chrono>

#include "core/base/bytes.h"
#include "core/runtime/thread_pool.h"

namespace tensorops {

size_t OpContext::threads() const { return pool_ == nullptr ? 1 : pool_->threads(); }

absl::Status OpContext::ForRanges(size_t count, size_t grain,
                                  absl::FunctionRef<void(size_t, size_t)> range) const {
  const size_t pieces = DivideRoundingUp(count, grain);
  std::atomic<bool> skipped = false;
  // The kernel lets a busy thread keep its core for milliseconds, while small calls wait for it.
  using Clock = std::chrono::steady_clock;
  const Clock::time_point is_long_after =
      pieces > 1 ? Clock::now() + std::chrono::milliseconds(1) : Clock::time_point();
  const auto piece = [&](size_t index) {
    if (index != 0 && (skipped || !CheckWanted().ok())) {
      skipped = true;
    } else {
      if (index >= threads() && pool_ != nullptr && Clock::now() > is_long_after) {
        ThreadPool::GiveWay();
      }
      range(index * grain, std::min(count, (index + 1) * grain));
    }
  };
  if (pieces > 1 && threads() > 1) {
    pool_->ParallelFor(pieces, piece);
  } else {
    for (size_t index = 0; index < pieces; ++index) piece(index);
  }
  return skipped ? WhyAbandoned() : absl::OkStatus();
}

absl::Status OpContext::WhyAbandoned() const {
  // The wall clock can step back, so the second check need not agree with the first.
  const absl::Status cause = CheckWanted();
  return cause.ok() ? absl::DeadlineExceededError("the call's deadline passed") : cause;
}

}  // namespace tensorops
