#pragma once

#include <absl/status/statusor.h>

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/maps/local/local_map.h"
#include "core/maps/mirror/mirror_store.h"
#include "core/maps/redis/follower.h"
#include "core/runtime/thread_pool.h"

namespace tensorops {

// Copies of the maps whose names match, kept equal to Redis. Thread-safe.
//
// One thread follows the log, and applies each entry to every copy in the log's order, so that the
// copies are always of one moment. Another loads maps meanwhile, each of which then joins the rest
// at its own LSN in the log. Copies go by id, so a swap only renames them.
class Mirror {
 public:
  // What readers see.
  struct Shown {
    struct Entry {
      MirrorState state;
      // Null unless it is serving. It is `published` for as long as it follows the log.
      std::shared_ptr<LocalMap> copy;
    };

    // The names that match.
    std::map<std::string, Entry, std::less<>> maps = {};
    std::shared_ptr<const PipelineRecords> pipelines = std::make_shared<const PipelineRecords>();
    // False while these may not be the names that go with the copies' rows.
    bool holds = false;
  };

  // `redis` must outlive it, and it the copies that it hands out.
  Mirror(RedisMapStore& redis, MirrorOptions options);
  ~Mirror();

  // Calls `look(shown, fresh)`, which must be short. If `fresh`, the copies are within the allowed
  // staleness, and have this server's own writes.
  template <typename Look>
  auto WithShown(Look look) const {
    // First, since it rises only after what it vouches for has been shown.
    const bool fresh = Clock::now() < fresh_until_.load();
    ReaderLock lock(shown_mutex_);
    return look(shown_, fresh && shown_.holds);
  }
  // Rises before a name can be seen to stand for another copy, as LocalReading needs.
  const std::atomic<uint64_t>& renamings() const { return renamings_; }

  // After a write has succeeded, and before its caller hears so. If the copies do not get it soon,
  // they are not fresh until they have. So a server that writes still reads from memory.
  void AwaitOwnWrites();

  // Whether each map that was there at the start is loaded, or has fallen back.
  bool started() const { return started_; }
  // Without the fallbacks.
  MirrorHealth health() const;

 private:
  using Clock = redis::Clock;
  using Follower = redis::Follower;

  // One try at copying a map. It is the loader's until it is done, and then the follower's.
  struct Load {
    std::string name;
    MapRecord record;
    // What a row is known to take, at the least.
    double least_row_bytes = 0;
    std::atomic<bool> wanted = true;
    std::atomic<bool> done = false;
    absl::Status status = {};
    Clock::duration took = {};
    std::shared_ptr<LocalMap> copy = {};
    // Where the copy is exact.
    redis::Lsn lsn = {};
  };

  struct Mirrored {
    std::string name;
    MapRecord record;
    MirrorState state = MirrorState::kLoading;
    // At most one of these two is set.
    std::shared_ptr<Load> load = {};
    std::shared_ptr<LocalMap> copy = {};
    Clock::time_point next_try = {};
    // After its last failure, if it has not served since.
    Clock::duration pause = {};
    double least_row_bytes = 0;
    bool holds_up_start = false;
  };

  // The loader's.
  absl::Status Fill(Load& load);

  // The follower's.
  void Follow(const OpContext& context);
  absl::Status Step(const OpContext& context);
  absl::Status CatchUp(const OpContext& context, Load& load) const;
  void TakeUpdates(Follower::Updates& updates, std::vector<Mirrored*>& joining);
  void TakeView(Follower::View view);
  void Apply(const redis::Entry& entry);
  void Join(std::vector<Mirrored*>& joining);
  void StartLoads();
  void Fail(Mirrored& map, const absl::Status& cause);
  void Drop(Mirrored& map, MirrorState state);
  void Show();
  void NoteProgress(std::span<const redis::Entry> entries, Clock::time_point as_of);

  void UpdateFreshness() ABSL_EXCLUSIVE_LOCKS_REQUIRED(progress_mutex_);

  RedisMapStore& redis_;
  const Follower& follower_;
  const MirrorOptions options_;
  const std::unique_ptr<Journal> journal_ = NoJournal();
  const LocalMap::Host host_;
  Cancellation closing_;
  // Frees copies, which neither a reader nor the follower has time for.
  ThreadPool reaper_{"map-reaper", 1};

  mutable SharedMutex shown_mutex_;
  Shown shown_ ABSL_GUARDED_BY(shown_mutex_);
  std::atomic<uint64_t> renamings_ = 0;
  std::atomic<Clock::time_point> fresh_until_ = Clock::time_point();
  std::atomic<bool> started_ = false;
  std::atomic<size_t> reloads_ = 0;

  const Clock::time_point start_time_ = Clock::now();
  mutable Mutex progress_mutex_;
  std::condition_variable_any progressed_;
  // The copies have every change that was made before this.
  Clock::time_point as_of_ ABSL_GUARDED_BY(progress_mutex_);
  // The time of a write of this server that the copies may lack. They are not fresh until `as_of_`
  // has passed it.
  Clock::time_point needed_ ABSL_GUARDED_BY(progress_mutex_);
  // The latest entries that the copies have, by their numbers modulo the array's size.
  std::array<redis::Lsn, 1024> recent_ ABSL_GUARDED_BY(progress_mutex_);

  // Only for the follower.
  std::map<uint64_t, Mirrored> maps_;
  // Where all the copies are. None while the log is to be taken up anew.
  std::optional<redis::Lsn> lsn_;
  std::shared_ptr<const PipelineRecords> pipelines_ = std::make_shared<const PipelineRecords>();
  bool names_hold_ = false;
  // Whether `shown_` lacks something.
  bool changed_ = false;
  bool failing_ = false;

  // Last, because their tasks use everything above.
  ThreadPool loader_{"mirror-loader", 1};
  redis::PeriodicTask task_;
};

}  // namespace tensorops
