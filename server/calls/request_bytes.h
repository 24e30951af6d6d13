#pragma once

#include <absl/status/statusor.h>

#include "wire/received_bytes.h"

namespace google::protobuf {
class Descriptor;
class Message;
}  // namespace google::protobuf

namespace tensorops::server {

// About how much memory the bytes would take once parsed as a `type`, found without allocating.
// Parsing can multiply a message's size 150 times, so this comes first. It stops counting once past
// `limit`. INVALID_ARGUMENT if the bytes are malformed, and UNIMPLEMENTED if they have a checked
// field that this server does not know.
absl::StatusOr<size_t> MeasureParsed(const wire::ReceivedBytes& bytes,
                                     const google::protobuf::Descriptor& type, size_t limit);

// INVALID_ARGUMENT if the bytes are malformed.
absl::Status ParseInto(const wire::ReceivedBytes& bytes, google::protobuf::Message& message);

}  // namespace tensorops::server
