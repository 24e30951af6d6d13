#pragma once

#include <absl/status/statusor.h>

#include <atomic>
#include <optional>
#include <string>
#include <string_view>

#include "server/admission/access.h"
#include "server/admission/congestion.h"
#include "server/calls/backend.h"
#include "server/calls/method.h"

namespace tensorops::server {

// Decides whether a call is let in, before any of its request is read. Reads, writes and transfers
// have slots of their own, so a store that takes no writes still serves reads. Thread-safe.
class Admission {
 public:
  using Clock = Congestion::Clock;

  // What an admitted call holds until it ends.
  struct Ticket {
    Role role;
    // Empty for a call that is not counted.
    Reservation slot;
    Congestion::Slot connection_slot = {};
  };

  Admission(Backend& backend, const AccessControl& access) : backend_(backend), access_(access) {}

  // UNAUTHENTICATED, PERMISSION_DENIED or OVERLOADED.
  absl::StatusOr<Ticket> Admit(const Method& method, const std::string& peer,
                               std::optional<std::string_view> authorization,
                               Clock::time_point now);
  // For an admitted call whose deadline passed while its messages were on their way.
  void OnExpiredInTransit(const Method& method, const std::string& peer,
                          Clock::time_point admitted);

  // Not counting health checks.
  size_t calls_in_flight() const {
    return reads_.used() + writes_.used() + exports_.used() + imports_.used();
  }
  // Whether no call has been admitted since this was last asked, and none is in flight.
  bool TakeIdle() { return !admitted_any_.exchange(false) && calls_in_flight() == 0; }

 private:
  Quota* SlotsFor(const Method& method);

  Backend& backend_;
  const AccessControl& access_;
  Quota reads_{backend_.config.max_inflight_calls};
  Quota writes_{backend_.config.max_inflight_calls};
  Quota watches_{backend_.config.max_inflight_calls};
  Quota exports_{backend_.config.max_bulk_calls};
  Quota imports_{backend_.config.max_bulk_calls};
  Congestion congestion_;
  std::atomic<bool> admitted_any_ = false;
};

}  // namespace tensorops::server
