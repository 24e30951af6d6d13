#include "core/maps/redis/node.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "core/base/bytes.h"
#include "core/base/status.h"
#include "core/runtime/wait_scope.h"

namespace tensorops::redis {
namespace {

constexpr size_t kReceiveBytes = 128 * kKiB;
// After each reply hiredis moves all that it has yet to parse, so it is fed little at a time.
constexpr size_t kFeedBytes = 8 * kKiB;

std::string SystemError() { return std::generic_category().message(errno); }

bool WouldBlock() { return errno == EAGAIN || errno == EINTR; }

// Redis may have closed it meanwhile. Finding that out from a write would leave its fate unknown.
bool IsQuiet(const Connection& connection) {
  char byte = 0;
  return recv(connection->fd, &byte, 1, MSG_PEEK) < 0 && WouldBlock();
}

}  // namespace

absl::Status Node::fault() const {
  Lock lock(mutex_);
  return fault_;
}

void Node::set_fault(absl::Status fault) {
  Lock lock(mutex_);
  fault_ = std::move(fault);
}

void Node::CloseIdleConnections() {
  std::vector<Connection> closed;
  Lock lock(mutex_);
  closed.swap(idle_);
}

Connection Node::TakeIdleConnection() {
  Lock lock(mutex_);
  if (idle_.empty()) return {nullptr, redisFree};
  Connection connection = std::move(idle_.back());
  idle_.pop_back();
  return connection;
}

void Node::KeepConnection(Connection connection) {
  Lock lock(mutex_);
  idle_.push_back(std::move(connection));
}

Exchange::~Exchange() {
  if (connection_ != nullptr && status_.ok() && !pending()) {
    node_->KeepConnection(std::move(connection_));
  }
}

size_t Exchange::Add(const Command& command) {
  command.AppendTo(output_);
  return expected_++;
}

void Exchange::RunAll(std::span<Exchange> exchanges) {
  for (Exchange& exchange : exchanges) {
    if (exchange.pending()) exchange.status_ = exchange.Start();
  }
  std::vector<pollfd> sockets;
  while (true) {
    sockets.clear();
    for (const Exchange& exchange : exchanges) {
      if (!exchange.pending()) continue;
      const short events = exchange.output_.empty() ? POLLIN : POLLIN | POLLOUT;
      sockets.push_back({.fd = exchange.connection_->fd, .events = events, .revents = 0});
    }
    if (sockets.empty()) return;
    poll(sockets.data(), sockets.size(), kWaitSlice.count());
    auto socket = sockets.begin();
    for (Exchange& exchange : exchanges) {
      if (exchange.pending()) exchange.status_ = exchange.Advance(socket++->revents);
    }
  }
}

absl::Status Exchange::Start() {
  RETURN_IF_ERROR(WaitScope::CheckWanted());
  while (connection_ == nullptr) {
    connection_ = node_->TakeIdleConnection();
    if (connection_ == nullptr) {
      RETURN_IF_ERROR(Connect());
    } else if (!IsQuiet(connection_)) {
      connection_.reset();
    }
  }
  last_progress_ = Clock::now();
  return Send();
}

absl::Status Exchange::Connect() {
  const RedisOptions& options = node_->options_;
  ASSIGN_OR_RETURN(const std::vector<Address> addresses,
                   Resolve(node_->address(), options.timeout));
  connection_.reset(redisConnectNonBlock(addresses.front().host.c_str(), addresses.front().port));
  if (connection_ == nullptr) return Broken("no memory for a connection");
  if (connection_->err != 0 || redisEnableKeepAlive(connection_.get()) != REDIS_OK) {
    return Broken(connection_->errstr);
  }
  const int on = 1;
  setsockopt(connection_->fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  connection_->reader->maxbuf = kReceiveBytes;
  if (!options.password.empty()) {
    std::string greeting;
    Command({"AUTH", options.password}, kAnySlot).AppendTo(greeting);
    output_.insert(0, greeting);
    authenticating_ = true;
  }
  return absl::OkStatus();
}

absl::Status Exchange::Advance(int events) {
  RETURN_IF_ERROR(WaitScope::CheckWanted());
  const Milliseconds timeout = node_->options_.timeout;
  if (events == 0) {
    if (Clock::now() - last_progress_ < timeout) return absl::OkStatus();
    return Broken(fmt::format("no answer for {} ms (--redis-timeout)", timeout.count()));
  }
  if ((events & ~POLLOUT) != 0) RETURN_IF_ERROR(Receive());
  if ((events & POLLOUT) != 0) RETURN_IF_ERROR(Send());
  last_progress_ = Clock::now();
  return absl::OkStatus();
}

absl::Status Exchange::Send() {
  const ssize_t count =
      send(connection_->fd, output_.data() + sent_, output_.size() - sent_, MSG_NOSIGNAL);
  if (count < 0) return WouldBlock() ? absl::OkStatus() : Broken(SystemError());
  sent_ += static_cast<size_t>(count);
  if (sent_ == output_.size()) {
    output_.clear();
    sent_ = 0;
  }
  return absl::OkStatus();
}

absl::Status Exchange::Receive() {
  std::array<char, kReceiveBytes> buffer;
  const ssize_t count = recv(connection_->fd, buffer.data(), buffer.size(), 0);
  if (count < 0) return WouldBlock() ? absl::OkStatus() : Broken(SystemError());
  if (count == 0) return Broken("it closed the connection");
  const std::string_view bytes(buffer.data(), static_cast<size_t>(count));
  for (size_t first = 0; first < bytes.size(); first += kFeedBytes) {
    RETURN_IF_ERROR(Parse(bytes.substr(first, kFeedBytes)));
  }
  return absl::OkStatus();
}

absl::Status Exchange::Parse(std::string_view bytes) {
  redisReader* const reader = connection_->reader;
  if (redisReaderFeed(reader, bytes.data(), bytes.size()) != REDIS_OK) {
    return Broken(reader->errstr);
  }
  while (true) {
    void* parsed = nullptr;
    if (redisReaderGetReply(reader, &parsed) != REDIS_OK) return Broken(reader->errstr);
    if (parsed == nullptr) return absl::OkStatus();
    Reply reply(static_cast<redisReply*>(parsed));
    const std::string_view error = IsError(*reply) ? TextOf(*reply) : "";
    // Redis turns a connection away by answering its first command, whatever that is.
    if (error.starts_with("ERR max number of clients")) return Broken(Quoted(error));
    // Any other answer to AUTH is not passed on, because it may quote the password.
    if (error.starts_with("NOAUTH") || (authenticating_ && !error.empty())) {
      return Error(absl::StatusCode::kUnauthenticated,
                   "Redis at {} {} (--redis-password-file or TENSOROPS_REDIS_PASSWORD)",
                   node_->address().text(),
                   authenticating_ ? "refuses the password, or has none" : "needs a password");
    }
    if (!std::exchange(authenticating_, false)) replies_.push_back(std::move(reply));
  }
}

absl::Status Exchange::Broken(std::string_view cause) const {
  return Error(Reason::kStoreUnavailable, "Redis at {} is unavailable: {}", node_->address().text(),
               cause);
}

}  // namespace tensorops::redis
