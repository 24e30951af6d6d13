#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <map>

#include "core/base/bytes.h"
#include "core/maps/redis/shard_repair.h"

namespace tensorops::redis {

// Bounds the log and the shards' undo records. Writes are grouped into eras, by size and by age,
// and both hold those of the last two. In the background it also finishes writes whose servers have
// died. Thread-safe.
class LogUpkeep {
 public:
  // An era takes no more writes once it has reached this size. Redis moves the log between nodes in
  // one piece, and ElastiCache only up to 256 MB.
  static constexpr size_t kEraBytes = 32 * kMiB;

  // All four must outlive it.
  LogUpkeep(Cluster& cluster, Catalog& catalog, const RedisOptions& options, ShardRepair& repair);

  // Does nothing if another writer has ended it.
  absl::Status EndFullEra(const OpContext& context);
  // Calls `write`, which must be safe to repeat after STORE_FULL. If that is its status, frees the
  // memory that past writes take in Redis and calls it again.
  absl::Status RetryIfFull(const OpContext& context, absl::FunctionRef<absl::Status()> write);

 private:
  absl::StatusOr<bool> EndEraIf(const OpContext& context,
                                absl::FunctionRef<bool(const Catalog::Moment&)> due);
  absl::Status Finish(const OpContext& context, uint64_t map_id, const ShardLsns& lsns);
  absl::Status Maintain(const OpContext& context);

  Catalog& catalog_;
  const RedisOptions& options_;
  ShardRepair& repair_;
  const LoggedShards shards_;
  // Lets one of this server's threads at a time end an era.
  InProgress trimming_;

  // Only for the task: each map's LSNs when it last finished it, and the last map it visited.
  std::map<uint64_t, ShardLsns> finished_;
  uint64_t visited_ = 0;
  bool failing_ = false;
  // Last, because it uses everything above.
  PeriodicTask task_;
};

}  // namespace tensorops::redis
