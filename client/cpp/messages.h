#pragma once

#include <absl/status/status.h>
#include <google/protobuf/arena.h>
#include <google/protobuf/io/zero_copy_stream_impl.h>

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "wire/message_writer.h"
#include "wire/received_bytes.h"

// Parses replies.
namespace tensorops::client_internal {

class RegionLoan;

class Reply {
 public:
  absl::Status status;
  wire::ReceivedBytes bytes = {};
  // The request's shared-memory region, if the call succeeded.
  std::shared_ptr<const RegionLoan> loan = {};
};

// A reply's bytes, for protobuf to read. The reply must outlive it.
class ReplyStream {
 public:
  explicit ReplyStream(const Reply& reply);

  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): the constructor sets it.
  google::protobuf::io::ZeroCopyInputStream& input() { return *all_; }

 private:
  std::deque<google::protobuf::io::ArrayInputStream> arrays_;
  std::vector<google::protobuf::io::ZeroCopyInputStream*> streams_;
  std::optional<google::protobuf::io::ConcatenatingInputStream> all_;
};

// An empty message of the given type, on an arena of its own, so that parsing a tensor of strings
// into it does not allocate each one.
template <typename Message>
std::shared_ptr<Message> NewReplyMessage(const Message& type = Message::default_instance()) {
  const auto arena = std::make_shared<google::protobuf::Arena>();
  return {arena, type.New(arena.get())};
}

// Returns the call's failure, or else an error if the reply is not a well-formed `message`.
absl::Status ParseReply(const Reply& reply, google::protobuf::MessageLite& message);

// INTERNAL, so that a fault in the server's reply is not taken for one in the caller's request.
absl::Status MalformedReply(const absl::Status& cause);

}  // namespace tensorops::client_internal
