#pragma once

#include <absl/status/status.h>

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "core/redis/node.h"
#include "core/redis/primary_selector.h"

namespace tensorops::redis {

// Which primary serves each slot. A standalone Redis serves them all.
class Topology {
 public:
  void Assign(size_t first_slot, size_t last_slot, std::shared_ptr<Node> node) {
    ranges_[last_slot] = {first_slot, std::move(node)};
  }
  // Null if none does.
  std::shared_ptr<Node> OwnerOf(size_t slot) const;
  // The durability fault of the first primary that has one.
  absl::Status durability_fault() const;

 private:
  struct Range {
    size_t first_slot;
    std::shared_ptr<Node> node;
  };
  // By last slot.
  std::map<size_t, Range> ranges_;
};

// Follows which nodes there are, which of them answer, and what each serves, so that calls need no
// round trip to find out. Thread-safe.
class Monitor {
 public:
  // The options must outlive it.
  explicit Monitor(const ClientOptions& options) : options_(options) {}

  // Learns the topology, and from its first success on keeps it current. It must succeed before
  // any other call. UNAUTHENTICATED if the password is wrong.
  absl::Status Start(const OpContext& context);

  std::shared_ptr<const Topology> topology() const;
  std::shared_ptr<Node> NodeAt(const Address& address);
  // For a caller whose command failed or was redirected.
  void RefreshSoon() { task_->RunSoon(); }

 private:
  using Nodes = std::vector<std::shared_ptr<Node>>;

  absl::Status Refresh(const OpContext& context);
  absl::Status UpdateFromInfo(Node& node, const redisReply& info);
  absl::StatusOr<size_t> SelectPrimary(std::span<const NodeState> seeds);
  void SetHealth(Node& node, const absl::Status& health);
  absl::Status LoadSlots(const OpContext& context, const Nodes& members);
  void SetTopology(Topology topology, Nodes known);

  const ClientOptions& options_;
  // Only for the thread that refreshes.
  Nodes known_;
  PrimarySelector selector_;
  absl::Status selection_fault_;

  mutable Mutex mutex_;
  std::map<Address, std::weak_ptr<Node>> nodes_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<const Topology> topology_ ABSL_GUARDED_BY(mutex_);

  // Last, because its task uses everything above.
  std::optional<PeriodicTask> task_;
};

}  // namespace tensorops::redis
