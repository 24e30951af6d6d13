#pragma once

#include <chrono>
#include <functional>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "core/maps/redis/address.h"

namespace tensorops {
namespace redis {
class Authorities;
class ClientCertificate;
}  // namespace redis

struct RedisOptions {
  // A standalone primary, or any node of a cluster.
  redis::Address address;
  // Empty for the default one.
  std::string user = {};
  // These three are asked for each new connection, on any thread. Empty is no password, no
  // authorities is no TLS, and the certificate may be null.
  std::function<std::string()> password = [] { return std::string(); };
  std::function<std::shared_ptr<const redis::Authorities>()> authorities = [] { return nullptr; };
  std::function<std::shared_ptr<const redis::ClientCertificate>()> certificate = [] {
    return nullptr;
  };
  // Gives the addresses of `address`, in place of the system's resolver.
  std::function<std::vector<redis::Address>()> resolve = {};
  // Whether to write to a primary that has neither an append-only file nor a replica, or that may
  // evict keys which never expire.
  bool allow_volatile = false;
  // How long a node may stay silent before it counts as down.
  std::chrono::milliseconds timeout = std::chrono::seconds(5);
  // How long the rows of a map without a name outlast its last user.
  std::chrono::milliseconds lease = std::chrono::seconds(20);
  // How long a staged map waits to be named.
  std::chrono::milliseconds staged_timeout = std::chrono::minutes(15);
  // Whether inserts and erases wait for a replica, as changes to the catalogue always do.
  bool sync_writes = true;
  size_t max_maps = 1024;
  // For the keys that cursors hold in this process.
  size_t max_bytes = std::numeric_limits<size_t>::max();
  // The largest key that ElastiCache moves to another node.
  size_t movable_bytes = 256'000'000;
  // Gets what an operator should know, on any thread.
  std::function<void(const std::string&)> warn = [](const std::string&) {};
};

}  // namespace tensorops
