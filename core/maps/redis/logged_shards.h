#pragma once

#include <absl/status/statusor.h>

#include <array>
#include <optional>
#include <span>

#include "core/maps/redis/entry.h"
#include "core/redis/cluster.h"

namespace tensorops::redis {

// The start of a script on the shard KEYS[1]. It returns {false} if that is missing, and otherwise
// sets `shard`, `mark`, and the bounds `low` and `high` of the indexes of its undo records.
constexpr std::string_view kOpenShardScript = R"(
local shard, earlier = KEYS[1], {}
local mark, kept = unpack(redis.call('HMGET', shard, 'n', 'u'))
if not mark then return {false} end
local era, low, middle, high = struct.unpack('<I8I8I8I8', kept)
)";

// May follow that. Without changing the shard, it goes back through the undo records until `mark`
// is at or before the LSN ARGV[1], or until they run out. `earlier` then has the value that each
// field had at `mark` if it was written since, or false if it was absent. `top` is `high` as of
// then.
constexpr std::string_view kRewindScript = R"(
local goal, top = struct.unpack('<I8', ARGV[1]), high
while top > low and mark:sub(1, 16) ~= ARGV[1] and struct.unpack('<I8', mark) >= goal do
  local lsn, before, fields, old = cmsgpack.unpack(redis.call('HGET', shard, 'u' .. (top - 1)))
  if lsn ~= mark:sub(1, 16) then break end
  for i, field in ipairs(fields) do
    earlier[field] = old[math.floor((i - 1) / 2000) + 1][(i - 1) % 2000 + 1]
  end
  mark, top = before, top - 1
end
)";

// From the value of kMarkField. None for nil, which means that the shard is missing.
std::optional<Lsn> LsnInMark(const redisReply& mark);

absl::Status ShardMissing(uint64_t map_id);

// The steps by which shards follow the log. Each takes effect only from the LSN that it is meant
// for, so any server may take it, at any time and any number of times. Applying an entry leaves an
// undo record with the values that it replaced. Thread-safe.
class LoggedShards {
 public:
  // None for a shard that is missing, or that has not been upgraded.
  using Lsns = std::array<std::optional<Lsn>, kShardCount>;

  // Of one map, for Apply.
  struct Progress {
    // The shards that have yet to show the entry's LSN.
    ShardSet left;
    // Those of them that show a later number instead.
    ShardSet passed = {};
    // By the others, and only for an entry of Kind::kWrite.
    size_t erased = 0;
  };

  // The cluster must outlive it.
  explicit LoggedShards(Cluster& cluster) : cluster_(cluster) {}

  absl::StatusOr<Lsns> LsnsOf(const OpContext& context, uint64_t map_id, ShardSet shards) const;

  // Moves those of `shards` that are under their OldShardKey to their ShardKey, at the LSN before
  // every entry.
  absl::Status Upgrade(const OpContext& context, uint64_t map_id, ShardSet shards) const;

  // `progress` has one element for each of the entry's maps. It works even past maxmemory.
  absl::Status Apply(const OpContext& context, const Entry& entry, std::span<Progress> progress,
                     Ack ack = Ack::kPrimary) const;

  // Takes entries back from a shard that is at `diverged`, until it is at or before `goal` or can
  // go no further.
  absl::Status Undo(const OpContext& context, uint64_t map_id, size_t shard, Lsn diverged,
                    Lsn goal) const;

  // The first call in a later era drops the undo records from before the last such call. Any call
  // is a write that `ack` can wait for.
  absl::Status DropUndo(const OpContext& context, uint64_t map_id, uint64_t era, Ack ack) const;

 private:
  Cluster& cluster_;
};

}  // namespace tensorops::redis
