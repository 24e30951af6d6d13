#include "client/cpp/transport/connections.h"

#include <absl/strings/cord.h>
#include <absl/time/clock.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include <algorithm>
#include <cstdlib>
#include <functional>

#include "client/cpp/address.h"
#include "client/cpp/transport.h"
#include "core/base/status.h"
#include "wire/grpc_bridge.h"

namespace tensorops::client_internal {
namespace {

constexpr int kPingIntervalMs = 10'000;
constexpr int kAnswerTimeoutMs = 5'000;

// The pure Python client has the same settings.
std::shared_ptr<grpc::Channel> MakeChannel(const std::string& address,
                                           const ClientOptions& options) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetLoadBalancingPolicyName("round_robin");
  // By default a client may take two minutes to reconnect to a restarted server.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 2000);
  // By default a name is looked up again only every 30 s, which a rolling update outruns.
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  // A frozen server's kernel keeps its connections open, so only a ping can detect it. Pings go on
  // between calls too, so that a write is not what finds out. Servers allow one every 5 s.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kPingIntervalMs);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kAnswerTimeoutMs);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // Recent gRPC releases use this timeout for pings, and have no macro for it.
  arguments.SetInt("grpc.http2.ping_timeout_ms", kAnswerTimeoutMs);
  // A frozen server's kernel also accepts new connections. Despite its name, this argument limits
  // the handshake.
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, kAnswerTimeoutMs);
  // By default all the clients of a process share one connection to each server.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_CHANNELZ, 0);
  // A proxy would connect to its own machine's loopback, and could read the token.
  if (IsLocalAddress(address)) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  if (!options.tls) {
    return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
  }
  const ClientOptions::Tls& tls = *options.tls;
  if (!tls.server_name.empty()) arguments.SetSslTargetNameOverride(tls.server_name);
  const auto credentials = grpc::SslCredentials({.pem_root_certs = tls.root_certificates,
                                                 .pem_private_key = tls.private_key,
                                                 .pem_cert_chain = tls.certificate_chain});
  return grpc::CreateCustomChannel(address, credentials, arguments);
}

// gRPC reads its sockets only while some thread waits on a queue. Between blocking calls, and
// between the steps of a stream, none does: the answer to a ping would lie unread, and a healthy
// server be taken for a frozen one.
void ReadIdleSockets(const std::future<void>& closing) {
  while (closing.wait_for(std::chrono::seconds(1)) == std::future_status::timeout) {
    void* tag = nullptr;
    bool ok = false;
    grpc::CompletionQueue().AsyncNext(&tag, &ok, ToGrpcTime(absl::Now() + absl::Milliseconds(1)));
  }
}

// glibc hands free memory back to the kernel once it has twice the largest block freed so far, so
// each large reply would be faulted in afresh. Freeing one block, never touched, raises that mark,
// unless the program has set its own. One of 32 MiB or more would not.
void KeepFreedMemory() {
  void* volatile block = std::malloc(31 << 20);
  std::free(block);
}

}  // namespace

std::chrono::system_clock::time_point ToGrpcTime(absl::Time time) {
  return absl::ToChronoTime(std::max(time, absl::UnixEpoch()));
}

absl::Time StepDeadline(const Route& route) {
  return std::min(route.deadline, absl::Now() + route.timeout);
}

absl::Time NextWakeup(const Route& route, absl::Time deadline) {
  return route.is_interrupted ? std::min(deadline, absl::Now() + kInterruptInterval) : deadline;
}

Server::Server(const std::string& address, const ClientOptions& options)
    : address(address),
      proxy_variable(ProxyVariableFor(address)),
      channel(MakeChannel(address, options)),
      stub(channel),
      throttle(options.throttle ? std::make_unique<Throttle>() : nullptr) {}

absl::Status FromGrpcStatus(const grpc::Status& status, const grpc::ClientContext& context,
                            const Server& server) {
  if (status.ok()) return absl::OkStatus();
  const auto& trailers = context.GetServerTrailingMetadata();
  const auto reason = trailers.find(wire::kReasonMetadata);
  const auto code = static_cast<absl::StatusCode>(status.error_code());
  std::string message = status.error_message();
  if (code == absl::StatusCode::kUnavailable) {
    message = fmt::format("{}: {}", server.address, message);
    // A reason comes from the server, so a call that has one got through.
    if (reason == trailers.end() && !server.proxy_variable.empty()) {
      message += fmt::format(". Calls go through the proxy in {}, unless no_proxy lists the host",
                             server.proxy_variable);
    }
  }
  absl::Status failure(code, message);
  // ReasonOf reads this. As text, it also holds a reason that only a newer server has.
  if (reason != trailers.end()) {
    failure.SetPayload(wire::kReasonMetadata,
                       absl::Cord(std::string(reason->second.begin(), reason->second.end())));
  }
  return failure;
}

Reply ToReply(grpc::ByteBuffer& message) {
  absl::StatusOr<wire::ReceivedBytes> bytes = wire::Receive(message);
  if (!bytes.ok()) return {MalformedReply(bytes.status())};
  return {absl::OkStatus(), *std::move(bytes)};
}

bool DeliverNext(grpc::CompletionQueue& queue, absl::Time deadline) {
  void* tag = nullptr;
  bool ok = false;
  if (queue.AsyncNext(&tag, &ok, ToGrpcTime(deadline)) != grpc::CompletionQueue::GOT_EVENT)
    return false;
  static_cast<Waiter*>(tag)->Resume();
  return true;
}

void AsyncQueue::Run() {
  // Calls that follow each other within this time find the thread still there.
  constexpr absl::Duration kLinger = absl::Milliseconds(10);
  for (bool closed = false; !closed;) {
    if (DeliverNext(events, absl::Now() + kLinger) && !IsPolled()) continue;
    const Lock lock(mutex_);
    while (!closed_) {
      if (IsPolled()) {
        changed_.WaitUntil(mutex_, polled_until_);
      } else if (calls_ == 0) {
        changed_.Wait(mutex_);
      } else {
        break;
      }
    }
    closed = closed_;
  }
  events.Shutdown();
  while (DeliverNext(events)) {
  }
}

void AsyncQueue::Close() {
  const Lock lock(mutex_);
  closed_ = true;
  changed_.WakeAll();
}

void AsyncQueue::OnCallStarted() {
  if (calls_++ == 0 && !IsPolled()) Wake();
}

void AsyncQueue::Poll() {
  // Lets calls go on if their event loop is held up by other work.
  constexpr std::chrono::milliseconds kLease(5);
  const Clock::time_point now = Clock::now();
  // The thread may be waiting with no time limit.
  if (polled_until_.exchange(now + kLease) <= Clock::now()) Wake();
  while (calls_ != 0 && DeliverNext(events, absl::InfinitePast())) {
  }
}

void AsyncQueue::StopPolling() {
  if (polled_until_.exchange({}) != Clock::time_point()) Wake();
}

void AsyncQueue::Wake() {
  const Lock lock(mutex_);
  changed_.WakeAll();
}

Transport::Transport(const ClientOptions& options)
    : authorization_(options.token.empty() ? "" : "Bearer " + options.token),
      needs_shared_store_(!options.allow_unshared_writes &&
                          std::ranges::adjacent_find(options.addresses, std::not_equal_to()) !=
                              options.addresses.end()),
      max_attempts_(options.max_attempts) {
  wire::KeepGrpcRunning();
  KeepFreedMemory();
  for (const std::string& address : options.addresses) servers_.emplace_back(address, options);
  idle_reader_ = std::thread(ReadIdleSockets, closing_.get_future());
}

Transport::~Transport() {
  closing_.set_value();
  idle_reader_.join();
  if (!async_queue_) return;
  async_queue_->Close();
  // The last call to end may destroy the transport on the asynchronous thread itself.
  if (async_thread_.get_id() == std::this_thread::get_id()) {
    async_thread_.detach();
  } else {
    async_thread_.join();
  }
}

Server* Transport::Pick(absl::Time deadline) {
  if (servers_.size() == 1) return &servers_.front();
  absl::InlinedVector<Server*, 8> connected;
  bool connecting = false;
  for (Server& server : servers_) {
    const grpc_connectivity_state state = server.channel->GetState(/*try_to_connect=*/true);
    if (state == GRPC_CHANNEL_READY) connected.push_back(&server);
    connecting |= state == GRPC_CHANNEL_IDLE || state == GRPC_CHANNEL_CONNECTING;
  }
  const size_t index = next_server_.fetch_add(1, std::memory_order_relaxed);
  if (!connected.empty()) return connected[index % connected.size()];
  return connecting && absl::Now() < deadline ? nullptr : &servers_[index % servers_.size()];
}

void Transport::Prepare(grpc::ClientContext& context, absl::Time deadline) const {
  context.set_deadline(ToGrpcTime(deadline));
  if (!authorization_.empty()) context.AddMetadata("authorization", authorization_);
  if (needs_shared_store_) context.AddMetadata(wire::kSharedStoreMetadata, "required");
}

const std::shared_ptr<AsyncQueue>& Transport::async_queue() {
  std::call_once(async_started_, [this] {
    async_queue_ = std::make_shared<AsyncQueue>();
    async_thread_ = std::thread(&AsyncQueue::Run, async_queue_);
  });
  return async_queue_;
}

std::shared_ptr<Transport> Connect(const ClientOptions& options) {
  return std::make_shared<Transport>(options);
}

void PollCalls(Transport& transport) { transport.async_queue()->Poll(); }
void StopPollingCalls(Transport& transport) { transport.async_queue()->StopPolling(); }

RetrySchedule ScheduleRetries(const Route& route, Effect effect) {
  return {effect, route.transport->max_attempts(), StepDeadline(route)};
}

}  // namespace tensorops::client_internal
