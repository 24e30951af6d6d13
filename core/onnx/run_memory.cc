#include "core/onnx/run_memory.h"

#include <algorithm>
#include <new>

#include "core/base/bytes.h"
#include "core/base/status.h"

namespace tensorops::onnx {
namespace {

// A meter takes memory in multiples of this, so most allocations need no lock.
constexpr size_t kMeterStepBytes = 64 * kKiB;
constexpr int64_t kHeapGraceBytes = 16 * kMiB;
// Beyond any budget, and far from overflowing a sum.
constexpr size_t kLargestCountedBytes = size_t{1} << 56;

}  // namespace

absl::Status RunMemory::Take(size_t bytes) {
  Lock lock(mutex_);
  if (bytes > spare_) RETURN_IF_ERROR(budget_.Charge("the model", bytes - spare_));
  spare_ -= std::min(spare_, bytes);
  return absl::OkStatus();
}

void RunMemory::Return(size_t bytes) {
  Lock lock(mutex_);
  spare_ += bytes;
}

MemoryMeter::MemoryMeter(RunMemory& memory, StopFlag& stop) : memory_(memory), stop_(stop) {
  current_ = this;
}

MemoryMeter::~MemoryMeter() {
  Suspend();
  memory_.Return(static_cast<size_t>(taken_));
}

void MemoryMeter::Hold(size_t bytes) {
  held_ += static_cast<int64_t>(std::min(bytes, kLargestCountedBytes));
  if (held_ <= taken_ || !status_.ok()) return;
  const size_t more = RoundUp(static_cast<size_t>(held_ - taken_), kMeterStepBytes);
  Suspend();  // Charging may allocate.
  status_ = memory_.Take(more);
  current_ = this;
  if (status_.ok()) {
    taken_ += static_cast<int64_t>(more);
  } else {
    stop_.Set();
  }
}

// After either throws, the meter counts no more, so the runtime can unwind and word its error.
void MemoryMeter::AdmitTensor(size_t bytes) {
  Hold(bytes);
  if (!stop_.is_set()) return;
  Suspend();
  throw std::bad_alloc();
}

void MemoryMeter::AdmitHeap(size_t bytes) {
  Hold(bytes);
  if (held_ - taken_ <= kHeapGraceBytes) return;
  Suspend();
  throw std::bad_alloc();
}

}  // namespace tensorops::onnx
