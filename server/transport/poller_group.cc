#include "server/transport/poller_group.h"

#include <functional>

namespace tensorops::server {

int PollerGroup::AcceptsToPost(int own, Clock::time_point now) {
  const int wanted = kAccepts - own;
  if (wanted == 0) return 0;
  if (IsBusy(now)) {
    accepts_ += wanted;
    return wanted;
  }
  // Of pollers that use up their last accepts at once, exactly one finds that no other has any.
  int all = own;
  return accepts_.compare_exchange_strong(all, kAccepts) ? wanted : 0;
}

void PollerGroup::OnArrival(const void* call, std::string_view peer, Clock::time_point now) {
  --accepts_;
  const size_t hash = std::hash<std::string_view>()(peer);
  const bool overlaps = latest_call_.exchange(call) != nullptr;
  if (latest_peer_.exchange(hash) == hash && !overlaps) return;
  // A race here only miscounts a call or two.
  if (now >= interval_end_.load()) {
    interval_end_ = now + kInterval;
    concurrent_calls_ = 0;
  }
  if (++concurrent_calls_ != kBusyCalls) return;
  const bool was_busy = IsBusy(now);
  busy_until_ = now + kBusyTime;
  if (!was_busy) Wake();
}

void PollerGroup::OnEnd(const void* call) { latest_call_.compare_exchange_strong(call, nullptr); }

void PollerGroup::Sleep() {
  std::unique_lock lock(mutex_);
  // NOLINTNEXTLINE(bugprone-spuriously-wake-up-functions): the caller's loop looks again.
  if (!IsBusy(Clock::now())) woken_.wait_for(lock, kInterval);
}

void PollerGroup::Wake() {
  const std::lock_guard lock(mutex_);
  woken_.notify_all();
}

}  // namespace tensorops::server
