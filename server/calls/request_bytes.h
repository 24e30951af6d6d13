#pragma once

#include <absl/container/inlined_vector.h>
#include <absl/status/statusor.h>

#include <memory>
#include <string_view>

namespace google::protobuf {
class Descriptor;
class Message;
}  // namespace google::protobuf

namespace tensorops::server {

// One request message as it came off the wire.
struct RequestBytes {
  absl::InlinedVector<std::string_view, 2> pieces;
  size_t size = 0;
  std::shared_ptr<const void> owner = {};
};

// About how much memory the bytes would take once parsed as a `type`, found without allocating.
// Parsing can multiply a message's size 150 times, so this comes first. It stops counting once past
// `limit`. INVALID_ARGUMENT if the bytes are malformed.
absl::StatusOr<size_t> MeasureParsed(const RequestBytes& bytes,
                                     const google::protobuf::Descriptor& type, size_t limit);

// INVALID_ARGUMENT if the bytes are malformed.
absl::Status ParseInto(const RequestBytes& bytes, google::protobuf::Message& message);

}  // namespace tensorops::server
