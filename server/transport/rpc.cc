#include "server/transport/rpc.h"

#include <grpc/grpc_security_constants.h>

#include <utility>

#include "wire/grpc_bridge.h"

namespace tensorops::server {
namespace {

// gRPC clients refuse trailers past 8 KiB, and escaping can triple a message.
constexpr size_t kMaxStatusMessageBytes = 1024;

std::optional<std::string_view> Metadata(const grpc::ServerContext& context, const char* key) {
  const auto entry = context.client_metadata().find(key);
  if (entry == context.client_metadata().end()) return std::nullopt;
  return std::string_view(entry->second.data(), entry->second.size());
}

}  // namespace

void Rpc::Accept(grpc::AsyncGenericService& service, Events events) {
  events_ = std::move(events);
  context_.AsyncNotifyWhenDone(static_cast<Completion*>(&done_));
  service.RequestCall(&context_, &stream_, &queue_, &queue_, static_cast<Completion*>(&arrived_));
}

void Rpc::OnArrival(bool arrived) {
  // No other tag comes for a call that never began.
  if (!arrived) return std::exchange(events_.on_end, nullptr)();
  const ServedCall::Clock::time_point now = ServedCall::Clock::now();
  CallHeaders headers{
      .path = context_.method(),
      .peer = context_.peer(),
      .authorization = Metadata(context_, "authorization"),
      .encoding = Metadata(context_, wire::kEncodingMetadata),
      .needs_shared_store = Metadata(context_, wire::kSharedStoreMetadata).has_value(),
      .deadline = context_.deadline()};
  pollers_.OnArrival(this, headers.peer, now);
  events_.on_arrival();
  headers.transport_is_quiet = !pollers_.IsBusy(now);
  call_.emplace(executor_, static_cast<Stream&>(*this), std::move(headers), now).Start();
}

void Rpc::OnDone(bool) {
  if (call_ && context_.IsCancelled()) call_->OnCancelled();
  Release(true);
}

void Rpc::Release(bool) {
  if (--awaited_tags_ != 0) return;
  call_->End();
  pollers_.OnEnd(this);
  std::exchange(events_.on_end, nullptr)();
}

absl::StatusOr<wire::ReceivedBytes> Rpc::TakeMessage() { return wire::Receive(received_); }

void Rpc::Write(wire::MessageWriter message, Completion& done) {
  stream_.Write(wire::ToByteBuffer(std::move(message)), &done);
}

void Rpc::Sleep(std::chrono::milliseconds length, Completion& done) {
  alarm_.emplace().Set(&queue_, std::chrono::system_clock::now() + length, &done);
}

void Rpc::Finish(const absl::Status& status, std::optional<wire::MessageWriter> message) {
  Completion* const tag = &finished_;
  if (message) return stream_.WriteAndFinish(wire::ToByteBuffer(*std::move(message)), {}, {}, tag);
  if (const std::string_view reason = ReasonName(ReasonOf(status)); !reason.empty()) {
    context_.AddTrailingMetadata(wire::kReasonMetadata, std::string(reason));
  }
  stream_.Finish({static_cast<grpc::StatusCode>(status.code()),
                  std::string(MessageOf(status).substr(0, kMaxStatusMessageBytes))},
                 tag);
}

std::optional<std::string_view> Rpc::Header(const char* name) const {
  return Metadata(context_, name);
}

std::string Rpc::ClientCertificate() const {
  const auto identity = context_.auth_context();
  const auto certificates = identity->FindPropertyValues(GRPC_X509_PEM_CERT_PROPERTY_NAME);
  return certificates.empty() ? "" : std::string(certificates[0].data(), certificates[0].size());
}

}  // namespace tensorops::server
