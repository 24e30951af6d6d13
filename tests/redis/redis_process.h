#pragma once

#include <sys/types.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "tests/support/temp_dir.h"

// Real Redis processes for tests and benchmarks: whichever redis-server and redis-cli come first on
// the PATH. Every failure throws.
namespace tensorops {

// Polls until `condition` holds, for a minute at most.
void Await(const std::string& what, const std::function<bool()>& condition);

// On a free loopback port, and without persistence unless the flags say otherwise. It is killed
// with this object, or with the test's process.
class RedisProcess {
 public:
  explicit RedisProcess(std::vector<std::string> flags = {});
  RedisProcess(const RedisProcess&) = delete;
  ~RedisProcess() { Kill(); }

  uint16_t port() const { return port_; }
  std::string address() const { return "127.0.0.1:" + std::to_string(port_); }
  std::string url() const { return "redis://" + address(); }
  bool running() const { return pid_ > 0; }
  pid_t pid() const { return pid_; }

  void Signal(int signal) const;
  void Kill();
  // With the same port and directory.
  void Restart();

  // Runs a command, and gives every string and number of its reply in order. Nil is empty.
  std::vector<std::string> AskAll(const std::vector<std::string>& command) const;
  std::string Ask(const std::vector<std::string>& command) const { return AskAll(command).at(0); }
  bool Says(const std::vector<std::string>& command, const std::string& text) const {
    return Ask(command).find(text) != std::string::npos;
  }
  // Until its one replica has confirmed a write.
  void AwaitReplica() const;

 private:
  bool Start();

  const std::vector<std::string> flags_;
  TempDir directory_;
  uint16_t port_ = 0;
  pid_t pid_ = -1;
};

// Flags for a replica, and for one that never gets to the end of its primary's snapshot.
std::vector<std::string> ReplicaOf(const RedisProcess& primary);
std::vector<std::string> LoadingForEver(const RedisProcess& primary);

// Three primaries, with `replicas_each` in step with each of them.
class RedisCluster {
 public:
  explicit RedisCluster(size_t replicas_each = 0);

  std::deque<RedisProcess>& nodes() { return nodes_; }
  // As the first node that is running sees it.
  RedisProcess& PrimaryOf(const std::string& key);
  // The keys that the running primaries hold.
  size_t CountKeys() const;

  // Moves the lowest slots of one primary to another, as an operator would.
  void Reshard(const RedisProcess& from, const RedisProcess& to, size_t slots) const;
  // Until all running nodes agree on the slots, and all replicas are in step.
  void AwaitCalm() const;

 private:
  std::deque<RedisProcess> nodes_;
};

}  // namespace tensorops
