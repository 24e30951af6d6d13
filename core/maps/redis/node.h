#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/base/mutex.h"
#include "core/maps/redis/options.h"
#include "core/maps/redis/protocol.h"
#include "core/maps/redis/waiting.h"

namespace tensorops::redis {

// Never blocks.
using Connection = std::unique_ptr<redisContext, decltype(&redisFree)>;

// One Redis process, with the connections to it that are not in use. Thread-safe.
class Node {
 public:
  // The options must outlive it.
  Node(Address address, const RedisOptions& options)
      : address_(std::move(address)), options_(options) {}

  const Address& address() const { return address_; }

  // Why the node is known to be down, so that calls need not wait to find out; or OK.
  absl::Status fault() const;
  void set_fault(absl::Status fault);

  void CloseIdleConnections();

 private:
  friend class Exchange;

  // Null if there is none.
  Connection TakeIdleConnection();
  void KeepConnection(Connection connection);

  const Address address_;
  const RedisOptions& options_;
  mutable Mutex mutex_;
  absl::Status fault_ ABSL_GUARDED_BY(mutex_);
  std::vector<Connection> idle_ ABSL_GUARDED_BY(mutex_);
};

// Pipelined commands to one node, and their replies. It keeps one connection for its whole life,
// and may be run again with further commands. Not thread-safe.
class Exchange {
 public:
  explicit Exchange(std::shared_ptr<Node> node) : node_(std::move(node)) {}
  Exchange(Exchange&&) = default;
  ~Exchange();

  // Gives the position of the command's reply.
  size_t Add(const Command& command);

  // Runs all the exchanges at once, until each has its replies or has failed.
  static void RunAll(std::span<Exchange> exchanges);

  const std::shared_ptr<Node>& node() const { return node_; }
  // STORE_UNAVAILABLE, UNAUTHENTICATED, or the failure of the thread's WaitScope. An error reply
  // is not a failure.
  const absl::Status& status() const { return status_; }
  // Needs an OK status.
  Reply& reply(size_t position) { return replies_[position]; }

 private:
  bool pending() const { return status_.ok() && replies_.size() < expected_; }
  absl::Status Start();
  absl::Status Connect();
  absl::Status Send();
  absl::Status Receive();
  absl::Status Parse(std::string_view bytes);
  absl::Status Advance(int events);
  absl::Status Broken(std::string_view cause) const;

  std::shared_ptr<Node> node_;
  Connection connection_{nullptr, redisFree};
  bool authenticating_ = false;
  std::string output_;
  size_t sent_ = 0;
  size_t expected_ = 0;
  std::vector<Reply> replies_;
  Clock::time_point last_progress_;
  absl::Status status_;
};

}  // namespace tensorops::redis
