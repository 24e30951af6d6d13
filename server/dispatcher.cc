#include "server/dispatcher.h"

#include <algorithm>
#include <utility>

#include "server/open_store.h"
#include "server/services/services.h"

namespace tensorops::server {
namespace {

// They mostly wait for the disk, and the more writers wait at once, the more share each sync.
constexpr size_t kStorageThreads = 32;
// With a remote store they also take the reads, and each has one call's round trips in flight.
constexpr size_t kRemoteStorageThreads = 64;

// Those that do not are listed, so that an oversight costs a hand-off and never a blocked thread.
bool MayUseStore(const Method& method) {
  return method.role != Role::kNone && !method.service.starts_with("grpc.") &&
         method.service != "tensorops.v1.OpService" && method.service != "tensorops.v1.InfoService";
}

Lane LaneOf(const Method& method, bool remote_store) {
  const bool waits = remote_store && method.lane != Lane::kBulk && MayUseStore(method);
  return waits ? Lane::kStorage : method.lane;
}

}  // namespace

Dispatcher::Dispatcher(Backend& backend, const AccessControl& access, Metrics& metrics)
    : backend_(backend),
      remote_store_(HasRemoteStore(backend.config)),
      access_(access),
      unknown_{nullptr, &metrics.ForMethod("unknown")},
      calls_(backend.config.max_inflight_calls),
      bulk_calls_(backend.config.max_bulk_calls),
      watches_(backend.config.max_inflight_calls),
      storage_("storage", remote_store_ ? kRemoteStorageThreads : kStorageThreads),
      bulk_("bulk", std::max<size_t>(2, backend.config.threads / 4),
            ThreadPool::Priority::kBackground),
      compute_backlog_(backend.compute) {
  for (const Method& method : AllMethods()) {
    routes_[method.path()] = {&method, &metrics.ForMethod(method.name),
                              LaneOf(method, remote_store_)};
  }
}

const Dispatcher::Route& Dispatcher::Find(std::string_view path) const {
  const auto route = routes_.find(path);
  return route == routes_.end() ? unknown_ : route->second;
}

absl::StatusOr<Reservation> Dispatcher::Admit(const Method& method,
                                              std::optional<std::string_view> authorization) {
  RETURN_IF_ERROR(access_.Check(method.role, authorization));
  const bool open = method.role == Role::kNone;
  // A health check must always be answered, and ends at once. A watch lasts, so they are counted.
  if (open && !method.stepped) return Reservation(watches_);
  const bool bulk = method.lane == Lane::kBulk;
  Reservation place(open ? watches_ : bulk ? bulk_calls_ : calls_);
  if (!place.TryGrow(1)) {
    return Error(Reason::kOverloaded, "the server is busy: it has {} such calls in flight ({})",
                 place.quota().limit(), bulk ? "--max-bulk-calls" : "--max-inflight-calls");
  }
  if (!admitted_any_.load(std::memory_order_relaxed)) admitted_any_ = true;
  return place;
}

absl::Status Dispatcher::CheckQueue(Lane lane, Cancellation::Clock::time_point deadline) const {
  if (lane == Lane::kQuick || lane == Lane::kCompute) return compute_backlog_.Check(deadline);
  if (lane == Lane::kBulk || !remote_store_) return absl::OkStatus();
  // A store that has fallen silent must leave places for the calls that do not need it.
  if (const size_t turns = storage_backlog_.turns(); 4 * turns >= 3 * calls_.limit()) {
    return Error(Reason::kOverloaded,
                 "the server is busy: {} calls are waiting for Redis (--max-inflight-calls)",
                 turns);
  }
  return storage_backlog_.Check(deadline);
}

void Dispatcher::Schedule(Lane lane, std::function<void()> turn) {
  if (lane == Lane::kBulk) return bulk_.Submit(std::move(turn));
  (lane == Lane::kStorage ? storage_backlog_ : compute_backlog_).Submit(std::move(turn));
}

bool Dispatcher::TakeIdle() {
  return !admitted_any_.exchange(false) && calls_.used() + bulk_calls_.used() == 0;
}

absl::Status Dispatcher::Backlog::Check(Cancellation::Clock::time_point deadline) const {
  const size_t threads = pool_.threads();
  const size_t turns = turns_;
  if (turns <= threads) return absl::OkStatus();
  const std::chrono::nanoseconds expected(mean_turn_nanoseconds_ *
                                          static_cast<int64_t>(turns + threads) /
                                          static_cast<int64_t>(threads));
  // The other half of the time is for the network, and for the error in the estimate.
  if (2 * expected < deadline - Cancellation::Clock::now()) return absl::OkStatus();
  return Error(Reason::kOverloaded,
               "the server is busy: with {} calls ahead, this one would miss its deadline", turns);
}

void Dispatcher::Backlog::Submit(std::function<void()> turn) {
  ++turns_;
  pool_.Submit([this, turn = std::move(turn)] {
    const auto start = std::chrono::steady_clock::now();
    turn();
    const std::chrono::nanoseconds taken = std::chrono::steady_clock::now() - start;
    mean_turn_nanoseconds_ += (taken.count() - mean_turn_nanoseconds_) / 16;
    --turns_;
  });
}

Dispatcher::Backlog::~Backlog() {
  // A turn ends its call before it does its bookkeeping here.
  while (turns_ != 0) std::this_thread::yield();
}

}  // namespace tensorops::server
