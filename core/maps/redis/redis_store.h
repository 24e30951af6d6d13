#pragma once

#include <absl/status/statusor.h>

#include <memory>

#include "core/maps/redis/options.h"
#include "core/maps/store.h"
#include "core/runtime/cancellation.h"

namespace tensorops {
namespace redis {
class Follower;
}

// A store whose maps are in Redis, shared with every other server that uses it. docs/redis.md says
// where it is weaker than store.h. Its calls wait on the network.
class RedisMapStore : public MapStore {
 public:
  virtual const redis::Follower& follower() const = 0;
};

// Waits until Redis can be reached, or until `cancellation` ends that. Fails for a wrong password
// and for a newer format.
absl::StatusOr<std::unique_ptr<RedisMapStore>> OpenRedisStore(
    RedisOptions options, const Cancellation& cancellation = Cancellation());

}  // namespace tensorops
