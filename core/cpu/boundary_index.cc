#include "core/cpu/boundary_index.h"

#include <limits>

namespace tensorops::cpu {
namespace {

constexpr size_t kSlotsPerBoundary = 8;
constexpr size_t kMostSlots = size_t{1} << 18;

// How many boundaries may lie beyond each end of the slots, and on each side of zero within the
// gap. One vector comparison absorbs them, and a stray one such as -inf then costs no resolution.
constexpr size_t kOutliers = 3;

size_t SlotCount(size_t boundaries, size_t values) {
  if (boundaries <= BoundaryIndex::kMostToScan || values < 2 * boundaries) return 0;
  return std::min({boundaries * kSlotsPerBoundary, values / 4, kMostSlots});
}

// The finest map that needs at most `slot_count` slots.
SlotMap FitSlots(std::span<const int32_t> keys, size_t slot_count) {
  const std::span inner = keys.subspan(kOutliers, keys.size() - 2 * kOutliers);
  const size_t zero = std::lower_bound(inner.begin(), inner.end(), 0) - inner.begin();
  SlotMap slots = {.low = inner.front(),
                   .gap_low = inner[zero - std::min(zero, kOutliers)],
                   .gap_high = inner[std::min(zero + kOutliers, inner.size()) - 1],
                   .high = inner.back()};
  while (slots.SlotOf(slots.high) >= slot_count) ++slots.shift;
  return slots;
}

void AddTable(BoundaryIndex& index, std::span<int32_t> storage) {
  const SlotMap slots = FitSlots(index.keys, storage.size());
  const std::span starts = storage.first(slots.SlotOf(slots.high) + 1);

  // First each slot holds the position after its last key, or zero if it has none.
  std::fill(starts.begin(), starts.end(), 0);
  int32_t position = 0;
  for (const int32_t key : index.keys) starts[slots.SlotOf(key)] = ++position;

  int32_t start = 0;
  int32_t window = 0;
  for (int32_t& slot : starts) {
    const int32_t end = std::max(start, slot);
    window = std::max(window, end - start);
    slot = start;
    start = end;
  }
  // Every search spans the fullest slot's window, which must not run off the end.
  for (int32_t& slot : starts) slot = std::min(slot, position - window);

  index.starts = starts;
  index.window = window;
  index.slots = slots;
}

}  // namespace

size_t BoundaryIndex::StorageWords(size_t boundaries, size_t values) {
  return boundaries + kPadding + SlotCount(boundaries, values);
}

BoundaryIndex BoundaryIndex::Build(size_t boundaries, size_t values, std::span<int32_t> storage) {
  std::fill_n(&storage[boundaries], kPadding, std::numeric_limits<int32_t>::max());
  BoundaryIndex index = {.keys = storage.first(boundaries), .window = boundaries};
  if (const size_t slot_count = SlotCount(boundaries, values); slot_count != 0) {
    AddTable(index, storage.subspan(boundaries + kPadding, slot_count));
  }
  return index;
}

}  // namespace tensorops::cpu
