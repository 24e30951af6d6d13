#pragma once

#include <functional>
#include <map>
#include <memory>

#include "core/maps/redis/follower.h"
#include "core/maps/redis/redis_map.h"

namespace tensorops::redis {

// Copies maps out of Redis while writes go on, and keeps the copies exact as of one LSN in the
// log. After a failure it is good for nothing; ABORTED is as in follower.h. Not thread-safe.
class Copier {
 public:
  // Does to a copy, which starts empty, what it is given.
  using Sink = std::function<absl::Status(const Mutation&)>;

  // The host must outlive it.
  explicit Copier(const RedisMap::Host& host) : host_(host) {}

  // This moves the LSN on.
  absl::Status Add(const OpContext& context, const RedisMap& map, Sink sink);
  // `head` must have been read since the last call.
  absl::Status CatchUp(const OpContext& context, Lsn head);

  Lsn lsn() const { return lsn_; }
  // Of a map that has been added.
  const MapState& StateOf(uint64_t map_id) const { return copies_.at(map_id).state; }

 private:
  struct Copy {
    MapState state;
    Sink sink;
  };

  absl::Status Replay(const Entry& entry);

  const RedisMap::Host& host_;
  Lsn lsn_;
  std::map<uint64_t, Copy> copies_;
};

// The host must outlive it.
std::unique_ptr<Follower> NewFollower(const RedisMap::Host& host);

}  // namespace tensorops::redis
