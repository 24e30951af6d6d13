#include "core/offload/transfer.h"

#include <algorithm>
#include <thread>

#include "core/base/bytes.h"
#include "core/base/status.h"

namespace tensorops::offload {
namespace {

// The first chunk's upload and the last one's download overlap nothing, so chunks should be many.
constexpr size_t kWantedChunks = 4 * kStreamsPerCall;
// One each for the host's copies, the upload, the kernel and the download.
constexpr size_t kMostStreamsPerThread = 4;

// Most waits are shorter than a sleep can be. A longer one leaves the core to other threads.
constexpr std::chrono::microseconds kSpinLength(300);
constexpr std::chrono::microseconds kSleepLength(50);

}  // namespace

ChunkPlan::ChunkPlan(Footprint footprint, size_t most_chunk_bytes)
    : resident_bytes(footprint.resident_bytes) {
  const size_t bytes = std::max({footprint.resident_bytes, footprint.streamed_bytes, size_t{1}});
  const size_t wanted = std::max(bytes / kWantedChunks, std::min(bytes, kSmallestChunkBytes));
  chunk_bytes = std::min(RoundUp(wanted, kDeviceAlignment), most_chunk_bytes);
  slots = std::min(DivideRoundingUp(bytes, chunk_bytes), kStreamsPerCall);
}

absl::Status Unresponsive(Clock::duration timeout) {
  return Error(absl::StatusCode::kUnavailable, "the device has not answered for {} s",
               std::chrono::duration<double>(timeout).count());
}

absl::Status Transfer::Upload(std::string_view bytes, char* to) {
  return Pump(bytes.size(), bytes, {}, [&](const Slot& slot, size_t first, size_t count) {
    return slot.stream.Copy(to + first, slot.pinned_input, count);
  });
}

absl::Status Transfer::Map(size_t items, std::string_view input, std::span<char> output,
                           LaunchFor launch) {
  return Pump(items, input, output, [&](const Slot& slot, size_t first, size_t count) {
    if (!input.empty()) {
      RETURN_IF_ERROR(
          slot.stream.Copy(slot.device_input, slot.pinned_input, input.size() / items * count));
    }
    RETURN_IF_ERROR(slot.stream.Run(launch({first, count, slot.device_input, slot.device_output})));
    return slot.stream.Copy(slot.pinned_output, slot.device_output, output.size() / items * count);
  });
}

// The items of one Pump, which its threads take a chunk at a time.
struct Transfer::Flow {
  const size_t items;
  const std::string_view input;
  const std::span<char> output;
  const Enqueue enqueue;
  const size_t chunk_items;
  std::atomic<size_t> next_item = 0;
};

Transfer::Slot Transfer::SlotAt(size_t index) const {
  const size_t input = 2 * index * plan_.chunk_bytes;
  const size_t output = input + plan_.chunk_bytes;
  return {*(*lease_.lane)[index], &lease_.pinned[input], &lease_.pinned[output],
          &lease_.device[input], &lease_.device[output]};
}

// A thread keeps its slots for the whole transfer, since waking one takes longer than a chunk.
absl::Status Transfer::Pump(size_t items, std::string_view input, std::span<char> output,
                            Enqueue enqueue) {
  if (items == 0) return absl::OkStatus();
  const size_t item_bytes = std::max(input.size(), output.size()) / items;
  Flow flow = {items, input, output, enqueue, plan_.chunk_bytes / item_bytes};
  const size_t slots = std::min(plan_.slots, DivideRoundingUp(items, flow.chunk_items));
  const size_t slots_each =
      std::clamp(slots / context_.threads(), kLeastStreamsPerThread, kMostStreamsPerThread);
  std::array<absl::Status, kStreamsPerCall> results;
  const size_t threads = std::min(context_.threads(), DivideRoundingUp(slots, slots_each));
  RETURN_IF_ERROR(context_.ForRanges(threads, 1, [&](size_t thread, size_t) {
    const size_t first_slot = thread * slots_each;
    results[thread] = PumpThrough(flow, first_slot, std::min(slots_each, slots - first_slot));
    if (!results[thread].ok()) flow.next_item = items;
  }));
  for (const absl::Status& result : results) RETURN_IF_ERROR(result);
  return absl::OkStatus();
}

// Each step waits for the chunk that last had its slot, copies that one out and the next one in,
// and queues it. The other slots keep the device busy meanwhile.
absl::Status Transfer::PumpThrough(Flow& flow, size_t first_slot, size_t slots) {
  const size_t input_share = flow.input.size() / flow.items;
  const size_t output_share = flow.output.size() / flow.items;
  struct Items {
    size_t first = 0;
    size_t count = 0;
  };
  std::array<Items, kMostStreamsPerThread> queued;
  for (size_t step = 0, empty_steps = 0; empty_steps < slots; ++step) {
    RETURN_IF_ERROR(context_.CheckWanted());
    const Slot slot = SlotAt(first_slot + step % slots);
    auto& [first, count] = queued[step % slots];
    if (count != 0) {
      RETURN_IF_ERROR(Await(slot.stream));
      std::copy_n(slot.pinned_output, count * output_share,
                  flow.output.data() + first * output_share);
      downloaded_bytes_ += count * output_share;
    }
    first = std::min(flow.next_item.fetch_add(flow.chunk_items), flow.items);
    count = std::min(flow.chunk_items, flow.items - first);
    if (count == 0) {
      ++empty_steps;
      continue;
    }
    std::copy_n(flow.input.data() + first * input_share, count * input_share, slot.pinned_input);
    RETURN_IF_ERROR(flow.enqueue(slot, first, count));
    uploaded_bytes_ += count * input_share;
  }
  return absl::OkStatus();
}

// Polls, because none of CUDA's waits can time out or be cancelled.
absl::Status Transfer::Await(Stream& stream) const {
  for (const Clock::time_point start = Clock::now();;) {
    // Read first, so that a pause of this process cannot pass for one of the device.
    const Clock::duration waited = Clock::now() - start;
    ASSIGN_OR_RETURN(const bool idle, stream.IsIdle());
    if (idle) return absl::OkStatus();
    if (waited > timeout_) return Unresponsive(timeout_);
    RETURN_IF_ERROR(context_.CheckWanted());
    if (waited < kSpinLength) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(kSleepLength);
    }
  }
}

}  // namespace tensorops::offload
