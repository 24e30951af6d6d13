#include "core/maps/table/row_index.h"

#include "core/runtime/thread_pool.h"

namespace tensorops {

size_t RowIndex::CapacityFor(size_t rows) {
  // An index just too small for a huge page would cost each lookup a page walk as well.
  const auto is_awkward = [](size_t slots) {
    return slots * sizeof(Slot) > kHugePageBytes / 2 && slots * sizeof(Slot) < kHugePageBytes;
  };
  size_t capacity = 16;
  while (rows > capacity / 4 * 3 || is_awkward(capacity)) capacity += capacity / 2;
  return capacity;
}

RowIndex RowIndex::Resized(size_t capacity) const {
  RowIndex resized(capacity);
  for (size_t position = 0; position < capacity_; ++position) {
    if (position % 16384 == 0) ThreadPool::GiveWay();
    const Slot& slot = slots()[position];
    if (slot.link != 0) resized.Find(slot.hash, [](uint32_t) { return false; }) = slot;
  }
  return resized;
}

// Closes the gap by moving back each later slot that probed past it, so there are no tombstones.
void RowIndex::Remove(Slot& slot) {
  const auto distance = [&](size_t from, size_t to) {
    return to >= from ? to - from : to + capacity_ - from;
  };
  auto gap = static_cast<size_t>(&slot - slots());
  for (size_t position = After(gap); slots()[position].link != 0; position = After(position)) {
    if (distance(Home(slots()[position].hash), position) >= distance(gap, position)) {
      slots()[gap] = slots()[position];
      gap = position;
    }
  }
  slots()[gap] = {};
}

}  // namespace tensorops
