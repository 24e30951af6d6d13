#pragma once

#include <memory>

#include "core/maps/redis/reclaimer.h"
#include "core/maps/redis/shards.h"
#include "core/maps/store.h"
#include "core/runtime/quota.h"

namespace tensorops::redis {

// A handle on a map in Redis. It holds no rows, and making one costs no exchange.
class RedisMap final : public Map, public std::enable_shared_from_this<RedisMap> {
 public:
  // What the maps of one store share. It must outlive them.
  struct Host {
    Cluster& cluster;
    Reclaimer& reclaimer;
    // For the keys that cursors hold.
    Quota& memory;
    Ack write_ack;
  };

  RedisMap(MapRecord record, const Host& host)
      : record_(std::move(record)),
        host_(host),
        hold_(host.reclaimer, record_.id),
        shards_(host.cluster, record_.id, record_.codec().layout()) {}

  const Shards& shards() const { return shards_; }

  const MapRecord& record() const override { return record_; }
  absl::StatusOr<MapInfo> Describe(const OpContext& context) const override;
  absl::Status Lookup(OpContext& context, const Column& keys,
                      const LookupOutput& output) const override;
  // Atomic only within each shard.
  absl::StatusOr<size_t> Write(const OpContext& context, const Mutation& mutation) override;
  // The cursor has the keys that the map has now, and reads each value when its turn comes. It
  // fails with ABORTED at a key that has been erased meanwhile.
  absl::StatusOr<std::unique_ptr<MapCursor>> Scan(const OpContext& context) override;

 private:
  const MapRecord record_;
  const Host& host_;
  const Reclaimer::Hold hold_;
  const Shards shards_;
};

// Without the name.
MapInfo InfoOf(const MapRecord& record, const Shards::Extent& extent);

}  // namespace tensorops::redis
