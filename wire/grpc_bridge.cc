#include "wire/grpc_bridge.h"

#include <absl/container/inlined_vector.h>
#include <absl/flags/reflection.h>
#include <grpc/grpc.h>
#include <malloc.h>

#include <cstdlib>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "core/base/bytes.h"
#include "tensorops/tuning.h"

void tensorops::TuneGrpcForSmallCalls() {
  // gRPC has no channel argument for this. It reads this flag in preference to GRPC_EXPERIMENTS,
  // and of two entries for one experiment the later wins.
  absl::CommandLineFlag* const flag = absl::FindCommandLineFlag("grpc_experiments");
  if (flag == nullptr) return;
  std::string chosen = flag->CurrentValue();
  if (const char* const variable = std::getenv("GRPC_EXPERIMENTS"); variable && chosen.empty()) {
    chosen = variable;
  }
  std::string error;
  flag->ParseFrom("-event_engine_client,-event_engine_listener," + chosen, &error);
}

namespace tensorops::wire {

grpc::ByteBuffer ToByteBuffer(MessageWriter message) {
  using Owner = std::shared_ptr<const void>;
  absl::InlinedVector<grpc::Slice, 4> slices;
  for (MessageWriter::Piece& piece : std::move(message).Finish()) {
    slices.emplace_back(
        const_cast<char*>(piece.bytes.data()), piece.bytes.size(),
        [](void* owner) { delete static_cast<Owner*>(owner); }, new Owner(std::move(piece.owner)));
  }
  return {slices.data(), slices.size()};
}

absl::StatusOr<ReceivedBytes> Receive(grpc::ByteBuffer& message) {
  // Freeing a slice returns its memory to gRPC's quota, which under pressure wakes other work, and
  // that needs an execution context. Destroying a buffer makes one; destroying a slice does not.
  // So the buffer is declared first, to be the last holder of the memory.
  struct Owner {
    grpc::ByteBuffer buffer;
    std::vector<grpc::Slice> slices;
  };
  const auto owner = std::make_shared<Owner>();
  owner->buffer.Swap(&message);
  if (const grpc::Status dumped = owner->buffer.Dump(&owner->slices); !dumped.ok()) {
    return absl::InternalError(dumped.error_message());
  }
  ReceivedBytes bytes{.pieces = {}, .owner = owner};
  for (const grpc::Slice& slice : owner->slices) {
    bytes.pieces.emplace_back(reinterpret_cast<const char*>(slice.begin()), slice.size());
    bytes.size += slice.size();
  }
  return bytes;
}

void KeepGrpcRunning() {
  static std::once_flag once;
  std::call_once(once, grpc_init);
}

void TuneProcessForGrpc() {
  TuneGrpcForSmallCalls();
  // By default glibc returns each large message's memory and faults it in again for the next call,
  // which costs several times the call itself.
  mallopt(M_MMAP_THRESHOLD, static_cast<int>(32 * kMiB));
  mallopt(M_TRIM_THRESHOLD, static_cast<int>(64 * kMiB));
}

}  // namespace tensorops::wire
