#include "core/redis/node.h"

#include <poll.h>

#include <utility>

#include "core/base/bytes.h"
#include "core/base/status.h"

namespace tensorops::redis {
namespace {

constexpr size_t kReceiveBytes = 128 * kKiB;
// After each reply hiredis moves all that it has yet to parse, so it is fed little at a time.
constexpr size_t kFeedBytes = 8 * kKiB;

// Whose certificate a node may show. An IP address that may have come from DNS proves nothing, so
// it counts only if the configured host is no name.
std::vector<std::string> CertifiedHosts(const Address& node, const ClientOptions& options) {
  const std::string& configured = options.address.host;
  if (!IsIpAddress(node.host) || node.host == configured) return {node.host};
  if (!IsIpAddress(configured)) return {configured};
  return {node.host, configured};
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

Node::ReplicaFault Node::replica_fault() const {
  Lock lock(mutex_);
  return replica_fault_;
}

void Node::set_replica_fault(const ReplicaFault& fault) {
  {
    Lock lock(mutex_);
    if (std::exchange(replica_fault_, fault).status == fault.status) return;
  }
  options_.warn(fault.status.ok()
                    ? fmt::format("writes to Redis at {} go ahead again", address_.text())
                    : fmt::format("refusing writes: {}", MessageOf(fault.status)));
}

absl::Status Node::durability_fault() const {
  Lock lock(mutex_);
  return durability_fault_;
}

void Node::set_durability_fault(const absl::Status& fault) {
  {
    Lock lock(mutex_);
    if (std::exchange(durability_fault_, fault) == fault) return;
  }
  if (fault.ok()) {
    options_.warn(fmt::format("Redis at {} is no longer volatile", address_.text()));
  } else {
    options_.warn(fmt::format(
        "{}: {}", options_.allow_volatile ? "accepting writes that may be lost" : "refusing writes",
        MessageOf(fault)));
  }
}

void Node::CloseIdleConnections() {
  Pools closed;
  Lock lock(mutex_);
  closed.swap(idle_);
}

std::unique_ptr<Connection> Node::TakeIdleConnection(Purpose purpose) {
  Lock lock(mutex_);
  auto& pool = idle_[static_cast<size_t>(purpose)];
  if (pool.empty()) return nullptr;
  std::unique_ptr<Connection> connection = std::move(pool.back());
  pool.pop_back();
  return connection;
}

void Node::KeepConnection(Purpose purpose, std::unique_ptr<Connection> connection) {
  Lock lock(mutex_);
  idle_[static_cast<size_t>(purpose)].push_back(std::move(connection));
}

Exchange::~Exchange() {
  if (connection_ != nullptr && status_.ok() && !pending()) {
    node_->KeepConnection(purpose_, std::move(connection_));
  }
}

size_t Exchange::Add(const Command& command) {
  command.AppendTo(output_);
  sinks_.push_back(command.sink());
  return sinks_.size() - 1;
}

void Exchange::RunAll(const OpContext& context, std::span<Exchange> exchanges) {
  for (Exchange& exchange : exchanges) {
    if (exchange.pending()) exchange.status_ = exchange.Start(context);
  }
  // Not on the stack, which is small on the threads that serve metrics.
  const auto buffer = std::make_unique_for_overwrite<char[]>(kReceiveBytes);
  std::vector<pollfd> sockets;
  while (true) {
    sockets.clear();
    for (const Exchange& exchange : exchanges) {
      if (!exchange.pending()) continue;
      const bool sending = !exchange.sendable().empty() && !exchange.connection_->needs_read();
      const short events = sending ? POLLIN | POLLOUT : POLLIN;
      sockets.push_back({.fd = exchange.connection_->socket(), .events = events, .revents = 0});
    }
    if (sockets.empty()) return;
    poll(sockets.data(), sockets.size(), kWaitSlice.count());
    auto socket = sockets.begin();
    for (Exchange& exchange : exchanges) {
      if (!exchange.pending()) continue;
      exchange.status_ =
          exchange.Advance(context, socket++->revents, {buffer.get(), kReceiveBytes});
    }
  }
}

absl::Status Exchange::Start(const OpContext& context) {
  RETURN_IF_ERROR(context.CheckWanted());
  while (connection_ == nullptr) {
    connection_ = node_->TakeIdleConnection(purpose_);
    if (connection_ == nullptr) {
      RETURN_IF_ERROR(Connect(context));
    } else if (!connection_->IsIdle()) {
      // Redis has closed it. Finding that out from a write would leave the write's fate unknown.
      connection_.reset();
    }
  }
  last_progress_ = Clock::now();
  return Send();
}

absl::Status Exchange::Connect(const OpContext& context) {
  const ClientOptions& options = node_->options_;
  ASSIGN_OR_RETURN(const std::vector<Address> addresses,
                   Resolve(context, node_->address(), options.timeout));
  const std::string password = options.password();
  const std::shared_ptr<const Authorities> authorities = options.authorities();
  // Checked for each connection, since a password file, a name and a cluster's nodes can all
  // change.
  if (!password.empty() && authorities == nullptr && !options.allow_plaintext_password &&
      !IsLoopback(addresses.front().host)) {
    return Error(absl::StatusCode::kUnauthenticated,
                 "the password would go to Redis at {} unencrypted; use rediss://, or "
                 "--allow-plaintext-tokens if a service mesh encrypts",
                 node_->address().text());
  }
  absl::StatusOr<std::unique_ptr<Connection>> opened =
      Connection::Open(addresses.front(), authorities.get(),
                       CertifiedHosts(node_->address(), options), options.certificate().get());
  RETURN_IF_ERROR(WithAddress(opened.status()));
  connection_ = *std::move(opened);
  if (password.empty() && options.user.empty()) return absl::OkStatus();
  Command auth({"AUTH"}, kAnySlot);
  if (!options.user.empty()) auth.Add(options.user);
  auth.Add(password);
  std::string encoded;
  auth.AppendTo(encoded);
  output_.insert(0, encoded);
  auth_bytes_ = encoded.size();
  return absl::OkStatus();
}

// After an AUTH that it refuses, Redis would run the commands as its default user.
std::string_view Exchange::sendable() const {
  const std::string_view output = output_;
  return (auth_bytes_ == 0 ? output : output.substr(0, auth_bytes_)).substr(sent_);
}

absl::Status Exchange::Advance(const OpContext& context, int events, std::span<char> buffer) {
  RETURN_IF_ERROR(context.CheckWanted());
  const Milliseconds timeout = node_->options_.timeout;
  if (events == 0) {
    if (Clock::now() - last_progress_ < timeout) return absl::OkStatus();
    return Unavailable(fmt::format("no answer for {} ms (--redis-timeout)", timeout.count()));
  }
  if ((events & ~POLLOUT) != 0) RETURN_IF_ERROR(Receive(buffer));
  if ((events & POLLOUT) != 0) RETURN_IF_ERROR(Send());
  last_progress_ = Clock::now();
  return absl::OkStatus();
}

absl::Status Exchange::Send() {
  const absl::StatusOr<size_t> count = connection_->Send(sendable());
  RETURN_IF_ERROR(WithAddress(count.status()));
  sent_ += *count;
  if (sent_ == output_.size()) {
    output_.clear();
    sent_ = 0;
  }
  return absl::OkStatus();
}

absl::Status Exchange::Receive(std::span<char> buffer) {
  const absl::StatusOr<size_t> count = connection_->Receive(buffer);
  RETURN_IF_ERROR(WithAddress(count.status()));
  const std::string_view bytes(buffer.data(), *count);
  for (size_t first = 0; first < bytes.size(); first += kFeedBytes) {
    RETURN_IF_ERROR(WithAddress(connection_->Feed(bytes.substr(first, kFeedBytes))));
    RETURN_IF_ERROR(TakeReplies());
  }
  return absl::OkStatus();
}

absl::Status Exchange::TakeReplies() {
  while (pending()) {
    absl::StatusOr<Reply> next = connection_->NextReply(sinks_[replies_.size()]);
    RETURN_IF_ERROR(WithAddress(next.status()));
    Reply reply = *std::move(next);
    if (reply == nullptr) break;
    const std::string_view error = IsError(*reply) ? TextOf(*reply) : "";
    // Redis turns a connection away by answering its first command, whatever that is.
    if (error.starts_with("ERR max number of clients")) return Unavailable(Quoted(error));
    // Any other answer to AUTH is not passed on, because it may quote the password.
    const bool answers_auth = auth_bytes_ != 0;
    if (error.starts_with("NOAUTH") || (answers_auth && !error.empty())) return Unauthenticated();
    auth_bytes_ = 0;
    if (!answers_auth) replies_.push_back(std::move(reply));
  }
  return absl::OkStatus();
}

// The message leaves out the user, because redis-cli takes what stands there in a URL for the
// password.
absl::Status Exchange::Unauthenticated() const {
  const std::string_view refusal = node_->options_.user.empty()
                                       ? "refuses the password, or has none"
                                       : "refuses the user in --store, or that user's password";
  return Error(absl::StatusCode::kUnauthenticated,
               "Redis at {} {} (--redis-password-file or TENSOROPS_REDIS_PASSWORD)",
               node_->address().text(), auth_bytes_ == 0 ? "needs a password" : refusal);
}

absl::Status Exchange::WithAddress(const absl::Status& status) const {
  if (absl::IsUnauthenticated(status)) {
    return Error(status.code(), "Redis at {} {}", node_->address().text(), MessageOf(status));
  }
  return status.ok() ? status : Unavailable(MessageOf(status));
}

absl::Status Exchange::Unavailable(std::string_view cause) const {
  const std::string_view advice = connection_ == nullptr ? "" : connection_->Advice();
  return Error(Reason::kStoreUnavailable, "Redis at {} is unavailable: {}{}{}",
               node_->address().text(), cause, advice.empty() ? "" : "; ", advice);
}

}  // namespace tensorops::redis
