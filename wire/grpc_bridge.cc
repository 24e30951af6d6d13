#include "wire/grpc_bridge.h"

#include <absl/container/inlined_vector.h>
#include <absl/synchronization/mutex.h>
#include <malloc.h>

#include <utility>

#include "core/base/bytes.h"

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

void TuneProcessForGrpc() {
  // Debian's Abseil otherwise records every lock that gRPC takes in one global graph.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  // By default glibc returns each large message's memory and faults it in again for the next call,
  // which costs several times the call itself.
  mallopt(M_MMAP_THRESHOLD, static_cast<int>(32 * kMiB));
  mallopt(M_TRIM_THRESHOLD, static_cast<int>(64 * kMiB));
}

}  // namespace tensorops::wire
