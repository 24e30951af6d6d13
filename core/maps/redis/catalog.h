#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <map>
#include <span>
#include <string>
#include <vector>

#include "core/maps/map_record.h"
#include "core/maps/redis/cluster.h"

namespace tensorops::redis {

// What each name stands for, and which maps have rows but no name. It is one Redis hash, so each
// read or change of it is atomic. Changes wait for a replica. Every call refuses a format that it
// does not know. Thread-safe.
class Catalog {
 public:
  // Names that are in use.
  using Entries = std::map<std::string, MapRecord, std::less<>>;

  // Both must outlive it.
  Catalog(Cluster& cluster, const RedisOptions& options) : cluster_(cluster), options_(options) {}

  absl::StatusOr<Entries> Find(const OpContext& context, std::span<const std::string> names) const;
  absl::StatusOr<Entries> List(const OpContext& context) const;
  // STORE_FULL if no further name may be added.
  absl::Status CheckRoom(const OpContext& context) const;

  // Must come before the map's shards, so that they are never unaccounted for. Starts its lease.
  absl::Status AnnounceImport(const OpContext& context, uint64_t map_id);

  // Lets `edit` change the entries for `names`, and stores the result in one step. If another
  // server comes between, `edit` is called again. A map that it adds must be an announced import;
  // one that it drops is left to its lease.
  //
  // A caller who repeats a swap undoes it, so a change that has been made fails only if `context`
  // does, or if Redis cannot be asked about it for half a lease.
  absl::Status Change(const OpContext& context, std::span<const std::string> names,
                      absl::FunctionRef<absl::Status(Entries&)> edit);

  // Renews the leases of `in_use`. Gives the maps that have neither a name nor a lease, which from
  // now on can never get a name, and whose shards are to be removed.
  absl::StatusOr<std::vector<uint64_t>> Sweep(const OpContext& context,
                                              std::span<const uint64_t> in_use);
  // For a map that Sweep gave, once its shards are gone.
  absl::Status Forget(const OpContext& context, uint64_t map_id);

 private:
  struct Edit;

  Command Script(std::string_view body, int version = 1) const;
  Command ApplyScript(uint64_t receipt, std::span<const Edit> edits) const;
  absl::StatusOr<Reply> RunScript(const OpContext& context, const Command& script, Ack ack);
  absl::StatusOr<bool> Apply(const OpContext& context, uint64_t receipt,
                             std::span<const Edit> edits);
  absl::Status TooManyMaps() const;

  Cluster& cluster_;
  const RedisOptions& options_;
};

}  // namespace tensorops::redis
