#include "server/dispatcher.h"

#include <algorithm>
#include <utility>

#include "server/services/services.h"

namespace tensorops::server {
namespace {

// They mostly wait for the disk, and the more writers wait at once, the more share each sync.
constexpr size_t kStorageThreads = 32;

}  // namespace

Dispatcher::Dispatcher(Backend& backend, const AccessControl& access, Metrics& metrics)
    : backend_(backend),
      access_(access),
      unknown_{nullptr, &metrics.ForMethod("unknown")},
      calls_(backend.config.max_inflight_calls),
      bulk_calls_(backend.config.max_bulk_calls),
      watches_(backend.config.max_inflight_calls),
      storage_("storage", kStorageThreads),
      bulk_("bulk", std::max<size_t>(2, backend.config.threads / 4),
            ThreadPool::Priority::kBackground) {
  for (const Method& method : AllMethods()) {
    routes_[method.path()] = {&method, &metrics.ForMethod(method.name)};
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
  const size_t threads = backend_.compute.threads();
  const size_t turns = compute_turns_;
  if (lane == Lane::kStorage || lane == Lane::kBulk || turns <= threads) return absl::OkStatus();
  const std::chrono::nanoseconds expected(mean_turn_nanoseconds_ *
                                          static_cast<int64_t>(turns + threads) /
                                          static_cast<int64_t>(threads));
  // The other half of the time is for the network, and for the error in the estimate.
  if (2 * expected < deadline - Cancellation::Clock::now()) return absl::OkStatus();
  return Error(Reason::kOverloaded,
               "the server is busy: with {} calls ahead, this one would miss its deadline", turns);
}

void Dispatcher::Schedule(Lane lane, std::function<void()> turn) {
  if (lane == Lane::kStorage) return storage_.Submit(std::move(turn));
  if (lane == Lane::kBulk) return bulk_.Submit(std::move(turn));
  ++compute_turns_;
  backend_.compute.Submit([this, turn = std::move(turn)] {
    const auto start = std::chrono::steady_clock::now();
    turn();
    const std::chrono::nanoseconds taken = std::chrono::steady_clock::now() - start;
    mean_turn_nanoseconds_ += (taken.count() - mean_turn_nanoseconds_) / 16;
    --compute_turns_;
  });
}

bool Dispatcher::TakeIdle() {
  return !admitted_any_.exchange(false) && calls_.used() + bulk_calls_.used() == 0;
}

Dispatcher::~Dispatcher() {
  // A compute turn ends its call before it does its bookkeeping here.
  while (compute_turns_ != 0) std::this_thread::yield();
}

}  // namespace tensorops::server
