#pragma once

#include <absl/status/statusor.h>

#include <atomic>
#include <span>
#include <vector>

#include "core/redis/monitor.h"
#include "core/redis/replicas.h"

namespace tensorops::redis {

// Sends commands to the nodes that serve their slots, and follows slots that move. A command is
// repeated only if Redis says that it did not run it. Thread-safe.
class Cluster {
 public:
  // The options must outlive it.
  explicit Cluster(const ClientOptions& options) : options_(options), monitor_(options) {}

  // Loads the topology. It must succeed before any other call.
  absl::Status Start(const OpContext& context) { return monitor_.Start(context); }

  // One pipelined exchange with each node, all at once. Commands may run in any order. Fails with
  // STORE_UNAVAILABLE, as `context` does, or with STORE_FULL if lack of memory was the only
  // trouble; in that case `replies` is null for just those commands that did not run.
  absl::Status Run(const OpContext& context, std::span<const Command> commands, Ack ack,
                   std::vector<Reply>& replies);
  absl::StatusOr<std::vector<Reply>> RunAll(const OpContext& context,
                                            std::span<const Command> commands,
                                            Ack ack = Ack::kPrimary);
  absl::StatusOr<Reply> RunOne(const OpContext& context, const Command& command,
                               Ack ack = Ack::kPrimary);

  // STORE_UNAVAILABLE if some primary could forget a write, unless the options allow that. It sends
  // nothing. Call it before each write that a client is told has been made.
  absl::Status CheckDurable();

  // By the last topology that the monitor loaded. Null if no node serves the slot.
  std::shared_ptr<Node> OwnerOf(uint16_t slot) const { return monitor_.topology()->OwnerOf(slot); }

  // Warns of the first key that is too large for a managed cluster to move. `owner` names, for the
  // operator, what the key is part of.
  void NoteKeySize(std::string_view owner, size_t bytes);

 private:
  struct PendingCommand;

  absl::Status Route(const OpContext& context, std::span<const Command> commands, Ack ack,
                     std::vector<Reply>& replies);
  absl::Status Deliver(const OpContext& context, std::span<const Command> commands,
                       std::span<const PendingCommand> pending, Ack ack,
                       std::vector<Reply>& replies) const;
  bool Redirect(PendingCommand& command, std::string_view error);

  const ClientOptions& options_;
  std::atomic<bool> has_large_key_ = false;
  Monitor monitor_;
};

}  // namespace tensorops::redis
