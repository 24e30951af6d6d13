#include "core/maps/redis/in_progress.h"

#include "core/base/status.h"

namespace tensorops::redis {

absl::Status InProgress::Begin(const OpContext& context, uint64_t id) {
  Lock lock(mutex_);
  while (!ids_.insert(id).second) {
    RETURN_IF_ERROR(context.CheckWanted());
    ended_.wait_for(mutex_, kWaitSlice);
  }
  return absl::OkStatus();
}

void InProgress::End(uint64_t id) {
  {
    Lock lock(mutex_);
    ids_.erase(id);
  }
  ended_.notify_all();
}

absl::Status InProgress::AwaitEnd(const OpContext& context, std::span<const uint64_t> ids,
                                  Clock::time_point give_up) {
  Lock lock(mutex_);
  for (const uint64_t id : ids) {
    while (ids_.contains(id) && Clock::now() < give_up) {
      RETURN_IF_ERROR(context.CheckWanted());
      ended_.wait_for(mutex_, kWaitSlice);
    }
  }
  return absl::OkStatus();
}

}  // namespace tensorops::redis
