#pragma once

#include "core/cuda/kernels/grid.h"

namespace tensorops::cuda {

// A Word is the widest load that divides a row. Threads share out the output, not the rows, so
// stores are whole packets and coalesced whatever the width of a row.
template <typename Word>
struct GatherKernel {
  static constexpr size_t kPacketSize = kPacketBytes / sizeof(Word);
  // Each load of a word waits for the load of its row's number, so several must be on their way.
  static constexpr size_t kPackets = kPacketSize >= 4 ? 1 : 4 / kPacketSize;
  static constexpr size_t kStride = kThreadsPerBlock * kPacketSize;
  static constexpr size_t kTileSize = kStride * kPackets;

  GatherLaunch launch;

  TENSOROPS_HOST_DEVICE size_t count() const { return launch.size / sizeof(Word); }
  TENSOROPS_HOST_DEVICE size_t tiles() const { return (count() + kTileSize - 1) / kTileSize; }
  TENSOROPS_HOST_DEVICE size_t shared_words() const { return 0; }
  TENSOROPS_HOST_DEVICE void Stage(Thread, int32_t*) const {}

  TENSOROPS_HOST_DEVICE void Run(Thread thread, const int32_t*) const {
    const size_t row_words = launch.row_bytes / sizeof(Word);
    for (size_t tile = thread.block; tile < tiles(); tile += thread.blocks) {
      const size_t first = tile * kTileSize + thread.index * kPacketSize;
      if (first >= count()) return;
      // A 64-bit division branches, so these come first, and no branch parts the loads.
      Position positions[kPackets];
      TENSOROPS_UNROLL
      for (size_t p = 0; p < kPackets; ++p) {
        const size_t word = launch.first / sizeof(Word) + first + p * kStride;
        positions[p].row = word / row_words;
        positions[p].word = word - positions[p].row * row_words;
      }
      Packet<Word, kPacketSize> packets[kPackets];
      TENSOROPS_UNROLL
      for (size_t p = 0; p < kPackets; ++p) packets[p] = Fetch(positions[p], row_words);
      TENSOROPS_UNROLL
      for (size_t p = 0; p < kPackets; ++p) {
        StorePacket(packets[p], reinterpret_cast<Word*>(launch.output), first + p * kStride,
                    count());
      }
    }
  }

 private:
  // In the output.
  struct Position {
    size_t row;
    size_t word;
  };

  // Past the end it reads the last row again, which is never stored.
  TENSOROPS_HOST_DEVICE Packet<Word, kPacketSize> Fetch(Position position, size_t row_words) const {
    const auto* const table = reinterpret_cast<const Word*>(launch.table);
    Packet<Word, kPacketSize> packet;
    TENSOROPS_UNROLL
    for (size_t i = 0; i < kPacketSize; ++i) {
      const size_t source =
          launch.order[position.row < launch.rows ? position.row : launch.rows - 1];
      packet.elements[i] = table[source * row_words + position.word];
      const bool ends_row = position.word + 1 == row_words;
      position = {position.row + (ends_row ? 1 : 0), ends_row ? 0 : position.word + 1};
    }
    return packet;
  }
};

}  // namespace tensorops::cuda
