#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <optional>
#include <span>
#include <string>

#include "core/redis/address.h"

namespace tensorops::redis {

// What one probe found at an address of a standalone Redis.
struct NodeState {
  enum class Role { kUnreachable, kReplica, kPrimary };

  Address address;
  Role role = Role::kUnreachable;
  // These come from INFO. The first is new at each start of a process. A replica that is promoted
  // takes a new replication id, and keeps that of its former primary as the previous one.
  std::string run_id = {};
  std::string replication_id = {};
  std::string previous_replication_id = {};
};

// Decides which address of a host name is the primary to use. After a failover the old primary can
// return as a primary, and what is written to it is lost once it is made a replica. So the selector
// leaves a primary only for a promoted replica, or when the name no longer resolves to it.
// Not thread-safe.
class PrimarySelector {
 public:
  // Takes one state for each address of the name, of which at least one is a primary. Gives the
  // index of the one to use, or STORE_UNAVAILABLE if using any of them could lose writes.
  absl::StatusOr<size_t> Select(std::span<const NodeState> states);

 private:
  bool IsCurrent(const NodeState& primary) const;
  bool WasPromoted(const NodeState& primary) const;
  absl::Status CheckSuccessor(const NodeState& primary, std::span<const NodeState> states) const;

  // The primary that was last selected, as it was then.
  std::optional<NodeState> current_;
  // The run id of each process that has been a replica since it was last selected.
  std::map<Address, std::string> replicas_;
};

}  // namespace tensorops::redis
