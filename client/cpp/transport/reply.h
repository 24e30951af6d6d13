#pragma once

#include <absl/status/status.h>
#include <google/protobuf/message_lite.h>
#include <grpcpp/support/byte_buffer.h>

namespace tensorops::client_internal {

class Reply {
 public:
  absl::Status status;
  grpc::ByteBuffer bytes;
};

// Fails as MalformedReply does.
absl::Status Parse(grpc::ByteBuffer bytes, google::protobuf::MessageLite& message);

}  // namespace tensorops::client_internal
