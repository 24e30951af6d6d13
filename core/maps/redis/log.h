#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <set>
#include <span>
#include <tuple>
#include <vector>

#include "core/maps/redis/catalog.h"
#include "core/maps/redis/logged_shards.h"
#include "core/maps/store.h"

namespace tensorops::redis {

// The one order of changes: a stream beside the catalogue.
//
// A write to a logged map has happened once its entry is there. The same script notes in the map's
// state that this is the last entry for each shard that it writes to, and notes in the entry which
// were the last before. So each shard has a chain of entries, and knows its own place. Whoever
// finds the two apart can mend that, whether a writer died, or Redis lost the end of a shard's
// history or of the log's. Thread-safe.
class Log {
 public:
  // All three must outlive it.
  Log(Cluster& cluster, Catalog& catalog, const RedisOptions& options);

  // Makes the maps logged ones, if they are not. MAP_ID_MISMATCH if one has no name.
  absl::Status Enlist(const OpContext& context, std::span<const uint64_t> map_ids);

  // These are as Map::Write, for a logged map, and MapStore::ApplyChanges.
  absl::StatusOr<size_t> Write(const OpContext& context, uint64_t map_id, const Mutation& mutation);
  absl::Status ApplyChanges(const OpContext& context, std::span<const RowChanges> changes,
                            const StreamPlace& place);

  // Waits briefly for writers to bring `shards` as far as `wanted`, and otherwise settles them.
  absl::Status Await(const OpContext& context, uint64_t map_id, const ShardPlaces& wanted,
                     ShardSet shards);
  // Makes each shard of a logged map agree with the log, as far as that went at the call. Fails if
  // one of `needed` is past mending.
  absl::Status Settle(const OpContext& context, uint64_t map_id, ShardSet needed);
  // For a map that was thought plain, but lacks a plain shard. Gives its state, with its shards
  // settled, if that is because it is logged.
  absl::StatusOr<MapState> Rediscover(const OpContext& context, uint64_t map_id, ShardSet needed);

  // These two give the next entries, but not always all. ABORTED as in follower.h.
  // None if there are none for as long as `wait`.
  absl::StatusOr<std::vector<Entry>> AwaitEntries(const OpContext& context, Place after,
                                                  Milliseconds wait) const;
  // At least one. `last` must have been the head, at some time since `after` was.
  absl::StatusOr<std::vector<Entry>> Entries(const OpContext& context, Place after,
                                             Place last) const;

 private:
  struct Repairs;

  absl::Status Append(const OpContext& context, Entry& entry, std::span<const RowChanges> names,
                      const StreamPlace& place);
  absl::StatusOr<size_t> Finish(const OpContext& context, const Entry& entry);
  absl::StatusOr<LoggedShards::Places> Adopted(const OpContext& context, uint64_t map_id);
  absl::StatusOr<bool> Trace(const OpContext& context, uint64_t map_id, size_t shard, Place have,
                             Place last, Repairs& repairs) const;
  absl::StatusOr<ShardSet> Mend(const OpContext& context, uint64_t map_id);
  absl::Status Trim(const OpContext& context, const Catalog::Moment& now);
  absl::Status Maintain(const OpContext& context);

  Cluster& cluster_;
  Catalog& catalog_;
  const RedisOptions& options_;
  const LoggedShards shards_;

  Mutex mutex_;
  // The map, the shard and its token, where mending has failed. Finding that out again is slow.
  std::set<std::tuple<uint64_t, size_t, uint64_t>> hopeless_ ABSL_GUARDED_BY(mutex_);

  // Only for the routine: each map's places when it was last settled, and the last map in turn.
  std::map<uint64_t, ShardPlaces> settled_;
  uint64_t visited_ = 0;
  bool failing_ = false;
  // Last, because its task uses everything above.
  PeriodicTask routine_;
};

}  // namespace tensorops::redis
