#pragma once

#include <absl/status/statusor.h>

#include <array>
#include <atomic>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/base/mutex.h"
#include "core/redis/client_options.h"
#include "core/redis/connection.h"
#include "core/redis/waiting.h"

namespace tensorops::redis {

// Each purpose has its own connection pool. So writers that wait for a replica take no connection
// from lookups, and health probes still work when calls have reached Redis's maxclients.
enum class Purpose { kCall, kConfirmedWrite, kProbe };

// One Redis process, with the connections to it that are not in use. Thread-safe.
class Node {
 public:
  // Why a write to the node would go unconfirmed, so that it need not be made to find out; or OK.
  struct ReplicaFault {
    absl::Status status = absl::OkStatus();
    // Where the replicas have stopped, if that is the fault.
    uint64_t offset = 0;
  };

  // The options must outlive it.
  Node(Address address, const ClientOptions& options)
      : address_(std::move(address)), options_(options) {}

  const Address& address() const { return address_; }

  // Why the node is known to be down, so that calls need not wait to find out; or OK.
  absl::Status fault() const;
  void set_fault(absl::Status fault);

  ReplicaFault replica_fault() const;
  // Warns when a fault comes and when it goes.
  void set_replica_fault(const ReplicaFault& fault);

  // Why this primary could forget a write that it has acknowledged; or OK. Setting it warns of each
  // change.
  absl::Status durability_fault() const;
  void set_durability_fault(const absl::Status& fault);

  // Whether a write counts only once a replica has it, since the node keeps no append-only file.
  bool needs_replica() const { return needs_replica_; }
  void set_needs_replica(bool needed) { needs_replica_ = needed; }

  void CloseIdleConnections();

 private:
  friend class Exchange;

  using Pools = std::array<std::vector<std::unique_ptr<Connection>>, 3>;

  // Null if there is none.
  std::unique_ptr<Connection> TakeIdleConnection(Purpose purpose);
  void KeepConnection(Purpose purpose, std::unique_ptr<Connection> connection);

  const Address address_;
  const ClientOptions& options_;
  std::atomic<bool> needs_replica_ = false;
  mutable Mutex mutex_;
  absl::Status durability_fault_ ABSL_GUARDED_BY(mutex_);
  absl::Status fault_ ABSL_GUARDED_BY(mutex_);
  ReplicaFault replica_fault_ ABSL_GUARDED_BY(mutex_);
  // By purpose.
  Pools idle_ ABSL_GUARDED_BY(mutex_);
};

// Pipelined commands to one node, and their replies. It keeps one connection for its whole life,
// and may be run again with further commands. Not thread-safe.
class Exchange {
 public:
  Exchange(std::shared_ptr<Node> node, Purpose purpose)
      : node_(std::move(node)), purpose_(purpose) {}
  Exchange(Exchange&&) = default;
  ~Exchange();

  // Gives the position of the command's reply. One that has a sink must outlive the run.
  size_t Add(const Command& command);

  // Runs all the exchanges at once, until each has its replies or has failed.
  static void RunAll(const OpContext& context, std::span<Exchange> exchanges);

  const std::shared_ptr<Node>& node() const { return node_; }
  // STORE_UNAVAILABLE, UNAUTHENTICATED, or the failure of the run's context. An error reply
  // is not a failure.
  const absl::Status& status() const { return status_; }
  // Needs an OK status.
  Reply& reply(size_t position) { return replies_[position]; }

 private:
  bool pending() const { return status_.ok() && replies_.size() < sinks_.size(); }
  // What may be sent now.
  std::string_view sendable() const;
  absl::Status Start(const OpContext& context);
  absl::Status Connect(const OpContext& context);
  absl::Status Send();
  absl::Status Receive(std::span<char> buffer);
  absl::Status TakeReplies();
  absl::Status Advance(const OpContext& context, int events, std::span<char> buffer);
  absl::Status Unauthenticated() const;
  absl::Status Unavailable(std::string_view cause) const;
  // Adds the node's address, and any advice, to a failure of the connection.
  absl::Status WithAddress(const absl::Status& status) const;

  std::shared_ptr<Node> node_;
  Purpose purpose_;
  std::unique_ptr<Connection> connection_;
  // The length of an AUTH at the front of the output, until it is answered.
  size_t auth_bytes_ = 0;
  std::string output_;
  size_t sent_ = 0;
  // Each command's sink, or null if it has none.
  std::vector<const Command::Sink*> sinks_;
  std::vector<Reply> replies_;
  Clock::time_point last_progress_;
  absl::Status status_;
};

}  // namespace tensorops::redis
