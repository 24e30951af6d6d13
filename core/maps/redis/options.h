#pragma once

#include <chrono>
#include <limits>

#include "core/redis/client_options.h"

namespace tensorops {

struct RedisOptions : redis::ClientOptions {
  // How long the rows of a map without a name outlast its last user.
  std::chrono::milliseconds lease = std::chrono::seconds(20);
  // How long a staged map waits to be named.
  std::chrono::milliseconds staged_timeout = std::chrono::minutes(15);
  // Whether inserts and erases wait for a replica, as changes to the catalogue always do.
  bool sync_writes = true;
  size_t max_maps = 1024;
  // For the keys that cursors hold in this process.
  size_t max_bytes = std::numeric_limits<size_t>::max();
};

}  // namespace tensorops
