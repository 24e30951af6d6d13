#include "core/redis/primary_selector.h"

#include <algorithm>
#include <vector>

#include "core/base/status.h"

namespace tensorops::redis {

absl::StatusOr<size_t> PrimarySelector::Select(std::span<const NodeState> states) {
  std::erase_if(replicas_, [&](const auto& replica) {
    return std::ranges::find(states, replica.first, &NodeState::address) == states.end();
  });
  std::vector<const NodeState*> primaries;
  // The current primary and any promoted replica. Beside these, other primaries are stale.
  std::vector<const NodeState*> contenders;
  for (const NodeState& node : states) {
    if (node.role == NodeState::Role::kReplica) replicas_[node.address] = node.run_id;
    // One process may answer at several addresses, as it does on IPv4 and IPv6.
    const auto same_process = [&](const NodeState* other) { return other->run_id == node.run_id; };
    if (node.role != NodeState::Role::kPrimary || std::ranges::any_of(primaries, same_process)) {
      continue;
    }
    primaries.push_back(&node);
    if (IsCurrent(node) || WasPromoted(node)) contenders.push_back(&node);
  }
  const std::vector<const NodeState*>& candidates = contenders.empty() ? primaries : contenders;
  const NodeState& selected = *candidates.front();
  if (candidates.size() > 1) {
    return Error(Reason::kStoreUnavailable,
                 "the Redis host has two primaries, at {} and {}; make one a replica of the other, "
                 "or have the name resolve to only one",
                 selected.address.text(), candidates[1]->address.text());
  }
  if (contenders.empty()) RETURN_IF_ERROR(CheckSuccessor(selected, states));
  current_ = selected;
  std::erase_if(replicas_, [&](const auto& replica) { return replica.second == selected.run_id; });
  return static_cast<size_t>(&selected - states.data());
}

bool PrimarySelector::IsCurrent(const NodeState& primary) const {
  return current_ && primary.run_id == current_->run_id;
}

bool PrimarySelector::WasPromoted(const NodeState& primary) const {
  const auto replica = replicas_.find(primary.address);
  if (replica != replicas_.end() && replica->second == primary.run_id) return true;
  return current_ && !current_->replication_id.empty() &&
         primary.previous_replication_id == current_->replication_id;
}

// For the only primary, if it is not known to have the current one's writes.
absl::Status PrimarySelector::CheckSuccessor(const NodeState& primary,
                                             std::span<const NodeState> states) const {
  if (!current_) return absl::OkStatus();
  const auto former = std::ranges::find(states, current_->address, &NodeState::address);
  if (former == states.end() || former->role != NodeState::Role::kUnreachable) {
    return absl::OkStatus();
  }
  return Error(Reason::kStoreUnavailable,
               "the Redis primary at {} is unavailable, and the one at {} was not its replica; to "
               "use that one, have the name resolve to it alone",
               current_->address.text(), primary.address.text());
}

}  // namespace tensorops::redis
