#include "core/maps/redis/reclaimer.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "core/base/status.h"
#include "core/maps/redis/shards.h"

namespace tensorops::redis {

Reclaimer::Hold::Hold(Reclaimer& reclaimer, uint64_t map_id)
    : reclaimer_(reclaimer), map_id_(map_id) {
  Lock lock(reclaimer_.mutex_);
  reclaimer_.held_.insert(map_id_);
}

Reclaimer::Hold::~Hold() {
  Lock lock(reclaimer_.mutex_);
  reclaimer_.held_.erase(reclaimer_.held_.find(map_id_));
}

Reclaimer::Reclaimer(Cluster& cluster, Catalog& catalog, const RedisOptions& options)
    : cluster_(cluster),
      catalog_(catalog),
      options_(options),
      task_("redis-reclaimer", options.lease / 5, [this](const OpContext& context) {
        const absl::Status status = Sweep(context);
        const bool failing = !status.ok() && !absl::IsCancelled(status);
        if (!std::exchange(failing_, failing) && failing) {
          options_.warn(fmt::format("cannot reclaim unused rows for now: {}", MessageOf(status)));
        }
        // Whatever makes this fail is logged elsewhere, and the next round tries again.
        catalog_.CheckForLostChanges(context).IgnoreError();
      }) {}

std::vector<uint64_t> Reclaimer::HeldIds() const {
  std::vector<uint64_t> ids;
  Lock lock(mutex_);
  std::unique_copy(held_.begin(), held_.end(), std::back_inserter(ids));
  return ids;
}

absl::Status Reclaimer::Sweep(const OpContext& context) {
  // A long list must not hold up the next renewal. What is left comes up again.
  const Clock::time_point end = Clock::now() + options_.lease / 5;
  ASSIGN_OR_RETURN(const std::vector<uint64_t> condemned, catalog_.Sweep(context, HeldIds()));
  for (const uint64_t id : condemned) {
    RETURN_IF_ERROR(Shards(cluster_, id).Remove(context, Ack::kReplica));
    RETURN_IF_ERROR(catalog_.Forget(context, id));
    if (Clock::now() > end) break;
  }
  return absl::OkStatus();
}

}  // namespace tensorops::redis
