#pragma once

#include <absl/status/statusor.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "server/access.h"
#include "server/calls/backend.h"
#include "server/calls/congestion.h"
#include "server/calls/method.h"
#include "server/metrics.h"

namespace tensorops::server {

// Decides whether a call is let in, and on which threads its turns run. Thread-safe.
class Dispatcher {
 public:
  struct Route {
    // Null if there is no such method.
    const Method* method;
    MethodMetrics* metrics;
    // The method's own, unless a remote store would make it wait where nothing may.
    Lane lane = Lane::kQuick;
  };

  Dispatcher(Backend& backend, const AccessControl& access, Metrics& metrics);

  Backend& backend() { return backend_; }
  Congestion& congestion() { return congestion_; }
  const Route& Find(std::string_view path) const;

  // Checks the caller and takes the call's place, before any of its request is read.
  absl::StatusOr<Reservation> Admit(const Method& method,
                                    std::optional<std::string_view> authorization);

  // OVERLOADED if a turn queued now would probably end after `deadline`. Without this a standing
  // queue would start each call just before it expires, and finish none.
  absl::Status CheckQueue(Lane lane, Cancellation::Clock::time_point deadline) const;
  void Schedule(Lane lane, std::function<void()> turn);

  // Whether no call has been admitted since this was last asked, and none is in flight.
  bool TakeIdle();

 private:
  // The turns of one pool, queued or running, and a moving average of their run time.
  class Backlog {
   public:
    explicit Backlog(ThreadPool& pool) : pool_(pool) {}
    ~Backlog();

    size_t turns() const { return turns_; }
    absl::Status Check(Cancellation::Clock::time_point deadline) const;
    void Submit(std::function<void()> turn);

   private:
    ThreadPool& pool_;
    std::atomic<size_t> turns_ = 0;
    std::atomic<int64_t> mean_turn_nanoseconds_ = 0;
  };

  Backend& backend_;
  const bool remote_store_;
  const AccessControl& access_;
  std::map<std::string, Route, std::less<>> routes_;
  const Route unknown_;

  Quota calls_;
  Quota bulk_calls_;
  Quota watches_;
  Congestion congestion_;
  std::atomic<bool> admitted_any_ = false;

  ThreadPool storage_;
  ThreadPool bulk_;
  Backlog compute_backlog_;
  Backlog storage_backlog_{storage_};
};

}  // namespace tensorops::server
