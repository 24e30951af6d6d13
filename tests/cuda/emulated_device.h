#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <limits>
#include <map>
#include <random>

#include "core/base/mutex.h"
#include "core/offload/device.h"

namespace tensorops::offload {

// A device that runs the real kernels over an emulated grid, and is as late as a device may be.
// Work only happens while some stream is polled, a step at a time, with the streams in a random
// order. So a missing wait, or a buffer that is reused too soon, gives a wrong answer. Work that is
// misaligned or outside the device's allocations ends the process.
class EmulatedDevice final : public Device {
 public:
  static constexpr size_t kNever = std::numeric_limits<size_t>::max();

  struct Faults {
    // Calls of streams' methods succeed this many times, and then fail `failures` times. A copy or
    // kernel that fails to be queued is queued all the same.
    size_t calls_before_failure = kNever;
    size_t failures = 1;
    // Kernels run this many times, and then one gets a bit of its output wrong.
    size_t kernels_before_wrong_bit = kNever;
    // No work is done.
    bool stalled = false;
    bool out_of_memory = false;
  };

  struct Record {
    size_t calls = 0;
    size_t kernels = 0;
    size_t allocations = 0;
    size_t device_bytes = 0;
    size_t pinned_bytes = 0;
    size_t most_busy_streams = 0;
    size_t queued_steps = 0;
  };

  void SetFaults(const Faults& faults);
  Record record() const;

  std::string name() const override { return "an emulated GPU"; }
  absl::StatusOr<std::shared_ptr<char>> Allocate(Memory memory, size_t size) override;
  absl::StatusOr<std::unique_ptr<Stream>> NewStream() override;

 private:
  class EmulatedStream;
  using Step = std::function<void()>;
  struct Allocation {
    Memory memory;
    size_t size;
  };

  absl::Status Queue(size_t stream, Step step) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status QueueCopy(size_t stream, char* to, const char* from, size_t size);
  absl::Status QueueKernel(size_t stream, const cuda::Launch& launch);
  absl::StatusOr<bool> Poll(size_t stream);
  absl::Status CountCall() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Memory MemoryOf(const void* data, size_t size) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable Mutex mutex_;
  Faults faults_ ABSL_GUARDED_BY(mutex_);
  Record record_ ABSL_GUARDED_BY(mutex_);
  std::mt19937 random_ ABSL_GUARDED_BY(mutex_);
  std::map<const char*, Allocation> allocations_ ABSL_GUARDED_BY(mutex_);
  size_t streams_ ABSL_GUARDED_BY(mutex_) = 0;
  // Of the streams that have work.
  std::map<size_t, std::deque<Step>> queues_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorops::offload
