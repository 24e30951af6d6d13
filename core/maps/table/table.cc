#include "core/maps/table/table.h"

#include <absl/hash/hash.h>

#include <algorithm>
#include <array>
#include <bit>
#include <random>

#include "core/runtime/thread_pool.h"

namespace tensorops {
namespace {

// Past this much of a row, the processor's own prefetcher follows the reader.
constexpr size_t kMostPrefetchBytes = 10 * kCacheLineBytes;

// How many rows of this size come to at most `bytes`, between 1 and `most`.
size_t RowsIn(size_t bytes, size_t stride, size_t most) {
  return std::clamp<size_t>(bytes / stride, 1, most);
}

// The writer's share of rows for one hold of the lock.
size_t PieceRows(const RowFormat& format) { return RowsIn(64 * kKiB, format.stride, 256); }

uint64_t FoldedProduct(uint64_t left, uint64_t right) {
  const __uint128_t product = static_cast<__uint128_t>(left) * right;
  return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
}

// Ids are nearly always eight bytes, which need no call to memcmp.
[[gnu::always_inline]] inline bool SameKey(std::string_view left, std::string_view right) {
  if (left.size() != sizeof(uint64_t) || right.size() != sizeof(uint64_t)) return left == right;
  return LoadUnaligned<uint64_t>(left.data()) == LoadUnaligned<uint64_t>(right.data());
}

uint64_t RandomSeed() {
  std::random_device entropy;
  return std::uniform_int_distribution<uint64_t>()(entropy);
}

size_t HeapBytes(const CellFormat& cell, std::string_view bytes) {
  return cell.is_blob() ? Blob::HeapBytes(bytes.size()) : 0;
}

// The cells of one piece of an insert. Blobs are made before the lock is taken, and those that they
// replace are freed after it is released.
class StagedCells {
 public:
  StagedCells(const CellFormat& cell, const Column& column, size_t begin, size_t end)
      : cell_(cell), column_(column), begin_(begin) {
    if (!cell.is_blob()) return;
    blobs_.reserve(end - begin);
    for (size_t i = begin; i < end; ++i) blobs_.emplace_back(column[i]);
  }

  void Store(size_t index, char* row, size_t& heap_bytes, size_t& text_bytes) {
    if (!cell_.is_blob()) {
      std::memcpy(row + cell_.offset, column_[index].data(), cell_.width);
      return;
    }
    heap_bytes += HeapBytes(cell_, column_[index]) - HeapBytes(cell_, cell_.view(row));
    text_bytes += column_[index].size() - cell_.view(row).size();
    std::swap(cell_.blob(row), blobs_[index - begin_]);
  }

 private:
  const CellFormat& cell_;
  const Column& column_;
  const size_t begin_;
  std::vector<Blob> blobs_;
};

}  // namespace

Table::Table(RowLayout layout, Quota& memory)
    : format_(layout), seed_(RandomSeed()), memory_(memory) {
  UpdateBytes();
}

// Seeded for each table, so that no set of keys is slow by design or by accident.
inline uint32_t Table::Hash(std::string_view key) const {
  const uint64_t word = key.size() == sizeof(uint64_t)
                            ? LoadUnaligned<uint64_t>(key.data())
                            : absl::HashOf(seed_, absl::string_view(key.data(), key.size()));
  const uint64_t mixed = FoldedProduct(word ^ seed_, 0x9e3779b97f4a7c15);
  return static_cast<uint32_t>(FoldedProduct(mixed, 0xd6e8feb86659fd93));
}

inline RowIndex::Slot& Table::FindSlot(std::string_view key, uint32_t hash) const {
  return index_.Find(hash, [&](uint32_t row) { return SameKey(format_.key.view(Row(row)), key); });
}

template <typename Visitor>
void Table::FindRows(const Column& keys, size_t begin, size_t end, size_t prefetch_bytes,
                     Visitor visit) const {
  if (format_.key.width == sizeof(uint64_t)) {
    FindRowsOf<sizeof(uint64_t)>(keys, begin, end, prefetch_bytes, visit);
  } else {
    FindRowsOf<kVariableWidth>(keys, begin, end, prefetch_bytes, visit);
  }
}

// Each key costs two cache misses, one after the other: its slot, then its row. So three stages run
// kLead keys apart, and by the time a key reaches one, what it needs has arrived. The fewer
// instructions lie between the misses, the more of them the processor keeps in flight.
template <size_t kKeyWidth, typename Visitor>
void Table::FindRowsOf(const Column& keys, size_t begin, size_t end, size_t prefetch_bytes,
                       Visitor visit) const {
  constexpr size_t kLead = 16;
  struct Probe {
    uint32_t hash;
    // The first row with that hash, which is nearly always the key's.
    uint32_t number;
    const char* row;
  };
  std::array<Probe, 4 * kLead> probes;
  const auto key_at = [&, packed = keys.cells().bytes().data()](size_t i) {
    return kKeyWidth == kVariableWidth ? keys[i]
                                       : std::string_view(packed + i * kKeyWidth, kKeyWidth);
  };
  const auto key_in = [&](const char* row) {
    if constexpr (kKeyWidth == kVariableWidth) {
      return format_.key.view(row);
    } else {
      return std::string_view(row, kKeyWidth);
    }
  };
  const auto aim = [&](Probe& probe, const RowIndex::Slot& slot) {
    probe.number = slot.row();
    probe.row = slot.link == 0 ? nullptr : Row(slot.row());
  };
  for (size_t i = begin; i < end + 2 * kLead; ++i) {
    if (i < end) index_.Prefetch(probes[i % probes.size()].hash = Hash(key_at(i)));
    if (i >= begin + kLead && i < end + kLead) {
      Probe& probe = probes[(i - kLead) % probes.size()];
      aim(probe, index_.Find(probe.hash, [](uint32_t) { return true; }));
      if (probe.row != nullptr) {
        for (size_t at = 0; at < prefetch_bytes; at += kCacheLineBytes) {
          __builtin_prefetch(probe.row + at);
        }
        __builtin_prefetch(probe.row + prefetch_bytes - 1);
      }
    }
    if (i >= begin + 2 * kLead) {
      const size_t ready = i - 2 * kLead;
      Probe& probe = probes[ready % probes.size()];
      if (probe.row != nullptr && !SameKey(key_in(probe.row), key_at(ready))) {
        aim(probe, FindSlot(key_at(ready), probe.hash));
      }
      visit(ready, probe.number, probe.row);
    }
  }
}

size_t Table::lookup_grain() const { return RowsIn(512 * kKiB, format_.stride, 1024); }

void Table::Lookup(const Column& keys, size_t begin, size_t end, const LookupOutput& output) const {
  const CellFormat value = format_.value;
  const bool wants_values = output.fixed_values != nullptr || output.variable_values != nullptr;
  const size_t wanted_bytes = wants_values ? format_.stride : format_.key.bytes();
  ReaderLock lock(mutex_);
  FindRows(keys, begin, end, std::min(wanted_bytes, kMostPrefetchBytes),
           [&, output](size_t i, uint32_t, const char* row) {
             output.found[i] = row != nullptr;
             if (row == nullptr) return;
             if (output.fixed_values != nullptr) {
               std::memcpy(output.fixed_values + i * value.width, row + value.offset, value.width);
             } else if (output.variable_values != nullptr) {
               output.variable_values[i] = value.blob(row);
             }
           });
}

void Table::Visit(const Column& keys, size_t begin, size_t end, ValueVisitor visit) const {
  // Few enough that their prefetched lines are all still in the nearest cache.
  std::array<const char*, 32> values;
  size_t count = 0;
  ReaderLock lock(mutex_);
  FindRows(keys, begin, end, std::min(format_.stride, kMostPrefetchBytes),
           [&, offset = format_.value.offset](size_t i, uint32_t, const char* row) {
             values[count++] = row == nullptr ? nullptr : row + offset;
             if (count < values.size() && i + 1 < end) return;
             visit(i + 1 - count, std::span(values).first(count));
             count = 0;
           });
}

void Table::AddGrowth(const Rows& rows, Growth& growth) const {
  FindRows(rows.keys, 0, rows.keys.size(), 1, [&](size_t i, uint32_t number, const char* row) {
    const size_t needed = HeapBytes(format_.value, rows.values[i]);
    if (row == nullptr) {
      ++growth.rows;
      growth.heap_bytes += HeapBytes(format_.key, rows.keys[i]) + needed;
    } else {
      growth.copies_pages |= pages_[number / format_.rows_per_page]->pinned();
      growth.heap_bytes +=
          needed - std::min(needed, HeapBytes(format_.value, format_.value.view(row)));
    }
  });
}

size_t Table::BytesFor(const Growth& growth) const {
  const size_t rows = size() + growth.rows;
  const size_t structure =
      StructureBytes(DivideRoundingUp(rows, format_.rows_per_page), PageCapacityFor(rows),
                     std::max(index_.capacity(), RowIndex::CapacityFor(rows)));
  const size_t structure_now = bytes() - heap_bytes_;
  return structure - std::min(structure, structure_now) + growth.heap_bytes;
}

void Table::Insert(const Rows& rows) {
  const size_t piece = PieceRows(format_);
  for (size_t begin = 0; begin < rows.keys.size(); begin += piece) {
    InsertPiece(rows, begin, std::min(rows.keys.size(), begin + piece));
    ThreadPool::GiveWay();
  }
  UpdateBytes();
}

size_t Table::Erase(const Column& keys) {
  const size_t piece = PieceRows(format_);
  size_t erased = 0;
  for (size_t begin = 0; begin < keys.size(); begin += piece) {
    erased += ErasePiece(keys, begin, std::min(keys.size(), begin + piece));
  }
  Shrink();
  UpdateBytes();
  return erased;
}

TableSnapshot Table::Snapshot() const {
  std::vector<std::shared_ptr<const RowPage>> pins;
  pins.reserve(pages_.size());
  for (const std::shared_ptr<RowPage>& page : pages_) pins.push_back(RowPage::Pin(page));
  return {format_, std::move(pins), size()};
}

// A small table's only page doubles as it fills.
size_t Table::PageCapacityFor(size_t rows) const {
  const size_t now = pages_.empty() ? 0 : pages_[0]->capacity();
  return std::max(now, std::min<size_t>(std::bit_ceil(rows), format_.rows_per_page));
}

void Table::ReserveRows(size_t rows) {
  if (const size_t needed = RowIndex::CapacityFor(rows); needed > index_.capacity()) {
    ResizeIndex(needed);
  }
  const size_t capacity = PageCapacityFor(rows);
  if (!pages_.empty() && pages_[0]->capacity() < capacity) ReplacePage(0, capacity);
  while (pages_.size() * capacity < rows) {
    auto page = std::make_shared<RowPage>(format_, capacity);
    Lock lock(mutex_);
    page_starts_.push_back(page->row(0));
    pages_.push_back(std::move(page));
  }
}

void Table::ResizeIndex(size_t capacity) {
  RowIndex index = index_.Resized(capacity);
  Lock lock(mutex_);
  std::swap(index, index_);
}

void Table::ReplacePage(size_t page, size_t capacity) {
  auto copy = std::make_shared<RowPage>(format_, capacity, pages_[page].get());
  if (pages_[page]->pinned()) pages_[page]->ChargeTo(memory_);
  Lock lock(mutex_);
  page_starts_[page] = copy->row(0);
  std::swap(copy, pages_[page]);
}

void Table::UnpinRows(size_t begin, size_t end) {
  if (begin == end) return;
  const size_t last_page = (end - 1) / format_.rows_per_page;
  for (size_t page = begin / format_.rows_per_page; page <= last_page; ++page) {
    if (pages_[page]->pinned()) ReplacePage(page, pages_[page]->capacity());
  }
}

// Makes the rows of these keys writable and brings them into the cache. Gives how many exist.
size_t Table::PrepareRows(const Column& keys, size_t begin, size_t end) {
  std::vector<size_t> present;
  FindRows(keys, begin, end, 1, [&](size_t, uint32_t number, const char* row) {
    if (row != nullptr) present.push_back(number);
  });
  for (const size_t number : present) UnpinRows(number, number + 1);
  return present.size();
}

void Table::InsertPiece(const Rows& rows, size_t begin, size_t end) {
  size_t count = size();
  const size_t most = count + (end - begin) - PrepareRows(rows.keys, begin, end);
  ReserveRows(most);
  UnpinRows(count, most);
  StagedCells keys(format_.key, rows.keys, begin, end);
  StagedCells values(format_.value, rows.values, begin, end);

  Lock lock(mutex_);
  for (size_t i = begin; i < end; ++i) {
    const uint32_t hash = Hash(rows.keys[i]);
    RowIndex::Slot& slot = FindSlot(rows.keys[i], hash);
    if (slot.link == 0) {
      slot.hash = hash;
      slot.set_row(count++);
      keys.Store(i, Row(slot.row()), heap_bytes_, text_bytes_);
    }
    values.Store(i, Row(slot.row()), heap_bytes_, text_bytes_);
  }
  size_.store(count, std::memory_order_relaxed);
}

size_t Table::ErasePiece(const Column& keys, size_t begin, size_t end) {
  const size_t before = size();
  UnpinRows(before - std::min(before, PrepareRows(keys, begin, end)), before);
  std::vector<Blob> erased;  // Freed after the lock is released.

  Lock lock(mutex_);
  auto count = static_cast<uint32_t>(before);
  for (size_t i = begin; i < end; ++i) {
    RowIndex::Slot& slot = FindSlot(keys[i], Hash(keys[i]));
    if (slot.link == 0) continue;
    const uint32_t hole = slot.row();
    index_.Remove(slot);
    const uint32_t last = --count;
    if (hole != last) {
      const std::string_view moved_key = format_.key.view(Row(last));
      FindSlot(moved_key, Hash(moved_key)).set_row(hole);
    }
    for (const CellFormat& cell : {format_.key, format_.value}) {
      if (cell.is_blob()) {
        heap_bytes_ -= HeapBytes(cell, cell.view(Row(hole)));
        text_bytes_ -= cell.view(Row(hole)).size();
        std::swap(cell.blob(Row(hole)), cell.blob(Row(last)));
        erased.push_back(std::exchange(cell.blob(Row(last)), Blob()));
      } else {
        std::memmove(Row(hole) + cell.offset, Row(last) + cell.offset, cell.width);
      }
    }
  }
  size_.store(count, std::memory_order_relaxed);
  return before - count;
}

void Table::Shrink() {
  while (pages_.size() > DivideRoundingUp(size(), format_.rows_per_page)) {
    const std::shared_ptr<RowPage> spare = pages_.back();
    Lock lock(mutex_);
    pages_.pop_back();
    page_starts_.pop_back();
  }
  // The margin keeps a table that hovers around one size from rehashing again and again.
  if (const size_t roomy = RowIndex::CapacityFor(2 * size()); roomy < index_.capacity()) {
    ResizeIndex(roomy);
  }
}

size_t Table::StructureBytes(size_t pages, size_t page_capacity, size_t index_capacity) const {
  return pages * format_.PageBytes(page_capacity) + index_capacity * sizeof(RowIndex::Slot);
}

void Table::UpdateBytes() {
  bytes_ = StructureBytes(pages_.size(), PageCapacityFor(0), index_.capacity()) + heap_bytes_;
  static_assert(kVariableWidth == 0);
  cell_bytes_ = size() * (format_.key.width + format_.value.width) + text_bytes_;
}

}  // namespace tensorops
