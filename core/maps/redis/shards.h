#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "core/base/bytes.h"
#include "core/maps/redis/layout.h"
#include "core/maps/store.h"
#include "core/redis/cluster.h"

namespace tensorops::redis {

// A larger batch takes several exchanges, which bounds the buffers on both sides, and the time for
// which Redis serves nobody else.
constexpr size_t kWindowRows = 16384;
constexpr size_t kWindowBytes = 8 * kMiB;

// Decides whether what a shard gave may be used.
class ShardJudge {
 public:
  virtual ~ShardJudge() = default;
  // Which shards to read.
  virtual ShardForm form() const = 0;
  // `marker` is that form's, from the same moment as the rows. None if the shard is missing.
  virtual bool Accepts(size_t shard, std::optional<std::string_view> marker) = 0;
  // After refusals. OK to read those shards again.
  virtual absl::Status Recover(const OpContext& context) = 0;
};

// The rows of one map, spread over its shards. Only Create makes a shard, so one that Redis has
// lost stays missing, and whatever needs it fails with STORE_UNAVAILABLE. Thread-safe.
class Shards {
 public:
  // How many writes each shard has been sent.
  using Tally = std::array<int64_t, kShardCount>;

  struct Extent {
    int64_t rows = 0;
    // Redis's own estimate, or a rougher one if it gives none.
    int64_t bytes = 0;
    int64_t writes = 0;
    bool whole = true;
  };

  struct ToMeasure {
    const MapRecord* record;
    ShardForm form;
  };

  // A place in a pass over all shards.
  struct Bookmark {
    size_t shard = 0;
    uint64_t cursor = 0;
  };

  // What one step of a sweep did.
  struct Page {
    // False if the shard is missing, and so was skipped.
    bool found = false;
    size_t rows = 0;
    size_t erased = 0;
    std::optional<int64_t> oldest_kept = {};
    Bookmark next = {};
  };

  // The cluster must outlive it.
  Shards(Cluster& cluster, uint64_t map_id, RowLayout layout = {})
      : cluster_(cluster), map_id_(map_id), layout_(layout) {}

  const RowLayout& layout() const { return layout_; }

  absl::Status Create(const OpContext& context) const;
  absl::Status Remove(const OpContext& context, Ack ack) const;

  // As Map::Lookup. Borrows from `budget` for values of variable width before it fetches them.
  absl::Status Lookup(const OpContext& context, const Column& keys, const LookupOutput& output,
                      const Budget& budget, ShardJudge& judge) const;
  // Those of one shard, at one moment.
  absl::StatusOr<Column> Keys(const OpContext& context, size_t shard, ShardJudge& judge) const;
  // Takes as many keys off the front of `keys` as are worth fetching at once, and gives the rows of
  // those that are present.
  absl::StatusOr<Rows> Fetch(const OpContext& context, Column& keys, ShardJudge& judge) const;

  // To plain shards. Gives the number of keys added or erased, adds to `tally`, and adds to
  // `refused` the rows whose shards are missing. After STORE_FULL, the tally counts just the writes
  // that were made.
  absl::StatusOr<size_t> Write(const OpContext& context, const Mutation& mutation, Ack ack,
                               Tally& tally, std::vector<size_t>& refused) const;
  // How many each plain shard has had. None if one is missing.
  absl::StatusOr<std::optional<Tally>> Writes(const OpContext& context) const;
  // Checks that no write has been lost, and waits until replicas have them all.
  absl::Status Confirm(const OpContext& context, const Tally& tally) const;

  // As Map::Sweep, within one shard, and for few enough rows that Redis does not pause.
  absl::StatusOr<Page> Sweep(const OpContext& context, ShardForm form, int64_t cutoff, size_t rows,
                             Bookmark from) const;

  // Of what there is of each map. Only a map with a digest has its writes counted.
  static absl::StatusOr<std::vector<Extent>> Measure(const OpContext& context, Cluster& cluster,
                                                     std::span<const ToMeasure> maps);
  absl::StatusOr<Extent> Measure(const OpContext& context, const MapRecord& record,
                                 ShardForm form) const;

 private:
  enum class Reading { kValues, kSizes };

  absl::Status Read(const OpContext& context, const Column& keys, Reading reading,
                    absl::FunctionRef<size_t(size_t)> reply_bytes, ShardJudge& judge,
                    absl::FunctionRef<absl::Status(size_t, const redisReply&)> take) const;
  // The length of each key's value, and zero for an absent one.
  absl::StatusOr<std::vector<size_t>> ValueSizes(const OpContext& context, const Column& keys,
                                                 ShardJudge& judge) const;

  Cluster& cluster_;
  const uint64_t map_id_;
  const RowLayout layout_;
};

absl::Status ShardMissing(uint64_t map_id);
// For a failure after which some rows are written. STORE_FULL would promise that none are.
absl::Status AfterPartOfABatch(const absl::Status& status);

Column Gather(const Column& column, std::span<const size_t> rows);
Column DropFront(const Column& column, size_t count);
// How many of `count` rows fit in `bytes`, and at least one.
size_t RowsWithin(size_t bytes, size_t count, absl::FunctionRef<size_t(size_t)> weight);

}  // namespace tensorops::redis
