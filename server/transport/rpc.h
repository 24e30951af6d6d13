#pragma once

#include <grpcpp/alarm.h>
#include <grpcpp/generic/async_generic_service.h>

#include <functional>
#include <optional>
#include <string>

#include "server/executor/served_call.h"
#include "server/transport/poller_group.h"

namespace tensorops::server {

// One gRPC call as a Stream. Every tag that it puts on its queue is a Completion.
class Rpc final : private Stream {
 public:
  // Both run on the queue's thread. `on_end` is the last event, and may destroy the Rpc.
  struct Events {
    std::function<void()> on_arrival;
    std::function<void()> on_end;
  };

  Rpc(Executor& executor, PollerGroup& pollers, grpc::ServerCompletionQueue& queue)
      : executor_(executor), pollers_(pollers), queue_(queue), stream_(&context_) {}

  // Waits for a call and serves it. If the server shuts down first, only `on_end` follows.
  void Accept(grpc::AsyncGenericService& service, Events events);

  // For the queue's thread.
  void Review(ServedCall::Clock::time_point now) {
    if (call_) call_->Review(now);
  }

 private:
  struct Tag final : Completion {
    Tag(Rpc& owner, void (Rpc::*its_handler)(bool)) : rpc(owner), handler(its_handler) {}
    void OnComplete(bool ok) override { (rpc.*handler)(ok); }
    Rpc& rpc;
    void (Rpc::*handler)(bool);
  };

  void OnArrival(bool arrived);
  void OnDone(bool);
  void Release(bool);

  void Read(Completion& done) override { stream_.Read(&received_, &done); }
  absl::StatusOr<wire::ReceivedBytes> TakeMessage() override;
  void Write(wire::MessageWriter message, Completion& done) override;
  void Sleep(std::chrono::milliseconds length, Completion& done) override;
  void Finish(const absl::Status& status, std::optional<wire::MessageWriter> message) override;
  void Cancel() override { context_.TryCancel(); }
  std::string ClientCertificate() const override;
  std::optional<std::string_view> Header(const char* name) const override;

  Executor& executor_;
  PollerGroup& pollers_;
  grpc::ServerCompletionQueue& queue_;
  Events events_;
  grpc::GenericServerContext context_;
  grpc::GenericServerAsyncReaderWriter stream_;
  grpc::ByteBuffer received_;
  std::optional<grpc::Alarm> alarm_;
  Tag arrived_{*this, &Rpc::OnArrival};
  Tag done_{*this, &Rpc::OnDone};
  Tag finished_{*this, &Rpc::Release};
  // The last two tags, which come in either order.
  int awaited_tags_ = 2;
  std::optional<ServedCall> call_;
};

}  // namespace tensorops::server
