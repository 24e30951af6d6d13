#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

#include <cstddef>
#include <string_view>

#include "core/runtime/budget.h"
#include "core/runtime/cancellation.h"

namespace tensorops {

struct OutputBuffer;
class ThreadPool;
namespace offload {
class Offload;
}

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

  // Offers memory for the result that is called `field`.
  void OfferBuffer(std::string_view field, const OutputBuffer* buffer) {
    buffered_field_ = field;
    buffer_ = buffer;
  }
  // Null if none is on offer.
  const OutputBuffer* BufferFor(std::string_view field) const {
    return field == buffered_field_ ? buffer_ : nullptr;
  }

  // Lets ops use a device. Without one they run on the CPU, uncounted.
  void set_offload(offload::Offload* offload) { offload_ = offload; }
  offload::Offload* offload() const { return offload_; }

  absl::Status CheckWanted() const {
    return cancellation_ == nullptr ? absl::OkStatus() : cancellation_->Check();
  }

  // The failure of work that was skipped because CheckWanted had failed.
  absl::Status WhyAbandoned() const;

  // Calls `range(begin, end)` for consecutive ranges of `grain` items that cover `count`, on
  // several threads, which give way to others between the ranges of a long loop. If the call is
  // cancelled, the remaining ranges are skipped and it fails.
  absl::Status ForRanges(size_t count, size_t grain,
                         absl::FunctionRef<void(size_t, size_t)> range) const;

 private:
  ThreadPool* pool_ = nullptr;
  Budget budget_;
  const Cancellation* cancellation_ = nullptr;
  offload::Offload* offload_ = nullptr;
  std::string_view buffered_field_;
  const OutputBuffer* buffer_ = nullptr;
};

}  // namespace tensorops
