#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "core/maps/map.h"
#include "core/maps/redis/columns.h"
#include "core/maps/redis/layout.h"
#include "core/maps/redis/pin.h"
#include "core/redis/cluster.h"

namespace tensorops::redis {

// The rows of one map, spread over its shards. Only Create makes a shard, so one that Redis has
// lost stays missing, and whatever needs it fails with STORE_UNAVAILABLE. Thread-safe.
class Shards {
 public:
  // How many writes each shard has been sent.
  using WriteCounts = std::array<int64_t, kShardCount>;

  struct Stats {
    int64_t rows = 0;
    // Redis's own estimate, or a rougher one if it gives none.
    int64_t bytes = 0;
    int64_t writes = 0;
    // Whether every shard is there, and whether each was counted at the LSN that was asked for.
    bool whole = true;
    bool exact = true;
  };

  struct ToMeasure {
    const MapRecord* record;
    const ShardLsns* lsns;
  };

  // How far a pass over all shards has got.
  struct ScanPosition {
    size_t shard = 0;
    uint64_t cursor = 0;
  };

  // What one step of a sweep did.
  struct Page {
    size_t rows = 0;
    size_t erased = 0;
    std::optional<int64_t> oldest_kept = {};
    ScanPosition next = {};
  };

  // The cluster must outlive it.
  Shards(Cluster& cluster, uint64_t map_id, RowLayout layout = {})
      : cluster_(cluster), map_id_(map_id), layout_(layout) {}

  const RowLayout& layout() const { return layout_; }

  absl::Status Create(const OpContext& context) const;
  absl::Status Remove(const OpContext& context, Ack ack) const;

  // As Map::Lookup. Borrows from `budget` for values of variable width before it fetches them.
  absl::Status Lookup(const OpContext& context, const Column& keys, const LookupOutput& output,
                      const Budget& budget, Pin& pin) const;
  // Those of one shard, or of several small ones. Moves `shard` past them.
  absl::StatusOr<Column> Keys(const OpContext& context, size_t& shard, Pin& pin) const;
  // Takes as many keys off the front of `keys` as are worth fetching at once, and gives the rows of
  // those that are present.
  absl::StatusOr<Rows> Fetch(const OpContext& context, Column& keys, Pin& pin) const;

  // Inserts past the log, and so only for a map that no reader knows yet. Adds to `counts`, which
  // after STORE_FULL counts just the writes that were made.
  absl::Status Fill(const OpContext& context, const Rows& rows, WriteCounts& counts) const;
  // Checks that no write has been lost, and waits until replicas have them all.
  absl::Status Confirm(const OpContext& context, const WriteCounts& counts) const;

  // As Map::Sweep, within one shard, and for few enough rows that Redis does not pause.
  // A missing shard is skipped.
  absl::StatusOr<Page> Sweep(const OpContext& context, int64_t cutoff, size_t rows,
                             ScanPosition from) const;

  // Of what there is of each map now.
  static absl::StatusOr<std::vector<Stats>> Measure(const OpContext& context, Cluster& cluster,
                                                    std::span<const ToMeasure> maps);
  // Shards that are beyond `lsns` have their rows counted as of those.
  absl::StatusOr<Stats> Measure(const OpContext& context, const MapRecord& record,
                                const ShardLsns& lsns) const;

 private:
  enum class Reading { kValues, kSizes };

  absl::Status ListFields(const OpContext& context, size_t first_shard, size_t count, Pin& pin,
                          std::vector<Reply>& accepted) const;
  // Its reply is the shard's mark, and then an answer for each field that is added to it.
  Command ReadCommand(size_t shard, Reading reading, const Pin& pin) const;
  absl::Status Read(const OpContext& context, const Column& keys, Reading reading,
                    absl::FunctionRef<size_t(size_t)> reply_bytes, Pin& pin,
                    absl::FunctionRef<absl::Status(size_t, const redisReply&)> take) const;
  // The length of each key's value, and zero for an absent one.
  absl::StatusOr<std::vector<size_t>> ValueSizes(const OpContext& context, const Column& keys,
                                                 Pin& pin) const;

  Cluster& cluster_;
  const uint64_t map_id_;
  const RowLayout layout_;
};

}  // namespace tensorops::redis
