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

  RedisMap(MapIdentity identity, const Host& host)
      : identity_(std::move(identity)),
        host_(host),
        hold_(host.reclaimer, identity_.id),
        shards_(host.cluster, identity_.id, RowLayout::Of(identity_.spec)) {}

  const MapIdentity& identity() const { return identity_; }
  const Shards& shards() const { return shards_; }

  uint64_t id() const override { return identity_.id; }
  const std::optional<MapSpec>& spec() const override { return identity_.spec; }
  absl::StatusOr<MapInfo> Describe(const OpContext& context) const override;
  absl::Status Lookup(OpContext& context, const Column& keys,
                      const LookupOutput& output) const override;
  // Atomic only within each shard.
  absl::StatusOr<size_t> Write(const OpContext& context, const Mutation& mutation) override;
  // The cursor has the keys that the map has now, and reads each value when its turn comes. It
  // fails with ABORTED at a key that has been erased meanwhile.
  absl::StatusOr<std::unique_ptr<MapCursor>> Scan(const OpContext& context) override;

 private:
  const MapIdentity identity_;
  const Host& host_;
  const Reclaimer::Hold hold_;
  const Shards shards_;
};

// Without the name.
MapInfo InfoOf(const MapIdentity& identity, const Shards::Extent& extent);

}  // namespace tensorops::redis
