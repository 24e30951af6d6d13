#include "core/cpu/boundary_index.h"

#include <limits>

#include "core/cpu/float_keys.h"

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

std::optional<size_t> FindMisplacedBoundary(std::span<const float> boundaries) {
  if (boundaries.empty()) return std::nullopt;
  const auto is_nan = [&](size_t i) {
    const int32_t key = BoundaryKey(boundaries[i]);
    return key > kInfinityBits || key < ~kInfinityBits;
  };
  const auto descends = [&](size_t i) {
    return BoundaryKey(boundaries[i]) < BoundaryKey(boundaries[i - 1]);
  };
  // Without an early exit this pass vectorises. If the keys ascend, a NaN can only be at an end.
  int descents = 0;
  for (size_t i = 1; i < boundaries.size(); ++i) descents |= static_cast<int>(descends(i));
  if (descents == 0 && !is_nan(0) && !is_nan(boundaries.size() - 1)) return std::nullopt;

  size_t position = 0;
  while (!is_nan(position) && (position == 0 || !descends(position))) ++position;
  return position;
}

size_t BoundaryIndex::StorageWords(size_t boundaries, size_t values) {
  return boundaries + kPadding + SlotCount(boundaries, values);
}

BoundaryIndex BoundaryIndex::Build(std::span<const float> boundaries, size_t values,
                                   std::span<int32_t> storage) {
  const size_t count = boundaries.size();
  for (size_t i = 0; i < count; ++i) storage[i] = BoundaryKey(boundaries[i]);
  std::fill_n(&storage[count], kPadding, std::numeric_limits<int32_t>::max());

  BoundaryIndex index = {.keys = storage.first(count), .window = count};
  if (const size_t slot_count = SlotCount(count, values); slot_count != 0) {
    AddTable(index, storage.subspan(count + kPadding, slot_count));
  }
  return index;
}

}  // namespace tensorops::cpu
