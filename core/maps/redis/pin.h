#pragma once

#include <optional>

#include "core/maps/redis/shard_repair.h"

namespace tensorops::redis {

// Holds the reads of one map to the LSNs that the catalogue gave for its shards at one moment. A
// shard that is behind its LSN is waited for or repaired. One that is beyond it is read again
// through its undo records, and fails the read with ABORTED only if those are gone. Not
// thread-safe.
class Pin {
 public:
  // `repair` must outlive it.
  Pin(ShardRepair& repair, uint64_t map_id, const ShardLsns& lsns)
      : repair_(repair), map_id_(map_id), lsns_(lsns) {}

  const Lsn& lsn(size_t shard) const { return lsns_[shard]; }
  // Whether reads of the shard have to go through kRewindScript.
  bool must_rewind(size_t shard) const { return rewound_[shard]; }
  void Rewind(size_t shard) { rewound_.set(shard); }
  // Whether a read has failed for lack of undo records.
  bool too_old() const { return too_old_; }

  // Whether rows that the shard gave as of `found` may be used. None if the shard is missing.
  bool Accepts(size_t shard, std::optional<Lsn> found);
  // After refusals. OK to read those shards again.
  absl::Status Recover(const OpContext& context);

 private:
  ShardRepair& repair_;
  const uint64_t map_id_;
  const ShardLsns lsns_;
  ShardSet rewound_;
  // The shards refused since the last recovery.
  ShardSet behind_;
  ShardSet ahead_;
  // Those that have been waited for.
  ShardSet awaited_;
  bool too_old_ = false;
};

}  // namespace tensorops::redis
