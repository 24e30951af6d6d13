#include "client/cpp/transport/reply.h"

#include <grpcpp/support/proto_buffer_reader.h>

#include <string>

#include "client/cpp/transport.h"
#include "core/base/status.h"

namespace tensorops::client_internal {

absl::Status Parse(grpc::ByteBuffer bytes, google::protobuf::MessageLite& message) {
  grpc::ProtoBufferReader reader(&bytes);
  if (reader.status().ok() && message.ParseFromZeroCopyStream(&reader)) return absl::OkStatus();
  return MalformedReply(InvalidArgument("it is not a {}", std::string(message.GetTypeName())));
}

const absl::Status& StatusOf(const Reply& reply) { return reply.status; }

absl::Status ParseReply(const Reply& reply, google::protobuf::MessageLite& message) {
  RETURN_IF_ERROR(reply.status);
  return Parse(reply.bytes, message);
}

absl::Status MalformedReply(const absl::Status& cause) {
  return Error(absl::StatusCode::kInternal, "the server's reply is malformed: {}",
               MessageOf(cause));
}

}  // namespace tensorops::client_internal
