#pragma once

#include <absl/status/statusor.h>
#include <grpcpp/support/byte_buffer.h>

#include "wire/message_writer.h"
#include "wire/received_bytes.h"

// What the server and the client both need at the edge of gRPC.
namespace tensorops::wire {

// Trailing metadata: the Reason of a failure.
constexpr char kReasonMetadata[] = "tensorops-reason";
// Request metadata from a client that spreads its calls over several servers, which therefore must
// share their maps.
constexpr char kSharedStoreMetadata[] = "tensorops-shared-store";
// Request metadata: "typed" asks for replies in typed fields.
constexpr char kEncodingMetadata[] = "tensorops-encoding";

// Shares the message's pieces; gRPC releases each when it has been sent.
grpc::ByteBuffer ToByteBuffer(MessageWriter message);

// Takes over the bytes of a received message, and leaves `message` empty. It is the only safe way
// to look inside one: a grpc::Slice of it, dropped last, can crash the process.
absl::StatusOr<ReceivedBytes> Receive(grpc::ByteBuffer& message);

// Starts gRPC for good. It otherwise shuts down with its last channel or server, while a poller
// that a large write has started may still wake up, and crash on a mutex that is gone.
void KeepGrpcRunning();

// Sets up the process for speed: see the function for what, and why. Call it first in main().
void TuneProcessForGrpc();

}  // namespace tensorops::wire
