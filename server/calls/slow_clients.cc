#include "server/calls/slow_clients.h"

#include <algorithm>
#include <unordered_map>
#include <utility>
#include <vector>

#include "core/base/bytes.h"

namespace tensorops::server {
namespace {

// A call can come to hold this many times its request, so a smaller gap may be one between equals.
constexpr size_t kUnfairBytesFactor = 4;

std::string_view HostOfPeer(std::string_view peer) { return peer.substr(0, peer.rfind(':')); }

}  // namespace

void SlowClients::Note(const void* call, Holding holding) {
  Lock lock(mutex_);
  calls_[call].holding = std::move(holding);
  any_ = true;
}

void SlowClients::Forget(const void* call) {
  Lock lock(mutex_);
  calls_.erase(call);
  any_ = !calls_.empty();
}

bool SlowClients::GrowByCancelling(Reservation& reservation, size_t amount, std::string_view peer) {
  const Quota& quota = reservation.quota();
  const bool of_bytes = &quota == &bytes_;
  const auto share = [&](const Entry& call) -> size_t {
    return of_bytes ? call.holding.bytes : call.holding.slots == &quota;
  };
  Lock lock(mutex_);
  const size_t wanted = quota.used() + amount;
  if (wanted > quota.limit() + DivideRoundingUp(quota.limit(), 4)) return false;

  size_t capacity = quota.limit();
  std::vector<Entry*> holders;
  // By connection, and by host.
  std::unordered_map<std::string_view, size_t> held;
  for (auto& [id, call] : calls_) {
    if (call.cancelled) {
      capacity += share(call);
    } else if (share(call) != 0) {
      held[call.holding.peer] += share(call);
      held[HostOfPeer(call.holding.peer)] += share(call);
      holders.push_back(&call);
    }
  }
  const auto holds_far_more = [&](std::string_view other, std::string_view own) {
    const size_t own_share = held[own] + reservation.size() + amount;
    return held[other] > (of_bytes ? kUnfairBytesFactor : 1) * own_share;
  };
  std::erase_if(holders, [&](const Entry* call) {
    const Holding& other = call->holding;
    return !other.abandoned && !holds_far_more(other.peer, peer) &&
           !holds_far_more(HostOfPeer(other.peer), HostOfPeer(peer));
  });
  // The abandoned go first, and then as few as will do.
  std::sort(holders.begin(), holders.end(), [&](const Entry* left, const Entry* right) {
    return std::pair(left->holding.abandoned, share(*left)) >
           std::pair(right->holding.abandoned, share(*right));
  });
  size_t count = 0;
  while (capacity < wanted && count < holders.size()) capacity += share(*holders[count++]);
  if (capacity < wanted) return false;

  holders.resize(count);
  for (Entry* const call : holders) {
    call->cancelled = true;
    call->holding.cancel();
  }
  cancelled_ += count;
  reservation.Resize(reservation.size() + amount);
  return true;
}

}  // namespace tensorops::server
