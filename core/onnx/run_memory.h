#pragma once

#include <absl/status/status.h>

#include <cstddef>
#include <cstdint>

#include "core/base/mutex.h"
#include "core/onnx/stop_flag.h"
#include "core/runtime/budget.h"

namespace tensorops::onnx {

// Charges a budget with the most that some runs hold at one time. A budget gives nothing back, so
// charging each allocation would fail a long loop that holds little. Thread-safe.
class RunMemory {
 public:
  explicit RunMemory(Budget& budget) : budget_(budget) {}

  absl::Status Take(size_t bytes);
  void Return(size_t bytes);

 private:
  Mutex mutex_;
  Budget& budget_;
  // Charged, but held by no run.
  size_t spare_ ABSL_GUARDED_BY(mutex_) = 0;
};

// While it lives, what its thread allocates is taken from `memory`, and a refusal sets `stop`.
class MemoryMeter {
 public:
  MemoryMeter(RunMemory& memory, StopFlag& stop);
  ~MemoryMeter();
  MemoryMeter(const MemoryMeter&) = delete;
  MemoryMeter& operator=(const MemoryMeter&) = delete;

  // This thread's, or null.
  static MemoryMeter* current() { return current_; }

  // These two come before an allocation, and throw std::bad_alloc to prevent it. A tensor is
  // refused as soon as the run has to stop. Other memory, such as the text of strings, is refused
  // only well past the limit, because not all code that allocates a little can survive an
  // exception.
  void AdmitTensor(size_t bytes);
  void AdmitHeap(size_t bytes);
  void Release(size_t bytes) { held_ -= static_cast<int64_t>(bytes); }
  // Counts no more.
  void Suspend() { current_ = nullptr; }

  // The first refusal.
  const absl::Status& status() const { return status_; }

 private:
  void Hold(size_t bytes);

  static inline constinit thread_local MemoryMeter* current_ = nullptr;

  RunMemory& memory_;
  StopFlag& stop_;
  // Negative if the run has freed what was allocated before it.
  int64_t held_ = 0;
  int64_t taken_ = 0;
  absl::Status status_;
};

}  // namespace tensorops::onnx
