#pragma once

#include <absl/status/statusor.h>

#include <span>
#include <vector>

#include "core/maps/redis/catalog.h"
#include "core/maps/redis/log_upkeep.h"
#include "core/maps/redis/shard_repair.h"
#include "core/maps/redis/write_admission.h"
#include "core/maps/writer.h"

namespace tensorops::redis {

// The one order of changes: a stream beside the catalogue.
//
// A write has happened once it is there, and one script appends all of it. That script notes in the
// map's state that this is the last entry for each shard that it writes to, and notes in the entry
// which were the last before. So each shard has a chain of entries. The writer then applies the
// entry to the shards, and ShardRepair does so if the writer fails. Thread-safe.
class Log {
 public:
  // All three must outlive it.
  Log(Cluster& cluster, Catalog& catalog, const RedisOptions& options);

  ShardRepair& repair() { return repair_; }
  LogUpkeep& upkeep() { return upkeep_; }

  // Gives the log a first entry, unless a write has done so.
  absl::Status Start(const OpContext& context);

  // As Map::Write and MapWriter::ApplyChanges.
  absl::StatusOr<size_t> Write(const OpContext& context, uint64_t map_id, const Mutation& mutation);
  // `states` has, by id, the state in which each map with required keys was found to have them. It
  // gives Overtaken, with nothing changed, if the shard of one of those keys has since been
  // written.
  absl::Status ApplyChanges(const OpContext& context, std::span<const RowChanges> changes,
                            const StreamPlace& stream, const std::map<uint64_t, MapState>& states);
  static absl::Status Overtaken();

  // What must hold for entries to be appended. Each span is empty, or has one for each of their
  // maps.
  struct Conditions {
    std::span<const RowChanges> names = {};
    // For some shards, the shard's number in a byte and then the LSN that must be its last.
    std::span<const std::string> last_writes = {};
    StreamPlace stream = {};
  };

  // These two give the next entries, but not always all. ABORTED as in follower.h.
  // None if there are none for as long as `wait`.
  absl::StatusOr<std::vector<Entry>> AwaitEntries(const OpContext& context, Lsn after,
                                                  Milliseconds wait) const;
  // At least one. `last` must have been the head, at some time since `after` was.
  absl::StatusOr<std::vector<Entry>> Entries(const OpContext& context, Lsn after, Lsn last) const;

 private:
  absl::StatusOr<size_t> Commit(const OpContext& context, std::span<Entry> entries,
                                const Conditions& conditions);
  absl::Status Append(const OpContext& context, std::span<Entry> entries,
                      const Conditions& conditions);
  absl::StatusOr<size_t> Apply(const OpContext& context, const Entry& entry, Ack ack);

  Cluster& cluster_;
  Catalog& catalog_;
  const RedisOptions& options_;
  const LoggedShards shards_;
  // The tokens of the entries that this server is appending or applying.
  InProgress own_entries_;
  WriteAdmission admission_;
  ShardRepair repair_;
  LogUpkeep upkeep_;
};

}  // namespace tensorops::redis
