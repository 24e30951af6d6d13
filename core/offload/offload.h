#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "core/base/bytes.h"
#include "core/base/mutex.h"
#include "core/offload/arena.h"
#include "core/offload/crossovers.h"
#include "core/offload/transfer.h"

namespace tensorops::offload {

struct Options {
  // Taken at the start, with a quarter as much pinned memory, up to 256 MiB. At least 256 KiB.
  size_t device_bytes = 1024 * kMiB;
  // How many ops may use the device at once, and so how many threads may be waiting for it.
  size_t lanes = 1;
  // How long the device may take over one chunk before it is set aside.
  Clock::duration timeout = std::chrono::seconds(10);
  // Hears of each failure of the device, and of whether it has now been set aside.
  std::function<void(const absl::Status& cause, bool set_aside)> on_failure = [](auto&&...) {};
};

struct Counts {
  // Runs of ops that have a device kernel.
  uint64_t device_calls = 0;
  uint64_t cpu_calls = 0;
  // Those of `cpu_calls` that were meant for the device, which was full or failed.
  uint64_t fallbacks = 0;
  uint64_t uploaded_bytes = 0;
  uint64_t downloaded_bytes = 0;
};

// Shares a device among ops, and decides which of them use it. No op queues for it: one that finds
// it full runs on the CPU. Thread-safe, and usable() and counts() never wait.
class Offload {
 public:
  // The device is set aside for good after this many failures with no success between them.
  static constexpr int kFailuresToSetAside = 3;

  using Job = absl::FunctionRef<absl::Status(Transfer&)>;

  // With no device: it only counts.
  Offload() = default;
  // Sends every op to the device.
  static absl::StatusOr<std::unique_ptr<Offload>> Create(std::shared_ptr<Device> device,
                                                         Options options);

  // These two are for start-up, while no op runs.
  void OffloadOnlyPast(std::vector<Crossover> crossovers) { crossovers_ = std::move(crossovers); }
  void ResetCounts();

  // False if TryRun is sure to leave an input of this size to the CPU, and so not to wait.
  bool MayTake(double input_bytes) const;
  // Gives true if `job` has run on the device, and false if the caller is to do the work on the CPU
  // from the start. It fails only if the call is unwanted.
  absl::StatusOr<bool> TryRun(const OpContext& context, const Workload& work, Footprint footprint,
                              Job job);

  bool usable() const { return usable_; }
  Counts counts() const;
  // Why the device last turned an op away or failed it.
  absl::Status last_fallback() const;
  size_t device_bytes() const { return options_.device_bytes; }
  size_t most_chunk_bytes() const { return most_chunk_bytes_; }

 private:
  // The lease of an op that gave up, which the device may still be writing to.
  struct Abandoned {
    Lease lease;
    Clock::time_point since;
  };

  absl::Status RunOnDevice(const OpContext& context, const ChunkPlan& plan, Job job);
  absl::StatusOr<Lease> Acquire(const ChunkPlan& plan);
  void Release(const Lease& lease) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status ReclaimAbandoned() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void NoteFallback(const absl::Status& cause);

  std::shared_ptr<Device> device_;
  Options options_;
  size_t most_chunk_bytes_ = 0;
  std::optional<std::vector<Crossover>> crossovers_;
  std::vector<Lane> lanes_;

  std::atomic<bool> usable_ = false;
  std::atomic<int> failures_in_a_row_ = 0;
  std::atomic<uint64_t> device_calls_ = 0;
  std::atomic<uint64_t> cpu_calls_ = 0;
  std::atomic<uint64_t> fallbacks_ = 0;
  std::atomic<uint64_t> uploaded_bytes_ = 0;
  std::atomic<uint64_t> downloaded_bytes_ = 0;

  mutable Mutex mutex_;
  Arena pinned_memory_ ABSL_GUARDED_BY(mutex_);
  Arena device_memory_ ABSL_GUARDED_BY(mutex_);
  std::vector<Lane*> free_lanes_ ABSL_GUARDED_BY(mutex_);
  std::vector<Abandoned> abandoned_ ABSL_GUARDED_BY(mutex_);
  absl::Status last_fallback_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorops::offload
