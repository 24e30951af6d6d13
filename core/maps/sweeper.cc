#include "core/maps/sweeper.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "core/base/status.h"
#include "core/maps/rows/write_times.h"

namespace tensorops {
namespace {

// A step holds off the map's writers for a look at these, and at most one write.
constexpr size_t kRowsPerStep = 16 * 1024;
constexpr std::chrono::seconds kListingPeriod(1);
constexpr std::chrono::seconds kPauseAfterFailure(10);

// Between the starts of passes, so that expired rows add about a tenth to a map with steady writes.
absl::Duration SweepPeriod(absl::Duration time_to_live) {
  return std::clamp(time_to_live / 10, absl::Milliseconds(200), absl::Minutes(1));
}

}  // namespace

Sweeper::Sweeper(MapStore& store, std::function<absl::Time()> wall_clock)
    : store_(store), wall_clock_(std::move(wall_clock)) {
  thread_.Submit([this] { Run(); });
}

Sweeper::~Sweeper() {
  cancellation_.Cancel();
  stop_.set_value();
}

void Sweeper::Run() {
  const OpContext context(nullptr, {}, &cancellation_);
  // By a map's id and its index among those with that id, since a mirror shares its original's.
  using Schedule = std::map<std::pair<uint64_t, size_t>, Steady::time_point>;
  Schedule due;
  Steady::time_point wake = Steady::now();
  while (stopped_.wait_until(wake) != std::future_status::ready) {
    wake = Steady::now() + kListingPeriod;
    // The clock has to see a jump even while no map is due.
    SweepTime(absl::ZeroDuration());
    // A store that is down says so in its own way.
    absl::StatusOr<std::vector<std::shared_ptr<Map>>> maps = store_.OpenExpiring(context);
    if (!maps.ok()) continue;
    Schedule next;
    for (std::shared_ptr<Map>& listed : *maps) {
      const std::shared_ptr<Map> map = std::move(listed);
      Schedule::key_type key(map->id(), 0);
      while (next.contains(key)) ++key.second;
      const Steady::time_point time =
          due[key] > Steady::now() ? due[key] : SweepWhole(context, *map);
      next[key] = time;
      wake = std::min(wake, time);
    }
    due = std::move(next);
  }
}

absl::Time Sweeper::SweepTime(absl::Duration time_to_live) {
  // In this order, a delay between the two readings can only make the result earlier.
  const absl::Time wall = wall_clock_();
  return clock_.Now(wall, Steady::now(), time_to_live);
}

Sweeper::Steady::time_point Sweeper::SweepWhole(const OpContext& context, Map& map) {
  const MapOptions& options = map.record().options;
  const absl::Duration time_to_live = *options.time_to_live;
  const Steady::time_point start = Steady::now();
  const absl::Time sweep_time = SweepTime(time_to_live);
  Swept last;
  size_t looked_at = 0;
  size_t erased = 0;
  while (!last.pass_ended && context.CheckWanted().ok()) {
    const absl::StatusOr<Swept> swept =
        map.Sweep(context, *ExpiryCutoff(options, SweepTime(time_to_live)), kRowsPerStep);
    if (!swept.ok()) {
      if (context.CheckWanted().ok()) {
        spdlog::warn("cannot remove the expired rows of the map with id {}: {}", map.id(),
                     MessageOf(swept.status()));
      }
      return Steady::now() + kPauseAfterFailure;
    }
    last = *swept;
    looked_at += kRowsPerStep;
    erased += last.erased;
    ThreadPool::GiveWay();
  }
  const Steady::time_point end = Steady::now();
  absl::Duration period = SweepPeriod(time_to_live);
  // Passes that find little take at most a tenth of the time.
  if (erased < looked_at / 20) period = std::max(period, 10 * absl::FromChrono(end - start));
  if (last.oldest_kept) {
    // No row expires before the oldest one, or before one that is written now.
    const absl::Duration age = sweep_time - absl::FromUnixMicros(*last.oldest_kept);
    period = std::max(period, time_to_live - std::max(age, absl::ZeroDuration()));
  }
  return start + absl::ToChronoNanoseconds(period);
}

}  // namespace tensorops
