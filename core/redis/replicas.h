#pragma once

#include <absl/status/status.h>

#include <span>

#include "core/redis/node.h"

// Waiting for replicas, and knowing beforehand when that is futile.
//
// A replica is in service from its first report of how far it has got until its primary drops it.
// Redis already calls one online while it loads the primary's snapshot, but then it can neither
// confirm a write nor take over, so it counts for nothing.
namespace tensorops::redis {

// Who must have a write before it counts as done.
enum class Ack {
  kPrimary,
  // Also one replica, of each primary that has any in service or that needs one. Nothing is sent to
  // a primary whose replicas are known not to confirm.
  kReplica,
  // Waits for a replica in service, but does without a replica that fails to confirm.
  kReplicaIfPossible,
};

// Runs the exchanges, and then waits for replicas as `ack` asks, for as long as they make progress.
absl::Status RunAndConfirm(const OpContext& context, std::span<Exchange> exchanges, Ack ack,
                           const ClientOptions& options);

// These two take a primary's reply to INFO, since managed services forbid CONFIG.
inline bool HasAppendOnlyFile(const redisReply& info) {
  return InfoField(info, "aof_enabled") == "1";
}
// STORE_UNAVAILABLE, with the remedy, if the primary can forget what it has acknowledged.
absl::Status CheckDurability(const Address& primary, const redisReply& info);

// Brings each node's replica_fault up to date. The first reply of each probe is to INFO.
void UpdateReplicaFaults(const OpContext& context, std::span<Exchange> probes);

}  // namespace tensorops::redis
