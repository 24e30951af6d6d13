#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <span>
#include <string_view>

#include "core/maps/redis/address.h"
#include "core/maps/redis/protocol.h"

namespace tensorops::redis {

// A socket that never blocks, and the parser of what comes from it. After a failure it is good for
// nothing. Not thread-safe.
class Connection {
 public:
  // Starts to connect to an IP address. Sending can begin at once.
  static absl::StatusOr<std::unique_ptr<Connection>> Open(const Address& address);

  int socket() const { return context_->fd; }
  // Whether it is still open, with nothing to read.
  bool IsQuiet() const;

  // These two give the number of bytes, which may be zero.
  absl::StatusOr<size_t> Send(std::string_view bytes) const;
  absl::StatusOr<size_t> Receive(std::span<char> buffer) const;

  absl::Status Feed(std::string_view received);
  // Null until all of the next reply has been fed. `sink` is that of its command.
  absl::StatusOr<Reply> NextReply(const Command::Sink* sink);

 private:
  explicit Connection(redisContext* context) : context_(context, redisFree) {}

  static void* MakeString(const redisReadTask* task, char* text, size_t size);

  // Before the context, which uses them until it is freed.
  redisReplyObjectFunctions functions_{};
  decltype(functions_.createString) make_string_ = nullptr;
  const Command::Sink* sink_ = nullptr;
  const std::unique_ptr<redisContext, decltype(&redisFree)> context_;
};

}  // namespace tensorops::redis
