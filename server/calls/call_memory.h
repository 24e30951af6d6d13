#pragma once

#include <string_view>

#include "core/runtime/budget.h"
#include "core/runtime/quota.h"
#include "server/calls/backend.h"
#include "server/config/needs.h"

namespace tensorops::server {

// One call's part of the server's bytes in flight, which all of the call's budgets draw on. Not
// thread-safe.
class CallMemory final : public MemoryGate {
 public:
  struct Usage {
    // A transfer's allowance is counted here, and not in the bytes in flight.
    size_t charged = 0;
    size_t read = 0;
  };

  // `peer` names the connection, and must outlive this.
  CallMemory(Backend& backend, const Needs& needs, std::string_view peer)
      : backend_(backend),
        needs_(needs),
        peer_(peer),
        held_(backend.inflight_bytes),
        held_for_writes_(backend.write_bytes) {}

  // TOO_LARGE if no call may have so much, and OVERLOADED if others hold it now.
  absl::Status Admit(size_t bytes) override;
  absl::Status AnnounceRead(size_t bytes) override;

  Usage usage() const { return usage_; }
  void RollBackTo(Usage earlier);
  void Release(size_t bytes) { RollBackTo({usage_.charged - bytes, usage_.read}); }
  // Until ReleaseAll, nothing is refused or counted against other calls.
  void WaiveLimits() { limits_waived_ = true; }
  void ReleaseAll();

  // Of the server's bytes in flight.
  size_t held() const { return held_.size(); }

 private:
  absl::Status Hold(size_t bytes);

  Backend& backend_;
  const Needs needs_;
  const std::string_view peer_;
  Usage usage_;
  bool limits_waived_ = false;
  Reservation held_;
  Reservation held_for_writes_;
};

}  // namespace tensorops::server
