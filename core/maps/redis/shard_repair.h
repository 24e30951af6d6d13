#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <set>
#include <tuple>

#include "core/maps/redis/catalog.h"
#include "core/maps/redis/in_progress.h"
#include "core/maps/redis/logged_shards.h"

namespace tensorops::redis {

// Makes shards agree with the log, whether a writer died, or Redis lost the end of a shard's
// history or of the log's. Each call needs only the nodes of the log and of the shards that it is
// given. Thread-safe.
class ShardRepair {
 public:
  // All four must outlive it. `own_entries` has the tokens of the entries that this server's
  // writers have yet to apply.
  ShardRepair(Cluster& cluster, Catalog& catalog, const RedisOptions& options,
              InProgress& own_entries)
      : cluster_(cluster),
        catalog_(catalog),
        options_(options),
        own_entries_(own_entries),
        shards_(cluster) {}

  // As LoggedShards::LsnsOf, once any that were under their old keys have been upgraded.
  absl::StatusOr<LoggedShards::Lsns> LsnsOf(const OpContext& context, uint64_t map_id,
                                            ShardSet shards) const;

  // Waits briefly for this server's writers to apply those entries. It does not ask Redis.
  absl::Status AwaitOwnWriters(const OpContext& context, const ShardLsns& lsns, ShardSet shards);
  // Waits for writers to bring `shards` as far as `wanted`, and repairs them if that stalls.
  absl::Status Await(const OpContext& context, uint64_t map_id, const ShardLsns& wanted,
                     ShardSet shards);
  // Brings `shards` to where the log had them at the call. Fails if one is lost.
  absl::Status Repair(const OpContext& context, uint64_t map_id, ShardSet shards);
  // As Repair, but gives the shards that are lost instead of failing.
  absl::StatusOr<ShardSet> RepairIfPossible(const OpContext& context, uint64_t map_id,
                                            ShardSet shards);

 private:
  // An entry with only the part of the map that is being repaired, and the shards that lack it.
  struct Step {
    Entry entry;
    ShardSet shards = {};
  };
  // By the entry's number.
  using Steps = std::map<uint64_t, Step>;

  absl::StatusOr<bool> Trace(const OpContext& context, uint64_t map_id, size_t shard, Lsn have,
                             Lsn last, Steps& steps) const;
  absl::StatusOr<ShardSet> Take(const OpContext& context, Steps& steps) const;

  Cluster& cluster_;
  Catalog& catalog_;
  const RedisOptions& options_;
  InProgress& own_entries_;
  const LoggedShards shards_;
  // The ids of the maps that are being repaired.
  InProgress repairs_;

  Mutex mutex_;
  // The map, the shard and its token, where a repair has failed. Finding that out again is slow.
  std::set<std::tuple<uint64_t, size_t, uint64_t>> unrepairable_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorops::redis
