#include "tests/server/raw_call.h"

#include <google/protobuf/message.h>
#include <google/protobuf/text_format.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>

#include <algorithm>

#include "core/base/status.h"
#include "grpc/health/v1/health.pb.h"
#include "grpc/reflection/v1/reflection.pb.h"
#include "inference/inference.pb.h"
#include "tensorops/v1/info.pb.h"
#include "tensorops/v1/maps.pb.h"
#include "tensorops/v1/ops.pb.h"
#include "tensorops/v1/pipeline.pb.h"

namespace tensorops {
namespace {

namespace protobuf = google::protobuf;

std::string FullName(const std::string& method) {
  return method.find('.') != std::string::npos ? method : "tensorops.v1." + method;
}

const protobuf::MethodDescriptor& Describe(const std::string& method) {
  // Links in each file, so that the pool knows it.
  std::ignore = v1::BucketizeRequest::descriptor();
  std::ignore = v1::GetMapRequest::descriptor();
  std::ignore = v1::GetServerInfoRequest::descriptor();
  std::ignore = v1::RunPipelineRequest::descriptor();
  std::ignore = inference::ModelInferRequest::descriptor();
  std::ignore = grpc::health::v1::HealthCheckRequest::descriptor();
  std::ignore = grpc::reflection::v1::ServerReflectionRequest::descriptor();
  std::string name = FullName(method);
  std::replace(name.begin(), name.end(), '/', '.');
  if (const size_t alpha = name.find("alpha"); alpha != std::string::npos) name.erase(alpha, 5);
  const auto* descriptor = protobuf::DescriptorPool::generated_pool()->FindMethodByName(name);
  if (descriptor == nullptr) throw std::invalid_argument("no method " + name);
  return *descriptor;
}

std::unique_ptr<protobuf::Message> NewMessage(const protobuf::Descriptor* type) {
  return std::unique_ptr<protobuf::Message>(
      protobuf::MessageFactory::generated_factory()->GetPrototype(type)->New());
}

std::string RequestBytes(const std::string& method, const std::string& text) {
  const auto request = NewMessage(Describe(method).input_type());
  if (!protobuf::TextFormat::ParseFromString(text, request.get())) {
    throw std::invalid_argument("not a request: " + text);
  }
  return request->SerializeAsString();
}

}  // namespace

struct RawCall::State {
  bool Await() {
    void* tag = nullptr;
    bool ok = false;
    return queue.Next(&tag, &ok) && ok;
  }

  std::string method;
  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream;
};

RawCall::RawCall(const std::string& address, const std::string& method, const RawOptions& options)
    : state_(std::make_unique<State>()) {
  state_->method = method;
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, options.shared_connection ? 0 : 1);
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, options.fixed_window ? 0 : 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  for (const auto& [key, value] : options.metadata) state_->context.AddMetadata(key, value);
  state_->context.set_deadline(std::chrono::system_clock::now() + options.timeout);
  if (options.gzip) state_->context.set_compression_algorithm(GRPC_COMPRESS_GZIP);
  grpc::GenericStub stub(
      grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments));
  state_->stream = stub.PrepareCall(&state_->context, "/" + FullName(method), &state_->queue);
  state_->stream->StartCall(this);
  state_->Await();
}

RawCall::~RawCall() {
  Cancel();
  state_->queue.Shutdown();
  state_->Await();
}

void RawCall::Cancel() { state_->context.TryCancel(); }

bool RawCall::SendBytes(const std::string& bytes) {
  grpc::Slice slice(bytes);
  state_->stream->Write(grpc::ByteBuffer(&slice, 1), this);
  return state_->Await();
}

bool RawCall::Send(const std::string& text) {
  return SendBytes(RequestBytes(state_->method, text));
}

void RawCall::EndRequests() {
  state_->stream->WritesDone(this);
  state_->Await();
}

std::optional<std::string> RawCall::Receive() {
  grpc::ByteBuffer buffer;
  state_->stream->Read(&buffer, this);
  grpc::Slice bytes;
  if (!state_->Await() || !buffer.DumpToSingleSlice(&bytes).ok()) return std::nullopt;
  const auto reply = NewMessage(Describe(state_->method).output_type());
  if (!reply->ParseFromArray(bytes.begin(), static_cast<int>(bytes.size()))) return "malformed";
  protobuf::TextFormat::Printer printer;
  printer.SetSingleLineMode(true);
  printer.SetUseShortRepeatedPrimitives(true);
  printer.SetTruncateStringFieldLongerThan(10'000);
  std::string text;
  if (!printer.PrintToString(*reply, &text)) return "malformed";
  return text.substr(0, text.find_last_not_of(' ') + 1);
}

absl::Status RawCall::AwaitStatus() {
  grpc::Status status;
  state_->stream->Finish(&status, this);
  state_->Await();
  const auto& trailers = state_->context.GetServerTrailingMetadata();
  const auto reason = trailers.find("tensorops-reason");
  return MakeStatus(static_cast<absl::StatusCode>(status.error_code()),
                    reason == trailers.end()
                        ? Reason::kUnspecified
                        : ReasonFromName({reason->second.data(), reason->second.size()}),
                    status.error_message());
}

absl::StatusOr<std::string> CallWithBytes(const std::string& address, const std::string& method,
                                          const std::string& bytes, const RawOptions& options) {
  RawCall call(address, method, options);
  if (call.SendBytes(bytes)) call.EndRequests();
  const std::optional<std::string> reply = call.Receive();
  RETURN_IF_ERROR(call.AwaitStatus());
  return reply.value_or("no reply");
}

absl::StatusOr<std::string> CallWithText(const std::string& address, const std::string& method,
                                         const std::string& text, const RawOptions& options) {
  return CallWithBytes(address, method, RequestBytes(method, text), options);
}

}  // namespace tensorops
