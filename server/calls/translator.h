#pragma once

#include <absl/status/statusor.h>

#include "core/runtime/budget.h"
#include "wire/message_writer.h"
#include "wire/received_bytes.h"

namespace tensorops::server {

// For a call whose messages are not protobuf's: turns them into its method's, and back. The
// executor runs it, so that its time and memory count as the call's. It charges `budget` before it
// allocates.
class Translator {
 public:
  // For each byte of a request, and of a method's reply.
  static constexpr double kRequestNanoseconds = 5;
  static constexpr double kReplyNanoseconds = 15;

  virtual absl::StatusOr<wire::MessageWriter> ToRequest(const wire::ReceivedBytes& received,
                                                        Budget& budget) = 0;
  virtual absl::StatusOr<wire::MessageWriter> FromReply(const wire::ReceivedBytes& reply,
                                                        Budget& budget) = 0;

 protected:
  ~Translator() = default;
};

// The message's bytes, which stay where they are.
inline wire::ReceivedBytes AsReceived(wire::MessageWriter message) {
  wire::ReceivedBytes bytes{.pieces = {}, .size = message.size()};
  const auto pieces =
      std::make_shared<std::vector<wire::MessageWriter::Piece>>(std::move(message).Finish());
  for (const wire::MessageWriter::Piece& piece : *pieces) bytes.pieces.push_back(piece.bytes);
  bytes.owner = pieces;
  return bytes;
}

}  // namespace tensorops::server
