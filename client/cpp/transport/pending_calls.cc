#include <absl/time/clock.h>
#include <grpcpp/alarm.h>

#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "client/cpp/transport.h"
#include "client/cpp/transport/connections.h"
#include "core/base/mutex.h"
#include "wire/grpc_bridge.h"

namespace tensorops::client_internal {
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
    if (message.ok()) {
      const auto bytes = std::make_shared<std::string>(std::move(*message).Flatten());
      reply_.bytes = {.pieces = {*bytes}, .size = bytes->size(), .owner = bytes};
    }
    End();
  }

 private:
  Cancellation cancellation_;
};

// A unary call, through all its RPCs and their retries. Until it ends it keeps itself alive, and
// has exactly one event pending on its queue: the end of an attempt or of a backoff.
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
      // Released before any waiter wakes, so that the Client's owner is who closes its connections.
      transport_.reset();
      exchange_.reset();
      self = std::move(self_);
    }
    End();
  }

 private:
  struct Exchange {
    Method method;
    grpc::ByteBuffer request;
    RetrySchedule retries;
    decltype(Request::follow_up) follow_up;
    decltype(Request::loan) loan;
  };

  struct Attempt {
    Server* server = nullptr;
    grpc::ClientContext context;
    // Null if the throttle has held the attempt back.
    std::unique_ptr<grpc::GenericClientAsyncResponseReader> reader;
    grpc::ByteBuffer response;
    grpc::Status status;
  };

  void Begin(Request request) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    exchange_ = std::make_unique<Exchange>(
        Exchange{request.method, wire::ToByteBuffer(std::move(request.message)),
                 RetrySchedule(request.method.effect, transport_->max_attempts(), deadline_),
                 std::move(request.follow_up), std::move(request.loan)});
    SendOrPause();
  }

  // Handles the completed event. Returns false if the call is over and `reply_` is final.
  bool Advance() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    pause_.reset();
    if (attempt_) {
      const absl::Time now = absl::Now();
      absl::Status status = EndAttempt(now);
      reply_ = status.ok() ? ToReply(attempt_->response) : Reply{std::move(status)};
      if (reply_.status.ok()) reply_.loan = exchange_->loan;
      attempt_.reset();
      const std::optional<absl::Time> next = exchange_->retries.NextAttempt(reply_.status, now);
      if (!next) return FollowUp();
      if (!cancelled_) PauseUntil(*next);
    } else if (!cancelled_) {
      SendOrPause();
    }
    return GoesOn();
  }

  absl::Status EndAttempt(absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const Server& server = *attempt_->server;
    if (!attempt_->reader) {
      return Error(Reason::kOverloaded,
                   "the server is busy: {} is refusing such calls, so this one was not sent",
                   server.address);
    }
    absl::Status status = FromGrpcStatus(attempt_->status, attempt_->context, server);
    if (server.throttle) server.throttle->End(exchange_->method.path, status, now);
    return status;
  }

  // Starts the call's next RPC, once this one has its final reply. Returns false if there is none.
  bool FollowUp() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!exchange_->follow_up) return false;
    absl::StatusOr<std::optional<Request>> next = exchange_->follow_up(reply_);
    if (!next.ok()) {
      reply_.status = next.status();
      return false;
    }
    std::optional<Request>& request = *next;
    if (!request) return false;
    if (!cancelled_) Begin(*std::move(request));
    return GoesOn();
  }

  bool GoesOn() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (cancelled_) reply_.status = CancelledCall();
    return !cancelled_;
  }

  void SendOrPause() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    Server* const server = transport_->Pick(deadline_);
    if (server == nullptr) return PauseUntil(absl::Now() + kConnectPollInterval);
    attempt_ = std::make_unique<Attempt>();
    attempt_->server = server;
    if (server->throttle && !server->throttle->TryBegin(exchange_->method.path, absl::Now())) {
      return PauseUntil(absl::UnixEpoch());
    }
    transport_->Prepare(attempt_->context, deadline_);
    attempt_->reader = server->stub.PrepareUnaryCall(&attempt_->context, exchange_->method.path,
                                                     exchange_->request, &queue_);
    attempt_->reader->StartCall();
    attempt_->reader->Finish(&attempt_->response, &attempt_->status, static_cast<Waiter*>(this));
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

}  // namespace

std::shared_ptr<PendingCall> RunCall(const Route& route, Request request,
                                     absl::Duration busy_wait) {
  grpc::CompletionQueue queue;
  const std::shared_ptr<UnaryCall> call = UnaryCall::Start(route, std::move(request), queue);
  if (busy_wait > absl::ZeroDuration()) {
    for (const absl::Time end = absl::Now() + busy_wait; !call->ended() && absl::Now() < end;) {
      // The server may need this very processor.
      std::this_thread::yield();
      DeliverNext(queue, absl::InfinitePast());
    }
  }
  while (!call->ended()) {
    if (IsInterrupted(route)) call->Cancel();
    DeliverNext(queue, NextWakeup(route, absl::InfiniteFuture()));
  }
  return call;
}

std::shared_ptr<PendingCall> StartCall(const Route& route, Request request) {
  const std::shared_ptr<AsyncQueue>& queue = route.transport->async_queue();
  const std::shared_ptr<UnaryCall> call =
      UnaryCall::Start(route, std::move(request), queue->events);
  queue->OnCallStarted();
  call->OnDone([queue](const Reply&) { queue->OnCallEnded(); });
  return call;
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

}  // namespace tensorops::client_internal
