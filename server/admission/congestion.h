#pragma once

#include <absl/status/statusor.h>

#include <atomic>
#include <chrono>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <string>

namespace tensorops::server {

// Limits the calls in flight on a connection whose calls keep expiring in transit. Calls share a
// connection evenly, so with too many of them all are late, and no queue of ours shows it.
//
// A connection is known here only from its first such expiry until a second or two without expiries
// or refusals. Thread-safe.
class Congestion {
 public:
  using Clock = std::chrono::steady_clock;
  // Whoever holds a slot counts as a call in flight.
  using Slot = std::shared_ptr<const void>;

  static constexpr size_t kLowestLimit = 4;
  static constexpr size_t kHighestLimit = 1 << 30;

  // Whether any connection is known. Until one is, Admit takes no lock.
  bool any() const { return any_.load(std::memory_order_relaxed); }

  // OVERLOADED if the connection is at its limit.
  absl::StatusOr<Slot> Admit(const std::string& connection, Clock::time_point now);
  void OnExpiredInTransit(const std::string& connection, Clock::time_point admitted,
                          Clock::time_point now);

 private:
  struct Connection {
    explicit Connection(Clock::time_point now) : window_start(now) {}
    size_t in_flight() const { return static_cast<size_t>(slot.use_count()) - 1; }

    // When it was first noticed, or its limit last cut. Earlier calls say nothing about the present
    // limit, and ignoring them keeps a single burst of expiries from setting any.
    Clock::time_point window_start;
    Slot slot = std::make_shared<char>();
    size_t limit = kHighestLimit;
    // Since the last cut, and halved at each review.
    size_t admitted = 0;
    size_t expired = 0;
    // Whether a call has expired or been refused since the last review.
    bool troubled = true;
  };

  // Once a second, doubles the limits and forgets the connections that have recovered.
  void Review(Clock::time_point now);

  std::atomic<bool> any_ = false;
  std::mutex mutex_;
  std::map<std::string, Connection> connections_;
  Clock::time_point last_review_;
};

}  // namespace tensorops::server
