#include "core/offload/transfer.h"

#include <algorithm>
#include <thread>

#include "core/base/bytes.h"
#include "core/base/status.h"
#include "core/runtime/copy.h"

namespace tensorops::offload {
namespace {

// The first chunk's upload and the last one's download overlap nothing, so chunks should be many.
constexpr size_t kWantedChunks = 4 * kStreamsPerCall;

// Most waits are shorter than a sleep can be. A longer one leaves the core to other threads.
constexpr std::chrono::microseconds kSpinLength(100);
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

Transfer::Slot Transfer::SlotFor(size_t chunk) const {
  const size_t slot = chunk % plan_.slots;
  const size_t input = 2 * slot * plan_.chunk_bytes;
  const size_t output = input + plan_.chunk_bytes;
  return {*(*lease_.lane)[slot], &lease_.pinned[input], &lease_.pinned[output],
          &lease_.device[input], &lease_.device[output]};
}

// Each step waits for the chunk that last had its slot, copies that one out and the next one in,
// and queues it. The other slots keep the device busy meanwhile.
absl::Status Transfer::Pump(size_t items, std::string_view input, std::span<char> output,
                            Enqueue enqueue) {
  if (items == 0) return absl::OkStatus();
  const size_t input_share = input.size() / items;
  const size_t output_share = output.size() / items;
  const size_t chunk_items = plan_.chunk_bytes / std::max(input_share, output_share);
  const size_t chunks = DivideRoundingUp(items, chunk_items);
  const auto first_of = [&](size_t chunk) { return std::min(chunk * chunk_items, items); };

  for (size_t step = 0; step < chunks + plan_.slots; ++step) {
    RETURN_IF_ERROR(context_.CheckWanted());
    const Slot slot = SlotFor(step);
    size_t done_first = 0;
    size_t done_bytes = 0;
    if (step >= plan_.slots) {
      RETURN_IF_ERROR(Await(slot.stream));
      done_first = first_of(step - plan_.slots);
      done_bytes = (first_of(step - plan_.slots + 1) - done_first) * output_share;
    }
    const size_t first = first_of(step);
    const size_t count = first_of(step + 1) - first;
    const Copy copies[] = {
        {slot.pinned_output, output.data() + done_first * output_share, done_bytes},
        {input.data() + first * input_share, slot.pinned_input, done_bytes + count * input_share}};
    RETURN_IF_ERROR(RunCopies(context_, copies));
    if (count != 0) RETURN_IF_ERROR(enqueue(slot, first, count));
    uploaded_bytes_ += count * input_share;
    downloaded_bytes_ += done_bytes;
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
