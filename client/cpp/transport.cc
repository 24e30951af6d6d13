#include "client/cpp/transport.h"

#include <absl/time/clock.h>
#include <google/protobuf/message_lite.h>
#include <grpcpp/alarm.h>
#include <grpcpp/channel.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "core/base/mutex.h"
#include "core/base/status.h"
#include "wire/grpc_bridge.h"

namespace tensorops::client_internal {
namespace {

// How often a call looks again while its servers are all still connecting.
constexpr absl::Duration kConnectPollInterval = absl::Milliseconds(2);

// gRPC takes the largest time point, which this gives for an infinite time, as no deadline.
std::chrono::system_clock::time_point ToGrpcTime(absl::Time time) {
  return absl::ToChronoTime(std::max(time, absl::UnixEpoch()));
}

absl::Time StepDeadline(const Route& route) {
  return std::min(route.deadline, absl::Now() + route.timeout);
}

std::shared_ptr<grpc::Channel> MakeChannel(const std::string& address,
                                           const ClientOptions& options) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetLoadBalancingPolicyName("round_robin");
  // By default a client shuns a restarted server for up to two minutes.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 2000);
  // By default all the clients of a process share one connection to each server.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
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

struct Server {
  Server(const std::string& address, const ClientOptions& options)
      : address(address), channel(MakeChannel(address, options)), stub(channel) {}

  std::string address;
  std::shared_ptr<grpc::Channel> channel;
  grpc::GenericStub stub;
};

absl::Status FromGrpcStatus(const grpc::Status& status, const grpc::ClientContext& context,
                            const Server& server) {
  if (status.ok()) return absl::OkStatus();
  Reason reason = Reason::kUnspecified;
  const auto& trailers = context.GetServerTrailingMetadata();
  if (const auto found = trailers.find(wire::kReasonMetadata); found != trailers.end()) {
    reason = ReasonFromName({found->second.data(), found->second.size()});
  }
  const absl::Status failure = MakeStatus(static_cast<absl::StatusCode>(status.error_code()),
                                          reason, status.error_message());
  return absl::IsUnavailable(failure) ? WithContext(server.address, failure) : failure;
}

absl::Status Parse(grpc::ByteBuffer bytes, google::protobuf::MessageLite& message) {
  grpc::ProtoBufferReader reader(&bytes);
  if (reader.status().ok() && message.ParseFromZeroCopyStream(&reader)) return absl::OkStatus();
  return MalformedReply(InvalidArgument("it is not a {}", std::string(message.GetTypeName())));
}

// What a completion queue's tags point to.
class Waiter {
 public:
  virtual ~Waiter() = default;
  virtual void Resume() = 0;
};

// Waits for one event and delivers it. False once the queue has been shut down and is empty.
bool DeliverNext(grpc::CompletionQueue& queue) {
  void* tag = nullptr;
  bool ok = false;
  if (!queue.Next(&tag, &ok)) return false;
  static_cast<Waiter*>(tag)->Resume();
  return true;
}

}  // namespace

class Reply {
 public:
  absl::Status status;
  grpc::ByteBuffer bytes;
};

// The connections that a client and its copies share. Thread-safe.
class Transport {
 public:
  explicit Transport(const ClientOptions& options)
      : authorization_(options.token.empty() ? "" : "Bearer " + options.token),
        max_attempts_(options.max_attempts) {
    for (const std::string& address : options.addresses) servers_.emplace_back(address, options);
  }

  ~Transport() {
    if (!async_queue_) return;
    async_queue_->Shutdown();
    // The last call to end may be what destroys this, on that very thread.
    if (async_thread_.get_id() == std::this_thread::get_id()) {
      async_thread_.detach();
    } else {
      async_thread_.join();
    }
  }

  int max_attempts() const { return max_attempts_; }

  // The next connected server. With none connected but some still trying, null until `deadline`:
  // a write gets one attempt, which must not be spent on a server that turns out to be down.
  Server* Pick(absl::Time deadline) {
    if (servers_.size() == 1) return &servers_.front();
    absl::InlinedVector<Server*, 8> connected;
    bool connecting = false;
    for (Server& server : servers_) {
      const grpc_connectivity_state state = server.channel->GetState(/*try_to_connect=*/true);
      if (state == GRPC_CHANNEL_READY) connected.push_back(&server);
      connecting |= state == GRPC_CHANNEL_IDLE || state == GRPC_CHANNEL_CONNECTING;
    }
    const size_t turn = turn_.fetch_add(1, std::memory_order_relaxed);
    if (!connected.empty()) return connected[turn % connected.size()];
    return connecting && absl::Now() < deadline ? nullptr : &servers_[turn % servers_.size()];
  }

  void Prepare(grpc::ClientContext& context, absl::Time deadline) const {
    context.set_deadline(ToGrpcTime(deadline));
    if (!authorization_.empty()) context.AddMetadata("authorization", authorization_);
  }

  // Its thread starts on first use, so a client that only blocks has none.
  grpc::CompletionQueue& async_queue() {
    std::call_once(async_started_, [this] {
      async_queue_ = std::make_shared<grpc::CompletionQueue>();
      async_thread_ = std::thread([queue = async_queue_] {
        while (DeliverNext(*queue)) {
        }
      });
    });
    return *async_queue_;
  }

 private:
  const std::string authorization_;
  const int max_attempts_;
  std::vector<Server> servers_;
  std::atomic<size_t> turn_ = 0;

  std::once_flag async_started_;
  std::shared_ptr<grpc::CompletionQueue> async_queue_;
  std::thread async_thread_;
};

namespace {

// Hands a reply, once, to those who wait for it.
class AwaitedCall : public PendingCall {
 public:
  bool ended() {
    const Lock lock(end_mutex_);
    return ended_;
  }

  const Reply& Wait() override {
    const Lock lock(end_mutex_);
    while (!ended_) end_.Wait(end_mutex_);
    return reply_;
  }

  void OnDone(std::function<void(const Reply&)> callback) override {
    {
      const Lock lock(end_mutex_);
      if (!ended_) return callbacks_.push_back(std::move(callback));
    }
    callback(reply_);
  }

 protected:
  // The caller must keep this object alive throughout.
  void End() {
    std::vector<std::function<void(const Reply&)>> callbacks;
    {
      const Lock lock(end_mutex_);
      ended_ = true;
      callbacks = std::move(callbacks_);
    }
    end_.WakeAll();
    for (const auto& callback : callbacks) callback(reply_);
  }

  // Constant from End on.
  Reply reply_;

 private:
  Mutex end_mutex_;
  Condition end_;
  std::vector<std::function<void(const Reply&)>> callbacks_ ABSL_GUARDED_BY(end_mutex_);
  bool ended_ ABSL_GUARDED_BY(end_mutex_) = false;
};

class UnsentCall final : public AwaitedCall {
 public:
  explicit UnsentCall(absl::Status failure) {
    reply_.status = std::move(failure);
    End();
  }

  void Cancel() override {}
};

class ThreadCall final : public AwaitedCall {
 public:
  void Cancel() override { cancellation_.Cancel(); }

  void Run(std::function<absl::StatusOr<wire::MessageWriter>(const Cancellation&)> work) {
    absl::StatusOr<wire::MessageWriter> message = work(cancellation_);
    work = nullptr;  // Before anyone is woken, so that nothing of theirs outlives their wait.
    reply_.status = message.status();
    if (message.ok()) reply_.bytes = wire::ToByteBuffer(*std::move(message));
    End();
  }

 private:
  Cancellation cancellation_;
};

// A call with one reply, through all its exchanges and their attempts. Until it ends it has exactly
// one event due on its queue, the end of an attempt or of a pause, and keeps itself alive.
class UnaryCall final : public AwaitedCall, public Waiter {
 public:
  static std::shared_ptr<UnaryCall> Start(const Route& route, Request request,
                                          grpc::CompletionQueue& queue) {
    auto call = std::make_shared<UnaryCall>(route, queue);
    const Lock lock(call->mutex_);
    call->self_ = call;
    call->Begin(std::move(request));
    return call;
  }

  UnaryCall(const Route& route, grpc::CompletionQueue& queue)
      : deadline_(StepDeadline(route)), queue_(queue), transport_(route.transport) {}

  void Cancel() override {
    const Lock lock(mutex_);
    cancelled_ = true;
    if (attempt_) attempt_->context.TryCancel();
    if (pause_) pause_->Cancel();
  }

  void Resume() override {
    std::shared_ptr<UnaryCall> self;
    {
      const Lock lock(mutex_);
      if (Advance()) return;
      // Before anyone is woken, so that a Client's owner is the one who closes its connections.
      transport_.reset();
      exchange_.reset();
      self = std::move(self_);
    }
    End();
  }

 private:
  struct Exchange {
    const char* path;
    grpc::ByteBuffer request;
    RetrySchedule retries;
    decltype(Request::follow_up) follow_up;
  };

  struct Attempt {
    const Server* server = nullptr;
    grpc::ClientContext context;
    std::unique_ptr<grpc::GenericClientAsyncResponseReader> reader;
    grpc::Status status;
  };

  void Begin(Request request) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    exchange_ = std::make_unique<Exchange>(
        Exchange{request.method.path, wire::ToByteBuffer(std::move(request.message)),
                 RetrySchedule(request.method.effect, transport_->max_attempts(), deadline_),
                 std::move(request.follow_up)});
    SendOrPause();
  }

  // Takes the step that follows the event. False if there is none, and `reply_` is final.
  bool Advance() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    pause_.reset();
    if (attempt_) {
      reply_.status = FromGrpcStatus(attempt_->status, attempt_->context, *attempt_->server);
      attempt_.reset();
      const std::optional<absl::Time> next =
          exchange_->retries.NextAttempt(reply_.status, absl::Now());
      if (!next) return FollowUp();
      if (!cancelled_) PauseUntil(*next);
    } else if (!cancelled_) {
      SendOrPause();
    }
    return GoesOn();
  }

  // The same, once an exchange has its final reply.
  bool FollowUp() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!exchange_->follow_up) return false;
    absl::StatusOr<std::optional<Request>> next = exchange_->follow_up(reply_);
    if (!next.ok()) {
      reply_.status = next.status();
      return false;
    }
    std::optional<Request>& request = *next;
    if (!request) return false;
    reply_.bytes.Clear();
    if (!cancelled_) Begin(*std::move(request));
    return GoesOn();
  }

  bool GoesOn() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (cancelled_) reply_.status = absl::CancelledError("the call was cancelled");
    return !cancelled_;
  }

  void SendOrPause() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    Server* const server = transport_->Pick(deadline_);
    if (server == nullptr) return PauseUntil(absl::Now() + kConnectPollInterval);
    attempt_ = std::make_unique<Attempt>();
    attempt_->server = server;
    transport_->Prepare(attempt_->context, deadline_);
    attempt_->reader = server->stub.PrepareUnaryCall(&attempt_->context, exchange_->path,
                                                     exchange_->request, &queue_);
    attempt_->reader->StartCall();
    attempt_->reader->Finish(&reply_.bytes, &attempt_->status, static_cast<Waiter*>(this));
  }

  void PauseUntil(absl::Time time) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    pause_.emplace().Set(&queue_, ToGrpcTime(time), static_cast<Waiter*>(this));
  }

  const absl::Time deadline_;
  grpc::CompletionQueue& queue_;

  Mutex mutex_;
  std::shared_ptr<UnaryCall> self_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Transport> transport_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<Exchange> exchange_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<Attempt> attempt_ ABSL_GUARDED_BY(mutex_);
  std::optional<grpc::Alarm> pause_ ABSL_GUARDED_BY(mutex_);
  bool cancelled_ ABSL_GUARDED_BY(mutex_) = false;
};

// Runs one operation at a time on a queue of its own.
class BlockingStream final : public Stream {
 public:
  explicit BlockingStream(Route route) : route_(std::move(route)) {}

  ~BlockingStream() override {
    if (outcome_) return;
    context_.TryCancel();
    End().IgnoreError();
  }

  absl::Status Open(const char* path) {
    const absl::Time deadline = StepDeadline(route_);
    // Nothing is due on the queue yet, but waiting on it is what drives the connections.
    while ((server_ = route_.transport->Pick(deadline)) == nullptr) {
      NextEvent(absl::Now() + kConnectPollInterval);
    }
    route_.transport->Prepare(context_, route_.deadline);
    call_ = server_->stub.PrepareCall(&context_, path, &queue_);
    call_->StartCall(this);
    return Await() ? absl::OkStatus() : EndEarly();
  }

  absl::Status Write(wire::MessageWriter message) override {
    return !outcome_ && Send(std::move(message), {}) ? absl::OkStatus() : EndEarly();
  }

  absl::Status WriteLast(wire::MessageWriter message) override {
    if (outcome_) return EndEarly();
    // This also fails if the server has already answered in full, so only reading can tell.
    Send(std::move(message), grpc::WriteOptions().set_last_message());
    return absl::OkStatus();
  }

  absl::StatusOr<bool> Read(google::protobuf::MessageLite& message) override {
    grpc::ByteBuffer bytes;
    if (!outcome_ && Receive(bytes)) {
      RETURN_IF_ERROR(Parse(bytes, message));
      return true;
    }
    RETURN_IF_ERROR(End());
    return false;
  }

  absl::Status End() override {
    if (outcome_) return *outcome_;
    // gRPC holds the status back until every message has been read.
    for (grpc::ByteBuffer unread; Receive(unread);) {
    }
    grpc::Status status;
    call_->Finish(&status, this);
    Await();
    return outcome_.emplace(stalled_ ? Error(absl::StatusCode::kDeadlineExceeded,
                                             "the stream made no progress for {}",
                                             absl::FormatDuration(route_.timeout))
                                     : FromGrpcStatus(status, context_, *server_));
  }

 private:
  bool Send(wire::MessageWriter message, grpc::WriteOptions options) {
    call_->Write(wire::ToByteBuffer(std::move(message)), options, this);
    return Await();
  }

  bool Receive(grpc::ByteBuffer& bytes) {
    call_->Read(&bytes, this);
    return Await();
  }

  // Whether the operation succeeded, or nothing if it had not ended by `deadline`.
  std::optional<bool> NextEvent(absl::Time deadline) {
    void* tag = nullptr;
    bool ok = false;
    const auto result = queue_.AsyncNext(&tag, &ok, ToGrpcTime(deadline));
    return result == grpc::CompletionQueue::GOT_EVENT ? std::optional(ok) : std::nullopt;
  }

  bool Await() {
    if (const std::optional<bool> ok = NextEvent(absl::Now() + route_.timeout)) return *ok;
    stalled_ = true;
    context_.TryCancel();
    NextEvent(absl::InfiniteFuture());
    return false;
  }

  // For a step that needed the call to go on.
  absl::Status EndEarly() {
    RETURN_IF_ERROR(End());
    return absl::FailedPreconditionError("the stream has already ended");
  }

  const Route route_;
  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  Server* server_ = nullptr;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call_;
  bool stalled_ = false;
  std::optional<absl::Status> outcome_;
};

}  // namespace

const absl::Status& StatusOf(const Reply& reply) { return reply.status; }

absl::Status ParseReply(const Reply& reply, google::protobuf::MessageLite& message) {
  RETURN_IF_ERROR(reply.status);
  return Parse(reply.bytes, message);
}

absl::Status MalformedReply(const absl::Status& cause) {
  return Error(absl::StatusCode::kInternal, "the server's reply is malformed: {}",
               MessageOf(cause));
}

std::shared_ptr<Transport> Connect(const ClientOptions& options) {
  return std::make_shared<Transport>(options);
}

RetrySchedule ScheduleRetries(const Route& route, Effect effect) {
  return {effect, route.transport->max_attempts(), StepDeadline(route)};
}

std::shared_ptr<PendingCall> RunCall(const Route& route, Request request) {
  grpc::CompletionQueue queue;
  const std::shared_ptr<UnaryCall> call = UnaryCall::Start(route, std::move(request), queue);
  while (!call->ended()) DeliverNext(queue);
  return call;
}

std::shared_ptr<PendingCall> StartCall(const Route& route, Request request) {
  return UnaryCall::Start(route, std::move(request), route.transport->async_queue());
}

std::shared_ptr<PendingCall> FailedCall(absl::Status failure) {
  return std::make_shared<UnsentCall>(std::move(failure));
}

std::shared_ptr<PendingCall> StartOnThread(
    std::function<absl::StatusOr<wire::MessageWriter>(const Cancellation&)> work) {
  auto call = std::make_shared<ThreadCall>();
  std::thread(&ThreadCall::Run, call, std::move(work)).detach();
  return call;
}

absl::StatusOr<std::unique_ptr<Stream>> OpenStream(const Route& route, const char* path) {
  auto stream = std::make_unique<BlockingStream>(route);
  RETURN_IF_ERROR(stream->Open(path));
  return std::unique_ptr<Stream>(std::move(stream));
}

}  // namespace tensorops::client_internal
