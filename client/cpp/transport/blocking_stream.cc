#include <absl/time/clock.h>

#include <optional>
#include <utility>

#include "client/cpp/transport.h"
#include "client/cpp/transport/connections.h"
#include "core/base/status.h"
#include "wire/grpc_bridge.h"

namespace tensorops::client_internal {
namespace {

// Runs one operation at a time on a queue of its own.
class BlockingStream final : public Stream {
 public:
  BlockingStream(Route route, Method method) : route_(std::move(route)), method_(method) {}

  ~BlockingStream() override {
    if (outcome_ || !call_) return;
    context_.TryCancel();
    End().IgnoreError();
  }

  absl::Status Open() {
    const absl::Time deadline = StepDeadline(route_);
    // No event is pending, but gRPC makes progress on connections only while a queue is polled.
    while ((server_ = route_.transport->Pick(deadline)) == nullptr) {
      if (IsInterrupted(route_)) return CancelledCall();
      NextEvent(absl::Now() + kConnectPollInterval);
    }
    route_.transport->Prepare(context_, route_.deadline);
    call_ = server_->stub.PrepareCall(&context_, method_.path, &queue_);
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

  absl::StatusOr<std::optional<Reply>> Next() override {
    grpc::ByteBuffer bytes;
    if (!outcome_ && Receive(bytes)) return std::optional(ToReply(bytes));
    RETURN_IF_ERROR(End());
    return std::optional<Reply>();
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
    const absl::Time deadline = absl::Now() + route_.timeout;
    while (!IsInterrupted(route_)) {
      if (const std::optional<bool> ok = NextEvent(NextWakeup(route_, deadline))) return *ok;
      stalled_ |= absl::Now() >= deadline;
      if (stalled_) break;
    }
    context_.TryCancel();
    NextEvent(absl::InfiniteFuture());
    return false;
  }

  // Ends a call that stopped before a read or write could complete.
  absl::Status EndEarly() {
    RETURN_IF_ERROR(End());
    return absl::FailedPreconditionError("the stream has already ended");
  }

  const Route route_;
  const Method method_;
  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  Server* server_ = nullptr;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call_;
  bool stalled_ = false;
  std::optional<absl::Status> outcome_;
};

}  // namespace

absl::StatusOr<bool> Stream::Read(google::protobuf::MessageLite& message) {
  ASSIGN_OR_RETURN(const std::optional<Reply> reply, Next());
  if (reply) RETURN_IF_ERROR(ParseReply(*reply, message));
  return reply.has_value();
}

absl::StatusOr<std::unique_ptr<Stream>> OpenStream(const Route& route, Method method) {
  auto stream = std::make_unique<BlockingStream>(route, method);
  RETURN_IF_ERROR(stream->Open());
  return std::unique_ptr<Stream>(std::move(stream));
}

}  // namespace tensorops::client_internal
