#include "tests/cuda/emulated_device.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <new>
#include <span>
#include <vector>

#include "core/base/status.h"
#include "tests/cuda/emulated_grid.h"

namespace tensorops::offload {
namespace {

using Range = std::span<const std::byte>;

constexpr size_t kMostBlocks = 3;

void Require(bool condition, const char* rule) {
  if (condition) return;
  std::fprintf(stderr, "the emulated device was misused: %s\n", rule);
  std::abort();
}

template <typename T>
Range RangeOf(const T* data, size_t count) {
  return std::as_bytes(std::span(data, count));
}

// The output is last.
template <typename T>
std::vector<Range> Operands(const cuda::BucketizeLaunch<T>& launch) {
  return {RangeOf(launch.trees.words, launch.trees.size), RangeOf(launch.values, launch.count),
          RangeOf(launch.buckets, launch.count)};
}

std::vector<Range> Operands(const cuda::GatherLaunch& launch) {
  return {RangeOf(launch.table, launch.rows * launch.row_bytes), RangeOf(launch.order, launch.rows),
          RangeOf(launch.output, launch.size)};
}

void Emulate(const cuda::Launch& launch) {
  cuda::VisitKernel(launch, [](const auto& kernel) {
    Require(kernel.shared_words() <= cuda::kMostSharedWords, "too much shared memory");
    const size_t blocks = std::min(kernel.tiles(), kMostBlocks);
    for (size_t block = blocks; block-- > 0;) cuda::EmulateBlock(kernel, block, blocks);
  });
}

// Whether `remaining`, which is counted down, had reached zero.
bool IsDue(size_t& remaining) {
  if (remaining == 0) return true;
  if (remaining != EmulatedDevice::kNever) --remaining;
  return false;
}

}  // namespace

class EmulatedDevice::EmulatedStream final : public Stream {
 public:
  EmulatedStream(EmulatedDevice& device, size_t id) : device_(device), id_(id) {}
  ~EmulatedStream() override {
    Lock lock(device_.mutex_);
    device_.queues_.erase(id_);
  }

  absl::Status Copy(char* to, const char* from, size_t size) override {
    return device_.QueueCopy(id_, to, from, size);
  }
  absl::Status Run(const cuda::Launch& launch) override { return device_.QueueKernel(id_, launch); }
  absl::StatusOr<bool> IsIdle() override { return device_.Poll(id_); }

 private:
  EmulatedDevice& device_;
  const size_t id_;
};

void EmulatedDevice::SetFaults(const Faults& faults) {
  Lock lock(mutex_);
  faults_ = faults;
}

EmulatedDevice::Record EmulatedDevice::record() const {
  Lock lock(mutex_);
  return record_;
}

absl::StatusOr<std::shared_ptr<char>> EmulatedDevice::Allocate(Memory memory, size_t size) {
  constexpr std::align_val_t kAlignment{kDeviceAlignment};
  Lock lock(mutex_);
  if (faults_.out_of_memory) return absl::InternalError("injected lack of memory");
  ++record_.allocations;
  (memory == Memory::kDevice ? record_.device_bytes : record_.pinned_bytes) += size;
  auto* const data = static_cast<char*>(operator new(size, kAlignment));
  allocations_[data] = {memory, size};
  return std::shared_ptr<char>(data, [this](char* freed) {
    Lock lock(mutex_);
    allocations_.erase(freed);
    operator delete(freed, kAlignment);
  });
}

absl::StatusOr<std::unique_ptr<Stream>> EmulatedDevice::NewStream() {
  Lock lock(mutex_);
  return std::make_unique<EmulatedStream>(*this, streams_++);
}

Memory EmulatedDevice::MemoryOf(const void* data, size_t size) const {
  const auto* const start = static_cast<const char*>(data);
  const auto after = allocations_.upper_bound(start);
  Require(size != 0 && after != allocations_.begin(), "a range that is empty or not the device's");
  const auto& [base, allocation] = *std::prev(after);
  Require(start + size <= base + allocation.size, "a range that leaves its allocation");
  return allocation.memory;
}

absl::Status EmulatedDevice::CountCall() {
  ++record_.calls;
  if (!IsDue(faults_.calls_before_failure) || IsDue(faults_.failures)) return absl::OkStatus();
  return absl::InternalError("injected failure");
}

absl::Status EmulatedDevice::Queue(size_t stream, Step step) {
  queues_[stream].push_back(std::move(step));
  ++record_.queued_steps;
  record_.most_busy_streams = std::max(record_.most_busy_streams, queues_.size());
  return CountCall();
}

absl::Status EmulatedDevice::QueueCopy(size_t stream, char* to, const char* from, size_t size) {
  Lock lock(mutex_);
  const Memory source = MemoryOf(from, size);
  Require(MemoryOf(to, size) == Memory::kDevice || source == Memory::kDevice, "a copy on the host");
  return Queue(stream, [=] { std::copy_n(from, size, to); });
}

absl::Status EmulatedDevice::QueueKernel(size_t stream, const cuda::Launch& launch) {
  Lock lock(mutex_);
  const std::vector operands = std::visit([](const auto& one) { return Operands(one); }, launch);
  for (const Range range : operands) {
    Require(MemoryOf(range.data(), range.size()) == Memory::kDevice, "a kernel on host memory");
    Require(reinterpret_cast<uintptr_t>(range.data()) % cuda::kPacketBytes == 0, "misalignment");
  }
  ++record_.kernels;
  std::byte* spoiled = nullptr;
  if (IsDue(faults_.kernels_before_wrong_bit)) {
    faults_.kernels_before_wrong_bit = kNever;
    spoiled = const_cast<std::byte*>(&operands.back().back());
  }
  return Queue(stream, [launch, spoiled] {
    Emulate(launch);
    if (spoiled != nullptr) *spoiled ^= std::byte{1};
  });
}

absl::StatusOr<bool> EmulatedDevice::Poll(size_t stream) {
  Lock lock(mutex_);
  RETURN_IF_ERROR(CountCall());
  if (!queues_.contains(stream)) return true;
  if (faults_.stalled) return false;
  const auto queue = std::next(queues_.begin(), static_cast<int>(random_() % queues_.size()));
  queue->second.front()();
  queue->second.pop_front();
  --record_.queued_steps;
  if (queue->second.empty()) queues_.erase(queue);
  return false;
}

}  // namespace tensorops::offload
