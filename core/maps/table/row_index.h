#pragma once

#include <cstddef>
#include <cstdint>

#include "core/base/memory.h"

namespace tensorops {

// A flat hash index from 32-bit key hashes to row numbers, with linear probing. It holds no keys:
// callers confirm a match against the row. A slot's home rises with its hash, so a resize reads and
// writes in order and needs no key either. Not thread-safe.
class RowIndex {
 public:
  struct Slot {
    uint32_t hash;
    // The row number plus one; zero in a free slot.
    uint32_t link;

    uint32_t row() const { return link - 1; }
    void set_row(size_t row) { link = static_cast<uint32_t>(row + 1); }
  };

  static constexpr size_t kMaxRows = 2'000'000'000;

  // Steps of 1.5 keep the load between a half and three quarters: 11 to 16 bytes a row. The step
  // just below a huge page is left out.
  static size_t CapacityFor(size_t rows);

  explicit RowIndex(size_t capacity = CapacityFor(0))
      : memory_(capacity * sizeof(Slot)), capacity_(capacity) {}

  size_t capacity() const { return capacity_; }
  RowIndex Resized(size_t capacity) const;

  // GCC drops a call that it has not inlined, as having no effect.
  [[gnu::always_inline]] void Prefetch(uint32_t hash) const {
    __builtin_prefetch(&slots()[Home(hash)]);
  }

  // The slot with this hash whose row satisfies `matches`; else the free slot where it would go.
  template <typename Matches>
  Slot& Find(uint32_t hash, Matches matches) const {
    for (size_t position = Home(hash);; position = After(position)) {
      Slot& slot = slots()[position];
      if (slot.link == 0 || (slot.hash == hash && matches(slot.row()))) return slot;
    }
  }

  // May move other slots.
  void Remove(Slot& slot);

 private:
  Slot* slots() const { return reinterpret_cast<Slot*>(memory_.data()); }
  size_t Home(uint32_t hash) const { return hash * capacity_ >> 32; }
  size_t After(size_t position) const { return position + 1 == capacity_ ? 0 : position + 1; }

  Pages memory_;
  size_t capacity_;
};

}  // namespace tensorops
