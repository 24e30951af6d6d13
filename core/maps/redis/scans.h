#pragma once

#include <absl/status/statusor.h>

#include <memory>

#include "core/maps/redis/redis_map.h"
#include "core/maps/store.h"

// Cursors over maps in Redis, each of one moment. A map that has been written since its import, or
// whose rows expire, is first copied into this server's memory if it takes at most half of what the
// host has free. Any other is read in place, through its shards' undo records. That cursor fails
// with ABORTED if the log is trimmed past a later write to the map, or if one of its rows is swept.
namespace tensorops::redis {

absl::StatusOr<std::unique_ptr<MapCursor>> ScanMap(const OpContext& context,
                                                   std::shared_ptr<const RedisMap> map);

absl::StatusOr<StoreSnapshot> ScanEveryMap(const OpContext& context, const RedisMap::Host& host);

}  // namespace tensorops::redis
