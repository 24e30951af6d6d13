#include "core/offload/offload.h"

#include <algorithm>
#include <utility>

#include "core/base/status.h"

namespace tensorops::offload {
namespace {

constexpr size_t kLeastDeviceBytes = 256 * kKiB;
constexpr size_t kMostPinnedBytes = 256 * kMiB;
// The pinned memory serves this many ops of any size at once, or more small ones.
constexpr size_t kLargeCallsAtOnce = 4;

absl::StatusOr<Arena> NewArena(Device& device, Memory memory, size_t size) {
  ASSIGN_OR_RETURN(std::shared_ptr<char> data, device.Allocate(memory, size));
  return Arena(std::move(data), size);
}

absl::StatusOr<bool> IsIdle(const Lane& lane) {
  for (const std::unique_ptr<Stream>& stream : lane) {
    ASSIGN_OR_RETURN(const bool idle, stream->IsIdle());
    if (!idle) return false;
  }
  return true;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Offload>> Offload::Create(std::shared_ptr<Device> device,
                                                         Options options) {
  if (options.device_bytes < kLeastDeviceBytes) {
    return InvalidArgument("{} bytes of device memory are allowed, but at least {} are needed",
                           options.device_bytes, kLeastDeviceBytes);
  }
  const size_t pinned_bytes = std::min(options.device_bytes / 4, kMostPinnedBytes);
  auto offload = std::make_unique<Offload>();
  offload->device_ = std::move(device);
  offload->most_chunk_bytes_ = pinned_bytes / (kLargeCallsAtOnce * kStreamsPerCall * 2) /
                               kDeviceAlignment * kDeviceAlignment;
  offload->lanes_.resize(options.lanes);
  {
    Lock lock(offload->mutex_);
    ASSIGN_OR_RETURN(offload->device_memory_,
                     NewArena(*offload->device_, Memory::kDevice, options.device_bytes));
    ASSIGN_OR_RETURN(offload->pinned_memory_,
                     NewArena(*offload->device_, Memory::kPinned, pinned_bytes));
    for (Lane& lane : offload->lanes_) {
      for (std::unique_ptr<Stream>& stream : lane) {
        ASSIGN_OR_RETURN(stream, offload->device_->NewStream());
      }
      offload->free_lanes_.push_back(&lane);
    }
  }
  offload->options_ = std::move(options);
  offload->usable_ = true;
  return offload;
}

bool Offload::MayTake(double input_bytes) const {
  if (!usable_ || input_bytes == 0) return false;
  return !crossovers_ || std::ranges::any_of(*crossovers_, [&](const Crossover& crossover) {
    return crossover.least_input_bytes &&
           input_bytes >= static_cast<double>(*crossover.least_input_bytes);
  });
}

absl::StatusOr<bool> Offload::TryRun(const OpContext& context, const Workload& work,
                                     Footprint footprint, Job job) {
  if (usable_ && (!crossovers_ || DeviceWins(*crossovers_, work))) {
    const absl::Status status = RunOnDevice(context, ChunkPlan(footprint, most_chunk_bytes_), job);
    if (status.ok()) {
      failures_in_a_row_ = 0;
      ++device_calls_;
      return true;
    }
    if (absl::IsCancelled(status) || absl::IsDeadlineExceeded(status)) return status;
    NoteFallback(status);
  }
  cpu_calls_.fetch_add(1, std::memory_order_relaxed);
  return false;
}

absl::Status Offload::RunOnDevice(const OpContext& context, const ChunkPlan& plan, Job job) {
  ASSIGN_OR_RETURN(const Lease lease, Acquire(plan));
  Transfer transfer(context, plan, lease, options_.timeout);
  absl::Status status = job(transfer);
  uploaded_bytes_ += transfer.uploaded_bytes();
  downloaded_bytes_ += transfer.downloaded_bytes();

  Lock lock(mutex_);
  if (status.ok()) {
    Release(lease);
  } else {
    abandoned_.push_back({lease, Clock::now()});
  }
  return status;
}

absl::StatusOr<Lease> Offload::Acquire(const ChunkPlan& plan) {
  Lock lock(mutex_);
  RETURN_IF_ERROR(ReclaimAbandoned());
  if (free_lanes_.empty()) {
    return Error(absl::StatusCode::kResourceExhausted, "the device is busy with {} ops",
                 lanes_.size());
  }
  const Lease lease = {free_lanes_.back(), pinned_memory_.Take(plan.pinned_bytes()),
                       device_memory_.Take(plan.device_bytes())};
  free_lanes_.pop_back();
  if (!lease.pinned.empty() && !lease.device.empty()) return lease;
  Release(lease);
  return Error(absl::StatusCode::kResourceExhausted,
               "the device is full: an op needs {} of its {} bytes, and {} pinned",
               plan.device_bytes(), options_.device_bytes, plan.pinned_bytes());
}

void Offload::Release(const Lease& lease) {
  free_lanes_.push_back(lease.lane);
  pinned_memory_.Return(lease.pinned);
  device_memory_.Return(lease.device);
}

// A failure here counts against the device. Otherwise a dead device, whose lanes never come back,
// would look merely busy for ever.
absl::Status Offload::ReclaimAbandoned() {
  for (auto abandoned = abandoned_.begin(); abandoned != abandoned_.end();) {
    const Clock::duration waited = Clock::now() - abandoned->since;
    ASSIGN_OR_RETURN(const bool idle, IsIdle(*abandoned->lease.lane));
    if (idle) {
      Release(abandoned->lease);
      abandoned = abandoned_.erase(abandoned);
    } else if (waited > options_.timeout) {
      return Unresponsive(options_.timeout);
    } else {
      ++abandoned;
    }
  }
  return absl::OkStatus();
}

void Offload::NoteFallback(const absl::Status& cause) {
  ++fallbacks_;
  {
    Lock lock(mutex_);
    last_fallback_ = cause;
  }
  if (absl::IsResourceExhausted(cause)) return;
  // Each further try of a device that does not answer would hold a thread as long again.
  const bool give_up = ++failures_in_a_row_ >= kFailuresToSetAside || absl::IsUnavailable(cause);
  options_.on_failure(cause, give_up && usable_.exchange(false));
}

void Offload::ResetCounts() {
  device_calls_ = cpu_calls_ = fallbacks_ = uploaded_bytes_ = downloaded_bytes_ = 0;
}

Counts Offload::counts() const {
  return {device_calls_, cpu_calls_, fallbacks_, uploaded_bytes_, downloaded_bytes_};
}

absl::Status Offload::last_fallback() const {
  Lock lock(mutex_);
  return last_fallback_;
}

}  // namespace tensorops::offload
