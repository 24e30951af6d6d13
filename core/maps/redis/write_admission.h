#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <span>

#include "core/base/mutex.h"
#include "core/maps/redis/entry.h"
#include "core/redis/cluster.h"

namespace tensorops::redis {

// Refuses a write before it is in the log, if a node of its shards could not take it. Afterwards is
// too late: a logged write is applied even past maxmemory. Redis itself checks the log's node.
//
// Asking the nodes is a round trip. So each answer grants this server a small part of the node's
// free memory for a moment, and writes within that need not ask. Thread-safe.
class WriteAdmission {
 public:
  // The cluster must outlive it.
  explicit WriteAdmission(Cluster& cluster) : cluster_(cluster) {}

  // STORE_FULL if a node lacks the memory for its part of the inserts, or STORE_UNAVAILABLE if one
  // is known to be down.
  absl::Status Check(const OpContext& context, std::span<const Entry> entries);

 private:
  // One node's part of a write.
  struct Part {
    Key any_shard = {};
    size_t bytes = 0;
  };
  using Parts = std::map<std::shared_ptr<Node>, Part>;

  struct Grant {
    size_t bytes = 0;
    Clock::time_point end = {};
  };

  Parts PartsOf(std::span<const Entry> entries) const;
  // False if the node has to be asked.
  bool Spend(const Node& node, size_t bytes);
  absl::Status Ask(const OpContext& context, const Parts& parts);

  Cluster& cluster_;
  Mutex mutex_;
  std::map<const Node*, Grant> grants_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorops::redis
