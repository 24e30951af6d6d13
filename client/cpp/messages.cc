#include "client/cpp/messages.h"

#include "core/base/status.h"

namespace tensorops::client_internal {

ReplyStream::ReplyStream(const Reply& reply) {
  for (const std::string_view piece : reply.bytes.pieces) {
    streams_.push_back(&arrays_.emplace_back(piece.data(), static_cast<int>(piece.size())));
  }
  all_.emplace(streams_.data(), static_cast<int>(streams_.size()));
}

absl::Status ParseReply(const Reply& reply, google::protobuf::MessageLite& message) {
  RETURN_IF_ERROR(reply.status);
  const auto& pieces = reply.bytes.pieces;
  if (pieces.size() == 1
          ? message.ParseFromArray(pieces[0].data(), static_cast<int>(pieces[0].size()))
          : message.ParseFromZeroCopyStream(&ReplyStream(reply).input())) {
    return absl::OkStatus();
  }
  return MalformedReply(InvalidArgument("it is not a {}", std::string(message.GetTypeName())));
}

absl::Status MalformedReply(const absl::Status& cause) {
  return Error(absl::StatusCode::kInternal, "the server's reply is malformed: {}",
               MessageOf(cause));
}

}  // namespace tensorops::client_internal
