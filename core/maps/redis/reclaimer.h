#pragma once

#include <set>

#include "core/maps/redis/catalog.h"

namespace tensorops::redis {

// Renews the leases of the maps that this server is using, and removes the rows of maps that have
// neither a name nor a lease, whichever server left them. Thread-safe.
class Reclaimer {
 public:
  // While it lives, the map's rows stay, with or without a name. It is first told to Redis within
  // a fifth of a lease, which is early enough for a map that had a name or a lease a moment ago.
  class Hold {
   public:
    Hold(Reclaimer& reclaimer, uint64_t map_id);
    Hold(const Hold&) = delete;
    Hold& operator=(const Hold&) = delete;
    ~Hold();

   private:
    Reclaimer& reclaimer_;
    const uint64_t map_id_;
  };

  // All three must outlive it.
  Reclaimer(Cluster& cluster, Catalog& catalog, const RedisOptions& options);

 private:
  std::vector<uint64_t> HeldIds() const;
  absl::Status Sweep(const OpContext& context);

  Cluster& cluster_;
  Catalog& catalog_;
  const RedisOptions& options_;
  mutable Mutex mutex_;
  std::multiset<uint64_t> held_ ABSL_GUARDED_BY(mutex_);
  // Only for the routine.
  bool failing_ = false;
  // Last, because its task uses everything above.
  PeriodicTask task_;
};

}  // namespace tensorops::redis
