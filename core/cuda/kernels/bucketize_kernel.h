#pragma once

#include "core/cuda/kernels/grid.h"

namespace tensorops::cuda {

// Bit patterns of float32.
constexpr int32_t kInfinityBits = 0x7f800000;
constexpr int32_t kSmallestNormalBits = 0x00800000;

// Each KeyOf gives a key that compares with every boundary's key as the value does with the
// boundary. Only integers are compared, so no compiler flag about subnormals can change a result.

TENSOROPS_HOST_DEVICE int32_t KeyOf(float value) {
  const auto bits = BitCast<int32_t>(value);
  const int32_t magnitude = bits & INT32_MAX;
  // NaN is below no boundary, and neither is infinity.
  if (magnitude > kInfinityBits) return kInfinityBits;
  return bits < 0 ? ~magnitude : magnitude;
}

// Host and device both round these once, to the nearest float.
TENSOROPS_HOST_DEVICE int32_t KeyOf(int32_t value) { return KeyOf(static_cast<float>(value)); }
TENSOROPS_HOST_DEVICE int32_t KeyOf(int64_t value) { return KeyOf(static_cast<float>(value)); }

// A double is below a float exactly when the largest float that does not exceed it is.
TENSOROPS_HOST_DEVICE int32_t KeyOf(double value) {
  constexpr int64_t kExponentUnit = int64_t{1} << 52;
  constexpr int64_t kDoubleInfinity = 2047 * kExponentUnit;
  constexpr int kExtraBits = 52 - 23;

  const auto bits = BitCast<int64_t>(value);
  const int64_t magnitude = bits & INT64_MAX;
  if (magnitude > kDoubleInfinity || bits == kDoubleInfinity) return kInfinityBits;
  const int64_t rebiased = magnitude - (1023 - 127) * kExponentUnit;
  if (bits >= 0 || magnitude < kExponentUnit) {
    return static_cast<int32_t>(Clamp<int64_t>(rebiased >> kExtraBits, 0, kInfinityBits - 1));
  }
  // A negative value rounds away from zero, and must not land on a subnormal, which counts as zero.
  const int64_t rounded = (rebiased + (int64_t{1} << kExtraBits) - 1) >> kExtraBits;
  return ~static_cast<int32_t>(Clamp<int64_t>(rounded, kSmallestNormalBits, kInfinityBits));
}

// With kShared, each block first copies the trees to its shared memory.
template <typename T, bool kPerColumn, bool kShared>
struct BucketizeKernel {
  static constexpr size_t kPacketSize = kPacketBytes / sizeof(int32_t);
  // A thread's searches go down a level together, so that their loads overlap.
  static constexpr size_t kPackets = 2;
  static constexpr size_t kSearches = kPackets * kPacketSize;
  static constexpr size_t kTileSize = kThreadsPerBlock * kSearches;

  BucketizeLaunch<T> launch;

  TENSOROPS_HOST_DEVICE size_t tiles() const { return (launch.count + kTileSize - 1) / kTileSize; }
  TENSOROPS_HOST_DEVICE size_t shared_words() const { return kShared ? launch.trees.size : 0; }

  TENSOROPS_HOST_DEVICE void Stage(Thread thread, int32_t* shared) const {
    if constexpr (kShared) {
      for (uint32_t i = thread.index; i < launch.trees.size; i += kThreadsPerBlock) {
        shared[i] = launch.trees.words[i];
      }
    }
  }

  TENSOROPS_HOST_DEVICE void Run(Thread thread, const int32_t* shared) const {
    const int32_t* const words = kShared ? shared : launch.trees.words;
    for (size_t tile = thread.block; tile < tiles(); tile += thread.blocks) {
      const size_t first = tile * kTileSize + thread.index * kPacketSize;
      if (first >= launch.count) return;
      Search searches[kPackets][kPacketSize];
      Packet<T, kPacketSize> values[kPackets];
      TENSOROPS_UNROLL
      for (size_t p = 0; p < kPackets; ++p) {
        values[p] = LoadPacket<kPacketSize>(launch.values, first + p * kStride, launch.count);
      }
      TENSOROPS_UNROLL
      for (size_t p = 0; p < kPackets; ++p) {
        Begin(words, values[p], first + p * kStride, searches[p]);
      }
      for (uint32_t level = 1; level < launch.trees.most_leaves; level *= 2) {
        TENSOROPS_UNROLL
        for (size_t p = 0; p < kPackets; ++p) Descend(words, searches[p]);
      }
      TENSOROPS_UNROLL
      for (size_t p = 0; p < kPackets; ++p) {
        StorePacket(Buckets(searches[p]), launch.buckets, first + p * kStride, launch.count);
      }
    }
  }

 private:
  // From one of a thread's packets to its next.
  static constexpr size_t kStride = kThreadsPerBlock * kPacketSize;

  struct Search {
    int32_t key;
    uint32_t tree;
    uint32_t leaves;
    uint32_t node;
  };

  TENSOROPS_HOST_DEVICE void Begin(const int32_t* words, const Packet<T, kPacketSize>& values,
                                   size_t first, Search* searches) const {
    constexpr uint32_t kHeader = SearchTrees::kHeaderWords;
    const SearchTrees& trees = launch.trees;
    uint32_t column = 0;
    if constexpr (kPerColumn) {
      column = static_cast<uint32_t>((launch.first_column + first) % trees.columns);
    }
    TENSOROPS_UNROLL
    for (size_t i = 0; i < kPacketSize; ++i) {
      searches[i] = {KeyOf(values.elements[i]), kHeader, trees.most_leaves, 1};
      if constexpr (kPerColumn) {
        searches[i].tree = static_cast<uint32_t>(words[kHeader * column]);
        searches[i].leaves = static_cast<uint32_t>(words[kHeader * column + 1]);
        column = column + 1 == trees.columns ? 0 : column + 1;
      }
    }
  }

  static TENSOROPS_HOST_DEVICE void Descend(const int32_t* words, Search* searches) {
    TENSOROPS_UNROLL
    for (size_t i = 0; i < kPacketSize; ++i) {
      Search& search = searches[i];
      if (kPerColumn && search.node >= search.leaves) continue;
      search.node = 2 * search.node + (words[search.tree + search.node] <= search.key ? 1 : 0);
    }
  }

  // The leaf at which a search ends has one boundary to its left for each that the key has passed.
  static TENSOROPS_HOST_DEVICE Packet<int32_t, kPacketSize> Buckets(const Search* searches) {
    Packet<int32_t, kPacketSize> buckets;
    TENSOROPS_UNROLL
    for (size_t i = 0; i < kPacketSize; ++i) {
      buckets.elements[i] = static_cast<int32_t>(searches[i].node - searches[i].leaves);
    }
    return buckets;
  }
};

}  // namespace tensorops::cuda
