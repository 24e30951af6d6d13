#include "server/admission/congestion.h"

#include <algorithm>

#include "core/base/status.h"

namespace tensorops::server {
namespace {

constexpr std::chrono::seconds kReviewInterval(1);
// A cut takes this many expiries, and one in so many calls. A few callers with hopeless deadlines
// must not limit the others who share their proxy's connection.
constexpr size_t kExpiriesForCut = 8;
constexpr size_t kCallsPerExpiryForCut = 10;

}  // namespace

absl::StatusOr<Congestion::Slot> Congestion::Admit(const std::string& connection,
                                                   Clock::time_point now) {
  if (!any()) return Slot();
  const std::lock_guard lock(mutex_);
  Review(now);
  const auto found = connections_.find(connection);
  if (found == connections_.end()) return Slot();
  Connection& known = found->second;
  if (known.in_flight() >= known.limit) {
    known.troubled = true;
    return Error(Reason::kOverloaded,
                 "the server is busy: calls on this connection have been expiring in transit, so "
                 "for now it may have {} in flight",
                 known.limit);
  }
  ++known.admitted;
  return known.slot;
}

void Congestion::OnExpiredInTransit(const std::string& connection, Clock::time_point admitted,
                                    Clock::time_point now) {
  const std::lock_guard lock(mutex_);
  Review(now);
  Connection& known = connections_.try_emplace(connection, now).first->second;
  any_ = true;
  known.troubled = true;
  if (admitted < known.window_start) return;
  ++known.expired;
  if (known.expired < kExpiriesForCut || known.expired * kCallsPerExpiryForCut < known.admitted) {
    return;
  }
  known.limit = std::max(kLowestLimit, std::min(known.limit, known.in_flight()) / 2);
  known.window_start = now;
  known.admitted = known.expired = 0;
}

void Congestion::Review(Clock::time_point now) {
  if (now - last_review_ < kReviewInterval) return;
  // Every call comes by here, so a review this late means a whole interval without any.
  if (now - last_review_ >= 2 * kReviewInterval) connections_.clear();
  last_review_ = now;
  std::erase_if(connections_, [](const auto& entry) { return !entry.second.troubled; });
  for (auto& [name, known] : connections_) {
    known.limit = std::min(kHighestLimit, 2 * known.limit);
    // Not to zero: calls admitted before now may yet expire, and would be counted against none.
    known.admitted /= 2;
    known.expired /= 2;
    known.troubled = false;
  }
  any_ = !connections_.empty();
}

}  // namespace tensorops::server
