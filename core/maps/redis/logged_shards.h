#pragma once

#include <absl/status/statusor.h>

#include <array>
#include <optional>
#include <span>

#include "core/maps/redis/entry.h"
#include "core/redis/cluster.h"

namespace tensorops::redis {

// What a logged shard says of itself with each read.
struct ShardMark {
  static ShardMark From(std::string_view bytes);

  // The last entry that it has taken.
  Place place = {};
  // The number of the last that was an ApplyChanges.
  uint64_t last_changes = 0;
};

// The steps by which the shards of logged maps follow the log. Each takes effect only from the
// place that it is meant for, so any server may take it, at any time and any number of times.
// Thread-safe.
class LoggedShards {
 public:
  // None for a shard that is missing, or that has not been adopted.
  using Places = std::array<std::optional<Place>, kShardCount>;

  // Of one map, for Apply.
  struct Progress {
    // The shards that have yet to show the entry's place.
    ShardSet left;
    // Those of them that show a later number instead.
    ShardSet passed = {};
    // By the others, and only for an entry of Kind::kWrite.
    size_t erased = 0;
  };

  // The cluster must outlive it.
  explicit LoggedShards(Cluster& cluster) : cluster_(cluster) {}

  absl::StatusOr<Places> PlacesOf(const OpContext& context, uint64_t map_id, ShardSet shards) const;
  // Those of `shards` that exist in that form.
  absl::StatusOr<ShardSet> Existing(const OpContext& context, uint64_t map_id, ShardSet shards,
                                    ShardForm form) const;

  // Turns plain shards into logged ones. Their keys change, which is the one thing that stops a
  // plain write that is on its way, even from a server that knows nothing of the log.
  absl::Status Adopt(const OpContext& context, uint64_t map_id, ShardSet shards) const;

  // `progress` has one element for each of the entry's maps. It works even past maxmemory.
  absl::Status Apply(const OpContext& context, const Entry& entry,
                     std::span<Progress> progress) const;

  // Takes entries back from a shard that is at `stray`, until it is at or before `goal` or can go
  // no further.
  absl::Status Undo(const OpContext& context, uint64_t map_id, size_t shard, Place stray,
                    Place goal) const;

  // The first call in a later era drops what Undo would need to go back past the last such call.
  // Any call is a write that `ack` can wait for.
  absl::Status Tidy(const OpContext& context, uint64_t map_id, uint64_t era, Ack ack) const;

 private:
  Cluster& cluster_;
};

}  // namespace tensorops::redis
