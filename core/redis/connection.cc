#include "core/redis/connection.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "core/base/bytes.h"
#include "core/base/status.h"

namespace tensorops::redis {
namespace {

// hiredis frees a buffer that has more unused capacity than this, and would then grow it again.
constexpr size_t kKeptBufferBytes = 64 * kKiB;

bool WouldBlock() { return errno == EAGAIN || errno == EINTR; }

absl::StatusOr<size_t> Transferred(ssize_t count) {
  if (count >= 0) return static_cast<size_t>(count);
  if (WouldBlock()) return 0;
  return absl::UnavailableError(std::generic_category().message(errno));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Connection>> Connection::Open(const Address& address,
                                                             const Authorities* authorities,
                                                             std::vector<std::string> hosts,
                                                             const ClientCertificate* client_cert) {
  redisContext* const context = redisConnectNonBlock(address.host.c_str(), address.port);
  if (context == nullptr) return absl::UnavailableError("no memory for a connection");
  std::unique_ptr<Connection> connection(new Connection(context));
  if (context->err != 0 || redisEnableKeepAlive(context) != REDIS_OK) {
    return absl::UnavailableError(context->errstr);
  }
  const int on = 1;
  setsockopt(context->fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  if (authorities != nullptr) {
    ASSIGN_OR_RETURN(connection->tls_,
                     TlsSession::Start(*authorities, client_cert, context->fd, std::move(hosts)));
  }

  redisReader& reader = *context->reader;
  reader.maxbuf = kKeptBufferBytes;
  reader.privdata = connection.get();
  connection->functions_ = *reader.fn;
  connection->make_string_ = std::exchange(connection->functions_.createString, MakeString);
  reader.fn = &connection->functions_;
  return connection;
}

bool Connection::IsIdle() const {
  char byte = 0;
  return recv(socket(), &byte, 1, MSG_PEEK) < 0 && WouldBlock();
}

std::string_view Connection::Advice() const {
  if (has_replied_) return {};
  if (tls_ != nullptr) return tls_->Advice();
  return has_sent_ && has_read_ ? "if that port takes only TLS, use rediss://" : "";
}

// hiredis's own writing would raise SIGPIPE, and move all that is left after each partial write.
absl::StatusOr<size_t> Connection::Send(std::string_view bytes) {
  if (tls_ != nullptr) return tls_->Send(bytes);
  const ssize_t count = send(socket(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  has_sent_ |= count > 0;
  return Transferred(count);
}

absl::StatusOr<size_t> Connection::Receive(std::span<char> buffer) {
  if (tls_ != nullptr) return tls_->Receive(buffer);
  has_read_ = true;
  const ssize_t count = recv(socket(), buffer.data(), buffer.size(), 0);
  if (count == 0) return absl::UnavailableError("it closed the connection");
  return Transferred(count);
}

absl::Status Connection::Feed(std::string_view received) {
  if (redisReaderFeed(context_->reader, received.data(), received.size()) == REDIS_OK) {
    return absl::OkStatus();
  }
  return absl::UnavailableError(context_->reader->errstr);
}

absl::StatusOr<Reply> Connection::NextReply(const Command::Sink* sink) {
  sink_ = sink;
  void* reply = nullptr;
  if (redisReaderGetReply(context_->reader, &reply) != REDIS_OK) {
    return absl::UnavailableError(context_->reader->errstr);
  }
  has_replied_ |= reply != nullptr;
  return Reply(static_cast<redisReply*>(reply));
}

// hiredis only tests an element's result for null. Its own createString adds the element to
// the array, so skipping that leaves a null there.
void* Connection::MakeString(const redisReadTask* task, char* text, size_t size) {
  auto* const self = static_cast<Connection*>(task->privdata);
  if (self->sink_ == nullptr || task->parent == nullptr) {
    return self->make_string_(task, text, size);
  }
  redisReply element{};
  element.type = task->type;
  element.str = text;
  element.len = size;
  (*self->sink_)(static_cast<size_t>(task->idx), element);
  return self;
}

}  // namespace tensorops::redis
