#include "server/admission/admission.h"

namespace tensorops::server {
namespace {

// Health checks, streams and transfers must go on however busy their connection is.
bool YieldsToCongestion(const Method& method) {
  return method.needs.role != Role::kNone && !method.streaming;
}

}  // namespace

Quota* Admission::SlotsFor(const Method& method) {
  // A health check must always be answered, and ends at once. A watch lasts, so watches are
  // counted.
  if (method.needs.role == Role::kNone) return method.streaming ? &watches_ : nullptr;
  const bool writes = method.needs.store == StoreUse::kWrites;
  if (method.needs.cost == Cost::kBulk) return writes ? &imports_ : &exports_;
  return writes ? &writes_ : &reads_;
}

absl::StatusOr<Admission::Ticket> Admission::Admit(const Method& method, const std::string& peer,
                                                   std::optional<std::string_view> authorization,
                                                   Clock::time_point now) {
  ASSIGN_OR_RETURN(const Role role, access_.Check(method.needs.role, authorization));
  Quota* const slots = SlotsFor(method);
  if (slots == nullptr) return Ticket{role, Reservation(watches_)};
  Ticket ticket{role, Reservation(*slots)};
  if (!backend_.slow_clients.Grow(ticket.slot, 1, peer)) {
    return Error(Reason::kOverloaded, "the server is busy: it has {} such calls in flight ({})",
                 slots->limit(),
                 method.needs.cost == Cost::kBulk ? "--max-bulk-calls" : "--max-inflight-calls");
  }
  if (!admitted_any_.load(std::memory_order_relaxed)) admitted_any_ = true;
  if (YieldsToCongestion(method)) {
    ASSIGN_OR_RETURN(ticket.connection_slot, congestion_.Admit(peer, now));
  }
  return ticket;
}

void Admission::OnExpiredInTransit(const Method& method, const std::string& peer,
                                   Clock::time_point admitted) {
  if (YieldsToCongestion(method)) congestion_.OnExpiredInTransit(peer, admitted, Clock::now());
}

}  // namespace tensorops::server
