#pragma once

#include <absl/status/statusor.h>

#include <memory>

#include "core/runtime/work.h"
#include "server/calls/call_memory.h"
#include "server/calls/request_bytes.h"
#include "server/calls/translator.h"

namespace tensorops::server {

// One message of a call: first its bytes, and then its parsed form in their stead. Each is charged
// before it is allocated. Not thread-safe.
class ReceivedRequest {
 public:
  // The bytes must have been charged to `memory`, which must outlive this. So must `translator`,
  // unless it is null.
  ReceivedRequest(wire::ReceivedBytes bytes, CallMemory& memory, size_t max_message_bytes,
                  Translator* translator)
      : bytes_(std::move(bytes)),
        memory_(memory),
        max_message_bytes_(max_message_bytes),
        translator_(translator) {}

  // Only the first call that succeeds parses, and all must name the same type. It fails as
  // MeasureParsed does, or for lack of memory.
  absl::StatusOr<const google::protobuf::Message*> Parse(const google::protobuf::Message& type) {
    return ParseWithin(type, Work::kUnbounded);
  }
  // Likewise, but gives null if parsing would take over `limit` nanoseconds.
  absl::StatusOr<const google::protobuf::Message*> ParseWithin(
      const google::protobuf::Message& type, double limit);

  bool is_parsed() const { return parsed_ != nullptr; }
  // These two are for a request that has been parsed.
  const std::shared_ptr<google::protobuf::Message>& parsed() const { return parsed_; }
  Work work_of_parsing() const { return work_of_parsing_; }

 private:
  absl::Status Translate();

  wire::ReceivedBytes bytes_;
  CallMemory& memory_;
  const size_t max_message_bytes_;
  // Null once the bytes are protobuf's.
  Translator* translator_;
  std::shared_ptr<google::protobuf::Message> parsed_;
  Work work_of_parsing_;
};

}  // namespace tensorops::server
