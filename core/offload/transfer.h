#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

#include <array>
#include <atomic>
#include <chrono>
#include <memory>
#include <span>
#include <string_view>

#include "core/offload/device.h"
#include "core/runtime/context.h"

namespace tensorops::offload {

using Clock = std::chrono::steady_clock;

// Copies to and from pinned memory take longer than the link, unless about eight threads share
// them. Each thread needs two streams: it copies for one while the device works on the other.
constexpr size_t kLeastStreamsPerThread = 2;
constexpr size_t kStreamsPerCall = 8 * kLeastStreamsPerThread;
using Lane = std::array<std::unique_ptr<Stream>, kStreamsPerCall>;

// The data of one op.
struct Footprint {
  // Stays on the device throughout.
  size_t resident_bytes;
  // The larger of the input and the output that pass through in chunks.
  size_t streamed_bytes;
};

// How an op's data is cut up. Each slot is a stream with an input and an output buffer, both in
// pinned memory and on the device.
struct ChunkPlan {
  // Below this, queueing a chunk takes longer than moving it.
  static constexpr size_t kSmallestChunkBytes = 512 * 1024;

  // `most_chunk_bytes` is a multiple of kDeviceAlignment.
  ChunkPlan(Footprint footprint, size_t most_chunk_bytes);

  size_t pinned_bytes() const { return 2 * slots * chunk_bytes; }
  size_t device_bytes() const { return pinned_bytes() + resident_bytes; }

  size_t resident_bytes;
  size_t chunk_bytes;
  size_t slots;
};

// What one op holds of the device.
struct Lease {
  Lane* lane;
  std::span<char> pinned;
  std::span<char> device;
};

// Moves one op's data through its lease. The device never sees the caller's own memory, so an op
// can give up at any point, and only the lease must wait for the device. After a failure, work may
// be left in the streams; after a success, none is.
class Transfer {
 public:
  // Items from `first` to `first + count`, in device memory.
  struct Chunk {
    size_t first;
    size_t count;
    const char* input;
    char* output;
  };
  using LaunchFor = absl::FunctionRef<cuda::Launch(const Chunk&)>;

  // A wait for the device fails with UNAVAILABLE after `timeout`.
  Transfer(const OpContext& context, const ChunkPlan& plan, const Lease& lease,
           Clock::duration timeout)
      : context_(context), plan_(plan), lease_(lease), timeout_(timeout) {}

  char* resident() const { return lease_.device.data() + plan_.pinned_bytes(); }

  // `to` points into the resident memory.
  absl::Status Upload(std::string_view bytes, char* to);

  // Runs a kernel over `items` items. Each has an equal share of `input`, which may be empty, and
  // of `output`. The shares are powers of two, up to 16 bytes. Several threads call `launch`.
  absl::Status Map(size_t items, std::string_view input, std::span<char> output, LaunchFor launch);

  size_t uploaded_bytes() const { return uploaded_bytes_; }
  size_t downloaded_bytes() const { return downloaded_bytes_; }

 private:
  struct Slot {
    Stream& stream;
    char* pinned_input;
    char* pinned_output;
    char* device_input;
    char* device_output;
  };
  using Enqueue = absl::FunctionRef<absl::Status(const Slot&, size_t first, size_t count)>;

  struct Flow;

  Slot SlotAt(size_t index) const;
  absl::Status Pump(size_t items, std::string_view input, std::span<char> output, Enqueue enqueue);
  absl::Status PumpThrough(Flow& flow, size_t first_slot, size_t slots);
  absl::Status Await(Stream& stream) const;

  const OpContext& context_;
  const ChunkPlan plan_;
  const Lease lease_;
  const Clock::duration timeout_;
  std::atomic<size_t> uploaded_bytes_ = 0;
  std::atomic<size_t> downloaded_bytes_ = 0;
};

// What a device that has not answered in time fails with.
absl::Status Unresponsive(Clock::duration timeout);

}  // namespace tensorops::offload
