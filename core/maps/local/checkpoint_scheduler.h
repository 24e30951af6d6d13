#pragma once

#include <absl/status/status.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <set>
#include <vector>

#include "core/base/mutex.h"
#include "core/maps/local/local_map.h"
#include "core/runtime/thread_pool.h"

namespace tensorops {

// Keeps maps within their space on disk. Thread-safe.
//
// A map's waste is what its journal holds beyond its rows, and a checkpoint removes it by writing
// the rows anew. Waste may reach the size of the rows plus a slack: a checkpoint starts at half of
// that, and at all of it the map's writers wait. Writers also wait for checkpoints, of any map,
// before they take the space that a checkpoint needs.
class CheckpointScheduler {
 public:
  using Maps = std::vector<std::shared_ptr<LocalMap>>;

  struct Host {
    Journal& journal;
    // What all maps take in memory, which is more than any takes in a snapshot.
    const Quota& memory;
    std::function<Maps()> maps;
    // Keeps `written` at the bytes that the new snapshot has so far. CANCELLED is no failure.
    std::function<absl::Status(LocalMap&, std::atomic<size_t>& written)> checkpoint;
  };

  CheckpointScheduler(size_t slack_bytes, Host host)
      : slack_bytes_(slack_bytes), host_(std::move(host)) {}

  // Before `bytes` more are stored, in the log of `writer` or, if that is null, in an import.
  // Returns when there is space, or when no checkpoint would make any.
  void AwaitSpace(LocalMap* writer, size_t bytes);
  // After a map has changed. Does not wait for the checkpoint.
  void CheckpointIfDue(LocalMap& map);
  // Starts no more checkpoints, and waits for those that have been started.
  void Stop();

  // With this much beyond the journal's own needs, no overwrite is refused.
  size_t NeededBytes() const;

 private:
  using Clock = std::chrono::steady_clock;

  size_t MostWaste(size_t row_bytes) const { return row_bytes + slack_bytes_; }
  // Below this, a checkpoint frees too little for what it costs, however full the disk is.
  size_t LeastWaste(size_t row_bytes) const { return row_bytes / 8 + slack_bytes_ / 16; }

  bool StartCheckpointForSpace(LocalMap* writer, size_t bytes);
  // Whether a checkpoint of the map is now queued or running.
  bool Start(LocalMap& map);
  void Run(uint64_t map_id, const std::weak_ptr<LocalMap>& weak);

  const size_t slack_bytes_;
  const Host host_;
  std::atomic<size_t> written_ = 0;

  Mutex mutex_;
  Condition checkpoint_ended_;
  uint64_t checkpoints_ended_ ABSL_GUARDED_BY(mutex_) = 0;
  std::set<uint64_t> running_ ABSL_GUARDED_BY(mutex_);
  // Trying again at the very next write would only keep a failing disk busy.
  Clock::time_point next_attempt_ ABSL_GUARDED_BY(mutex_);
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;

  // Last, because its tasks use everything above.
  ThreadPool thread_{"checkpoints", 1, ThreadPool::Priority::kBackground};
};

}  // namespace tensorops
