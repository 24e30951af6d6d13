#pragma once

#include <absl/status/status.h>

#include <memory>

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

// Returns the call's failure, or else an error if the reply is not a well-formed `message`.
absl::Status ParseReply(const Reply& reply, google::protobuf::MessageLite& message);

// INTERNAL, so that a fault in the server's reply is not taken for one in the caller's request.
absl::Status MalformedReply(const absl::Status& cause);

}  // namespace tensorops::client_internal
