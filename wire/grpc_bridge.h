#pragma once

#include <grpcpp/support/byte_buffer.h>

#include "wire/message_writer.h"

// What the server and the client both need at the edge of gRPC.
namespace tensorops::wire {

// Trailing metadata: the Reason of a failure.
constexpr char kReasonMetadata[] = "tensorops-reason";
// Request metadata: "typed" asks for replies in typed fields.
constexpr char kEncodingMetadata[] = "tensorops-encoding";

// Shares the message's pieces; gRPC releases each when it has been sent.
grpc::ByteBuffer ToByteBuffer(MessageWriter message);

// Sets up the process for speed: see the function for what, and why. Call it first in main().
void TuneProcessForGrpc();

}  // namespace tensorops::wire
