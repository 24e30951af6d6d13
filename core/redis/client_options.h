#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/redis/address.h"

namespace tensorops::redis {

class Authorities;
class ClientCertificate;

struct ClientOptions {
  // A standalone primary, or any node of a cluster.
  Address address;
  // Empty for the default one.
  std::string user = {};
  // These three are asked for each new connection, on any thread. Empty is no password, no
  // authorities is no TLS, and the certificate may be null.
  std::function<std::string()> password = [] { return std::string(); };
  std::function<std::shared_ptr<const Authorities>()> authorities = [] { return nullptr; };
  std::function<std::shared_ptr<const ClientCertificate>()> certificate = [] { return nullptr; };
  // Whether the password may go beyond loopback without TLS.
  bool allow_plaintext_password = false;
  // Gives the addresses of `address`, at least one, in place of the system's resolver.
  std::function<std::vector<Address>()> resolve = {};
  // Whether to write to a primary that has neither an append-only file nor a replica, or that may
  // evict keys which never expire.
  bool allow_volatile = false;
  // How long a node may stay silent before it counts as down.
  std::chrono::milliseconds timeout = std::chrono::seconds(5);
  // The largest key that ElastiCache moves to another node.
  size_t movable_bytes = 256'000'000;
  // Gets what an operator should know, on any thread.
  std::function<void(const std::string&)> warn = [](const std::string&) {};
};

}  // namespace tensorops::redis
