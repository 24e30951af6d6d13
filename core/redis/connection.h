#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/redis/address.h"
#include "core/redis/protocol.h"
#include "core/redis/tls.h"

namespace tensorops::redis {

// A socket that never blocks, and the parser of what comes from it. It cannot be used after a
// failure. Not thread-safe.
class Connection {
 public:
  // Starts to connect to an IP address. Sending can begin at once. With `authorities` it uses TLS,
  // and the node's certificate has to be for one of `hosts`. `client_cert` may be null.
  static absl::StatusOr<std::unique_ptr<Connection>> Open(
      const Address& address, const Authorities* authorities, std::vector<std::string> hosts,
      const ClientCertificate* client_cert = nullptr);

  int socket() const { return context_->fd; }
  // Whether it is still open, with nothing to read.
  bool IsIdle() const;
  // Whether nothing can be sent until something is received.
  bool needs_read() const { return tls_ != nullptr && tls_->needs_read(); }
  // For a failure that may come from a mistake in the settings, what to try; or nothing.
  std::string_view Advice() const;

  // These two give the number of bytes, which may be zero. UNAUTHENTICATED is for a certificate
  // that is refused, and its message is what follows the node's name in a sentence.
  absl::StatusOr<size_t> Send(std::string_view bytes);
  absl::StatusOr<size_t> Receive(std::span<char> buffer);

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
  std::unique_ptr<TlsSession> tls_;
  bool has_sent_ = false;
  bool has_read_ = false;
  bool has_replied_ = false;
};

}  // namespace tensorops::redis
