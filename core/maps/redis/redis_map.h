#pragma once

#include <atomic>
#include <map>
#include <memory>

#include "core/maps/map.h"
#include "core/maps/redis/log.h"
#include "core/maps/redis/reclaimer.h"
#include "core/maps/redis/shards.h"
#include "core/runtime/quota.h"

namespace tensorops::redis {

// How far this server has got with each pass of Map::Sweep that it has begun. Thread-safe.
class SweepPasses {
 public:
  struct Pass {
    Shards::ScanPosition next = {};
    std::optional<int64_t> oldest_kept = {};
  };

  // A new one if there is none.
  Pass Take(uint64_t map_id);
  void Keep(uint64_t map_id, const Pass& pass);

 private:
  Mutex mutex_;
  std::map<uint64_t, Pass> passes_ ABSL_GUARDED_BY(mutex_);
};

// A handle on a map in Redis. It holds no rows, and making one costs no exchange.
class RedisMap final : public Map, public std::enable_shared_from_this<RedisMap> {
 public:
  // What the maps of one store share. It must outlive them.
  struct Host {
    const RedisOptions& options;
    Cluster& cluster;
    Catalog& catalog;
    Log& log;
    Reclaimer& reclaimer;
    SweepPasses& sweeps;
    // For what cursors hold.
    Quota& memory;
  };

  // Which moment a lookup sees: that of the handle's state, or that of its own start.
  enum class Reads { kAsOfState, kLatest };

  RedisMap(MapRecord record, const Host& host, const MapState& state = {},
           Reads reads = Reads::kLatest)
      : record_(std::move(record)),
        host_(host),
        state_(state),
        reads_(reads),
        hold_(host.reclaimer, record_.id),
        shards_(host.cluster, record_.id, record_.codec().layout()) {}

  const Host& host() const { return host_; }
  const Shards& shards() const { return shards_; }
  const MapState& state() const { return state_; }
  // Whether a lookup has failed because Redis no longer had the rows as of the state.
  bool too_old() const { return too_old_; }

  const MapRecord& record() const override { return record_; }
  absl::StatusOr<MapInfo> Describe(const OpContext& context) const override;
  absl::Status Lookup(OpContext& context, const Column& keys,
                      const LookupOutput& output) const override;
  absl::StatusOr<size_t> Write(const OpContext& context, const Mutation& mutation) override;
  // As ScanMap.
  absl::StatusOr<std::unique_ptr<MapCursor>> Scan(const OpContext& context) override;
  // One server at a time sweeps a map. For the others, each pass ends at once.
  absl::StatusOr<Swept> Sweep(const OpContext& context, int64_t cutoff, size_t rows) override;

 private:
  const MapRecord record_;
  const Host& host_;
  const MapState state_;
  const Reads reads_;
  const Reclaimer::Hold hold_;
  const Shards shards_;
  mutable std::atomic<bool> too_old_ = false;
};

// Without the name.
MapInfo InfoOf(const MapRecord& record, const MapState& state, const Shards::Stats& stats);

}  // namespace tensorops::redis
