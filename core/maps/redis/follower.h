#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "core/maps/redis/catalog.h"
#include "core/maps/redis/entry.h"
#include "core/redis/waiting.h"

namespace tensorops::redis {

// Keeps copies of maps equal to Redis, by way of the log. That is one order of every change to the
// catalogue and every write to a map, apart from the sweeping of expired rows. The log
// decides: a shard that lacks an entry, or has one that the log has lost, is put right before it is
// read. So a follower need not watch the shards.
//
// ABORTED means that the log does not go on from the caller's LSN: it was trimmed past it, or
// Redis lost it in a failover, a restart or a flush. Every copy is then void; start again with Now.
// After any other failure, such as STORE_UNAVAILABLE, the same call may be made again. Thread-safe.
class Follower {
 public:
  // The catalogue as of one entry.
  struct View {
    // Zero while Redis has no log, which the first write or Load makes. Until then changes to the
    // catalogue have no entries, so every Read gives a view.
    Lsn lsn = {};
    Catalog::Entries maps = {};
    // Versions give the ids of their maps, which are all in `maps`.
    std::shared_ptr<const PipelineRecords> pipelines = {};
  };

  // All that followed an LSN.
  struct Updates {
    // In order and without a gap, one for each write to any map. Skip the maps that are not copied.
    std::vector<Entry> entries = {};
    // The last of them, or the caller's own LSN if there are none.
    Lsn lsn = {};
    // As of `lsn`, if the catalogue has changed. It does not hold at any earlier entry, so show
    // it in one step with the entries from the first of Kind::kCatalog on.
    std::optional<View> view = {};
    // Redis had nothing later than `lsn` at some moment after this one.
    Clock::time_point as_of = {};
  };

  // Where a loaded copy is exact.
  struct Loaded {
    Lsn lsn = {};
    uint64_t position = 0;
  };

  // This server's latest entry. A copy has all of this server's finished writes and changes once
  // it has taken in the entry with that very `lsn`, or Updates whose `as_of` is after `time`.
  struct Written {
    Lsn lsn = {};
    Clock::time_point time = {};
  };

  virtual ~Follower() = default;

  // Changes nothing in Redis.
  virtual absl::StatusOr<View> Now(const OpContext& context) const = 0;

  // Returns as soon as there is an entry after `after`, or else after `wait`, but never more than
  // half the Redis timeout. Two round trips, and a few more for a backlog or a view.
  virtual absl::StatusOr<Updates> Read(const OpContext& context, Lsn after,
                                       Milliseconds wait) const = 0;

  // Copies the map while writes go on: `write` is given what to do to an empty table, about a
  // megabyte at a time, and its failure ends the load. The result may be before or after any other
  // LSN that the caller has. ABORTED here voids only this copy.
  virtual absl::StatusOr<Loaded> Load(
      const OpContext& context, const MapRecord& record,
      absl::FunctionRef<absl::Status(const Mutation&)> write) const = 0;

  // It never waits.
  virtual Written last_written() const = 0;
};

}  // namespace tensorops::redis
