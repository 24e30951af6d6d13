#include "server/calls/call_memory.h"

#include <algorithm>

#include "core/base/status.h"

namespace tensorops::server {
namespace {

// A short request can name a vast row, or a vast string key, over and over.
constexpr size_t kReadsPerMessageByte = 64;
// A transfer is never refused this much, so that once admitted it outlasts any load. Nor does it
// count against other calls: --max-bulk-calls bounds these bytes.
constexpr size_t kBulkAllowanceBytes = 8 * kMiB;

}  // namespace

absl::Status CallMemory::Admit(size_t bytes) {
  const size_t total = usage_.charged + bytes;
  const bool exempt = limits_waived_ || needs_.role == Role::kNone ||
                      (needs_.cost == Cost::kBulk && total <= kBulkAllowanceBytes);
  if (!exempt) RETURN_IF_ERROR(Hold(total));
  usage_.charged = total;
  return absl::OkStatus();
}

// Makes the call's part of the bytes in flight grow to `bytes`.
absl::Status CallMemory::Hold(size_t bytes) {
  const size_t limit = held_.quota().limit();
  if (bytes > limit) {
    return Error(
        Reason::kTooLarge,
        "the call needs {} bytes, but all calls together may hold {} (--max-inflight-bytes)", bytes,
        limit);
  }
  if (needs_.store == StoreUse::kWrites &&
      !held_for_writes_.TryGrow(bytes - std::min(bytes, held_for_writes_.size()))) {
    const size_t others = held_for_writes_.quota().used() - held_for_writes_.size();
    if (others != 0) {
      return Error(Reason::kOverloaded,
                   "the server is busy: writes in flight hold {} of their {} bytes (half of "
                   "--max-inflight-bytes)",
                   others, held_for_writes_.quota().limit());
    }
    held_for_writes_.Resize(bytes);  // One alone may be as large as any call.
  }
  if (backend_.slow_clients.Grow(held_, bytes - held_.size(), peer_)) return absl::OkStatus();
  return Error(Reason::kOverloaded,
               "the server is busy: calls in flight hold {} of {} bytes (--max-inflight-bytes)",
               held_.quota().used(), limit);
}

absl::Status CallMemory::AnnounceRead(size_t bytes) {
  const size_t limit = kReadsPerMessageByte * backend_.config.max_message_bytes;
  if (bytes > limit - usage_.read) {
    return Error(Reason::kTooLarge,
                 "the call would read more than {} bytes of rows and keys ({} times "
                 "--max-message-bytes); send smaller batches",
                 limit, kReadsPerMessageByte);
  }
  usage_.read += bytes;
  return absl::OkStatus();
}

void CallMemory::RollBackTo(Usage earlier) {
  usage_ = earlier;
  held_.Resize(std::min(earlier.charged, held_.size()));
  held_for_writes_.Resize(std::min(earlier.charged, held_for_writes_.size()));
}

void CallMemory::ReleaseAll() {
  RollBackTo({});
  limits_waived_ = false;
}

}  // namespace tensorops::server
