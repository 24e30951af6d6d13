#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "core/base/mutex.h"
#include "core/runtime/quota.h"

namespace tensorops::server {

// The calls that hold a slot or memory while they wait for their clients. They may keep it for as
// long as no one else needs it. So one client can use the whole server, and yet cannot keep others
// out. Thread-safe. Calls that are not slow never come here.
class SlowClients {
 public:
  struct Holding {
    // As gRPC names it: the host, a colon and the port.
    std::string peer;
    // Where the call has its one slot.
    const Quota* slots = nullptr;
    // Of the bytes in flight.
    size_t bytes = 0;
    // Whether its client has been silent for longer than any network explains.
    bool abandoned = false;
    // Makes the call end soon. It runs under this object's lock.
    std::function<void()> cancel;
  };

  explicit SlowClients(const Quota& bytes) : bytes_(bytes) {}

  // Adds a call, or brings it up to date. `call` is anything that identifies it.
  void Note(const void* call, Holding holding);
  void Forget(const void* call);

  // Like TryGrow, for a reservation of slots or of bytes. If the quota is used up, it cancels slow
  // calls to free some: abandoned ones, and those of a connection or host that holds far more than
  // `peer` would. It does not wait for them to end, and so overdraws the quota by up to a quarter.
  [[nodiscard]] bool Grow(Reservation& reservation, size_t amount, std::string_view peer) {
    return reservation.TryGrow(amount) || (any_ && GrowByCancelling(reservation, amount, peer));
  }

  size_t cancelled() const { return cancelled_; }

 private:
  struct Entry {
    Holding holding;
    bool cancelled = false;
  };

  bool GrowByCancelling(Reservation& reservation, size_t amount, std::string_view peer);

  const Quota& bytes_;
  std::atomic<bool> any_ = false;
  std::atomic<size_t> cancelled_ = 0;
  Mutex mutex_;
  std::map<const void*, Entry> calls_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorops::server
