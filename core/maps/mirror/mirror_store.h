#pragma once

#include <absl/status/statusor.h>

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "core/maps/redis/redis_store.h"

namespace tensorops {

struct MirrorOptions {
  // Globs over the names of maps.
  std::vector<std::string> patterns;
  std::chrono::milliseconds max_staleness = std::chrono::seconds(1);
};

// Redis's maps, with copies of some in memory. Its readings use the copies if each of the call's
// maps has one that is fresh. Everything else goes to Redis.
//
// Waits until each of the mirrored maps is loaded or has fallen back, or for `cancellation`.
absl::StatusOr<std::unique_ptr<MapStore>> OpenMirrorStore(std::unique_ptr<RedisMapStore> redis,
                                                          MirrorOptions options,
                                                          const Cancellation& cancellation);

}  // namespace tensorops
