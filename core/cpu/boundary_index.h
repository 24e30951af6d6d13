#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

namespace tensorops::cpu {

// Cuts the keys into slots, in order. Keys below `low` share the first slot and keys above `high`
// the last. The keys from `gap_low` to `gap_high` share one too: they are the many binades around
// zero, which hold next to no boundaries and would otherwise take up most of the slots.
struct SlotMap {
  int32_t low = 0;
  int32_t gap_low = 0;
  int32_t gap_high = 0;
  int32_t high = 0;
  int shift = 0;

  uint32_t SlotOf(int32_t key) const {
    const auto distance = [key](int32_t from, int32_t to) {
      return static_cast<uint32_t>(std::clamp(key, from, to)) - static_cast<uint32_t>(from);
    };
    return (distance(low, high) - distance(gap_low, gap_high)) >> shift;
  }
};

// Boundaries laid out for searching. It views the storage that it was built in, and may be searched
// any number of times, from any thread.
struct BoundaryIndex {
  // With no more boundaries than this, comparing with all of them beats any search.
  static constexpr size_t kMostToScan = 40;
  // The keys are followed by this many that exceed every value's, so a vector can load past them.
  static constexpr size_t kPadding = 16;

  // How much storage Build needs. `values` is how many will be searched: it sizes the table, so
  // that building never outweighs searching, and has no effect on results.
  static size_t StorageWords(size_t boundaries, size_t values);

  // `storage` starts with the keys of the `boundaries`, fewer than 2^31, which EncodeBoundaries has
  // written and accepted.
  static BoundaryIndex Build(size_t boundaries, size_t values, std::span<int32_t> storage);

  std::span<const int32_t> keys;
  // The bucket of a key lies from `start` to `start + window`, both included, where `start` is
  // starts[slots.SlotOf(key)], or zero if there is no table.
  std::span<const int32_t> starts = {};
  size_t window = 0;
  SlotMap slots = {};
};

}  // namespace tensorops::cpu
