#include "client/cpp/messages.h"

#include <google/protobuf/io/zero_copy_stream_impl.h>

#include <deque>
#include <span>
#include <vector>

#include "core/base/status.h"

namespace tensorops::client_internal {
namespace {

namespace io = google::protobuf::io;

bool ParsePieces(std::span<const std::string_view> pieces, google::protobuf::MessageLite& message) {
  if (pieces.size() == 1) {
    return message.ParseFromArray(pieces[0].data(), static_cast<int>(pieces[0].size()));
  }
  std::deque<io::ArrayInputStream> arrays;
  std::vector<io::ZeroCopyInputStream*> streams;
  streams.reserve(pieces.size());
  for (const std::string_view piece : pieces) {
    streams.push_back(&arrays.emplace_back(piece.data(), static_cast<int>(piece.size())));
  }
  io::ConcatenatingInputStream all(streams.data(), static_cast<int>(streams.size()));
  return message.ParseFromZeroCopyStream(&all);
}

}  // namespace

absl::Status ParseReply(const Reply& reply, google::protobuf::MessageLite& message) {
  RETURN_IF_ERROR(reply.status);
  if (ParsePieces(reply.bytes.pieces, message)) return absl::OkStatus();
  return MalformedReply(InvalidArgument("it is not a {}", std::string(message.GetTypeName())));
}

absl::Status MalformedReply(const absl::Status& cause) {
  return Error(absl::StatusCode::kInternal, "the server's reply is malformed: {}",
               MessageOf(cause));
}

}  // namespace tensorops::client_internal
