#include "core/maps/table/table.h"

#include <absl/hash/hash.h>

#include <algorithm>
#include <array>
#include <bit>
#include <limits>

#include "core/cpu/row_prefetch.h"
#include "core/runtime/thread_pool.h"
#include "core/tensor/builder.h"

namespace tensorops {
namespace {

constexpr size_t kMostValuesShown = RowIndex::kBatch;

// How many rows of this size come to at most `bytes`, between 1 and `most`.
size_t RowsIn(size_t bytes, size_t row_bytes, size_t most) {
  return std::clamp<size_t>(bytes / row_bytes, 1, most);
}

// The writer's share of rows for one hold of the lock.
size_t PieceRows(const RowFormat& format) { return RowsIn(64 * kKiB, format.row_bytes(), 256); }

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

  void Store(size_t index, char* target, size_t& heap_bytes, size_t& text_bytes) {
    if (!cell_.is_blob()) {
      std::memcpy(target, column_[index].data(), cell_.width);
      return;
    }
    heap_bytes += HeapBytes(cell_, column_[index]) - HeapBytes(cell_, cell_.view(target));
    text_bytes += column_[index].size() - cell_.view(target).size();
    std::swap(CellFormat::blob(target), blobs_[index - begin_]);
  }

 private:
  const CellFormat& cell_;
  const Column& column_;
  const size_t begin_;
  std::vector<Blob> blobs_;
};

}  // namespace

Table::Table(RowLayout layout, Quota& memory)
    : format_(layout),
      page_reciprocal_(std::numeric_limits<uint64_t>::max() / format_.rows_per_page),
      seed_(NewId()),
      memory_(memory),
      index_(NewId()) {
  UpdateBytes();
}

inline uint64_t Table::Word(std::string_view key) const {
  if (format_.key.width == sizeof(uint64_t)) return LoadUnaligned<uint64_t>(key.data());
  if (format_.key.width == sizeof(uint32_t)) return LoadUnaligned<uint32_t>(key.data());
  if (!keys_are_words()) {
    return absl::HashOf(seed_, absl::string_view(key.data(), key.size())) | uint64_t{1} << 63;
  }
  uint64_t word = 0;
  std::memcpy(&word, key.data(), key.size());
  return word;
}

// At least Word(key), without hashing.
inline uint64_t Table::WordBound(std::string_view key) const {
  return keys_are_words() ? Word(key) : std::numeric_limits<uint64_t>::max();
}

// The product falls just short of link / rows_per_page, so its whole part is that of the row's.
inline size_t Table::PageOf(uint32_t link) const {
  return static_cast<size_t>(static_cast<__uint128_t>(page_reciprocal_) * link >> 64);
}

inline char* Table::Cell(char* PageCells::*part, size_t cell_bytes, uint32_t link) const {
  const size_t page = PageOf(link);
  return page_cells_[page].*part + (link - 1 - page * format_.rows_per_page) * cell_bytes;
}

inline uint32_t Table::FindLink(std::string_view key, uint64_t word) const {
  return index_.Find(
      word, [&](uint32_t link) { return keys_are_words() || format_.key.view(Key(link)) == key; });
}

std::span<const uint64_t> Table::Words(const Column& keys, size_t first,
                                       std::span<uint64_t> buffer) const {
  const char* const start = keys[first].data();
  if (format_.key.width == sizeof(uint64_t) &&
      reinterpret_cast<uintptr_t>(start) % alignof(uint64_t) == 0) {
    return {reinterpret_cast<const uint64_t*>(start), buffer.size()};
  }
  for (size_t i = 0; i < buffer.size(); ++i) buffer[i] = Word(keys[first + i]);
  return buffer;
}

// Each pass is a short loop of independent cache misses, so the processor has many under way.
void Table::FindLinks(const Column& keys, size_t first, std::span<uint32_t> links) const {
  std::array<uint64_t, RowIndex::kBatch> buffer;
  const std::span<const uint64_t> words = Words(keys, first, std::span(buffer).first(links.size()));
  index_.FindAll(words, links.data());
  if (keys_are_words()) return;
  // A few keys cannot hide one wait behind another, so their values are fetched along with them.
  const size_t early_bytes = links.size() > 32 ? 0 : std::min(format_.value.bytes(), kKiB);
  // A hash gives only a guess, which must be made a row's link and compared with that row's key.
  for (const auto last = static_cast<uint32_t>(size()); uint32_t & link : links) {
    if (link == 0) continue;
    link = std::min(link, last);
    __builtin_prefetch(Key(link));
    for (size_t at = 0; at < early_bytes; at += kCacheLineBytes) {
      __builtin_prefetch(Value(link) + at);
    }
  }
  for (size_t i = 0; i < links.size(); ++i) {
    const std::string_view key = keys[first + i];
    if (links[i] != 0 && format_.key.view(Key(links[i])) != key) links[i] = FindLink(key, words[i]);
  }
}

template <typename Visitor>
void Table::ForEachLink(const Column& keys, size_t begin, size_t end, Visitor visit) const {
  std::array<uint32_t, RowIndex::kBatch> links;
  for (size_t first = begin; first < end; first += links.size()) {
    const size_t count = std::min(links.size(), end - first);
    FindLinks(keys, first, std::span(links).first(count));
    for (size_t i = 0; i < count; ++i) visit(first + i, links[i]);
  }
}

size_t Table::lookup_grain() const {
  return RowsIn(512 * kKiB, format_.row_bytes(), kMostValuesShown);
}

void Table::Lookup(const Column& keys, size_t begin, size_t end, const LookupOutput& output) const {
  if (output.fixed_values == nullptr && output.variable_values == nullptr) {
    ReaderLock lock(mutex_);
    ForEachLink(keys, begin, end, [&](size_t i, uint32_t link) { output.found[i] = link != 0; });
    return;
  }
  Visit(keys, begin, end, [&](size_t first, std::span<const char* const> values) {
    const size_t bytes = format_.value.bytes();
    const cpu::RowPrefetcher prefetcher(values, bytes);
    for (size_t i = 0; i < values.size(); ++i) {
      prefetcher.AheadOf(i);
      output.found[first + i] = values[i] != nullptr;
      if (values[i] == nullptr) continue;
      if (output.fixed_values != nullptr) {
        std::memcpy(output.fixed_values + (first + i) * bytes, values[i], bytes);
      } else {
        output.variable_values[first + i] = CellFormat::blob(values[i]);
      }
    }
  });
}

void Table::Visit(const Column& keys, size_t begin, size_t end, ValueVisitor visit) const {
  std::array<const char*, kMostValuesShown> values;
  ReaderLock lock(mutex_);
  // As Value(), from copies of the members, which the compiler would read again after each store.
  const auto locate = [pages = page_cells_.data(), reciprocal = page_reciprocal_,
                       per_page = format_.rows_per_page, bytes = format_.value.bytes(),
                       rows = size()](uint64_t row) -> const char* {
    if (row >= rows) return nullptr;
    const auto page = static_cast<size_t>(static_cast<__uint128_t>(reciprocal) * (row + 1) >> 64);
    return pages[page].values + (row - page * per_page) * bytes;
  };
  for (size_t first = begin; first < end; first += values.size()) {
    const size_t count = std::min(values.size(), end - first);
    // Keys have just come from another core or process, and are too few for the processor's own
    // prefetcher to get going.
    if (keys_are_words()) {
      const char* const bytes = keys[first].data();
      for (size_t at = 0; at < count * keys.width(); at += kCacheLineBytes) {
        __builtin_prefetch(bytes + at);
      }
    }
    if (keys_are_words() && index_.is_identity()) {
      std::array<uint64_t, kMostValuesShown> buffer;
      const std::span<const uint64_t> rows = Words(keys, first, std::span(buffer).first(count));
      std::transform(rows.begin(), rows.end(), values.begin(), locate);
    } else {
      std::array<uint32_t, kMostValuesShown> links;
      FindLinks(keys, first, std::span(links).first(count));
      for (size_t i = 0; i < count; ++i) values[i] = locate(uint64_t{links[i]} - 1);
    }
    visit(first, std::span(values).first(count));
  }
}

void Table::AddGrowth(const Rows& rows, Growth& growth) const {
  ForEachLink(rows.keys, 0, rows.keys.size(), [&](size_t i, uint32_t link) {
    const size_t needed = HeapBytes(format_.value, rows.values[i]);
    if (link == 0) {
      ++growth.rows;
      growth.heap_bytes += HeapBytes(format_.key, rows.keys[i]) + needed;
      growth.largest_word = std::max(growth.largest_word, WordBound(rows.keys[i]));
    } else {
      growth.copies_pages |= pages_[PageOf(link)]->pinned();
      AddIfShared(PageOf(link), growth);
      growth.heap_bytes +=
          needed - std::min(needed, HeapBytes(format_.value, format_.value.view(Value(link))));
    }
  });
  const bool last_page_is_full = size() == pages_.size() * format_.rows_per_page;
  if (growth.rows != 0 && !last_page_is_full) AddIfShared(pages_.size() - 1, growth);
}

// An erase writes to the row's page, and to those of the last rows, which fill the holes.
void Table::AddErases(const Column& keys, Growth& growth) const {
  if (shared_pages_ == 0) return;
  ForEachLink(keys, 0, keys.size(), [&](size_t, uint32_t link) {
    if (link == 0) return;
    AddIfShared(PageOf(link), growth);
    if (growth.erased_rows == size()) return;
    AddIfShared(PageOf(static_cast<uint32_t>(size() - growth.erased_rows++)), growth);
  });
}

size_t Table::BytesFor(const Growth& growth) const {
  const size_t rows = size() + growth.rows;
  const size_t index_bytes = index_.HasCapacity(rows, growth.largest_word)
                                 ? index_.bytes()
                                 : std::max(index_.bytes(), RowIndex::MostBytes(rows));
  const size_t structure = StructureBytes(DivideRoundingUp(rows, format_.rows_per_page),
                                          PageCapacityFor(rows), index_bytes);
  const size_t structure_now = bytes() - heap_bytes_;
  return structure - std::min(structure, structure_now) + growth.heap_bytes +
         growth.shared_pages.size() * PageBytes();
}

void Table::Insert(const Rows& rows) {
  const size_t piece = PieceRows(format_);
  for (size_t begin = 0; begin < rows.keys.size(); begin += piece) {
    InsertPiece(rows, begin, std::min(rows.keys.size(), begin + piece));
    if (begin + piece < rows.keys.size()) ThreadPool::GiveWay();
  }
  UpdateBytes();
}

size_t Table::Erase(const Column& keys) {
  const size_t piece = PieceRows(format_);
  size_t erased = 0;
  for (size_t begin = 0; begin < keys.size(); begin += piece) {
    erased += ErasePiece(keys, begin, std::min(keys.size(), begin + piece));
  }
  Tidy();
  return erased;
}

void Table::PrepareChange(const Column& erases, const Column& inserts) {
  const size_t erased = std::min(size(), PrepareRows(erases, 0, erases.size()));
  // Rows that are erased and inserted again take no more space than they had.
  const size_t most = size() + inserts.size() - PrepareRows(inserts, 0, inserts.size());
  uint64_t largest_word = 0;
  for (size_t i = 0; most != size() && i < inserts.size(); ++i) {
    largest_word = std::max(largest_word, WordBound(inserts[i]));
  }
  ReserveRows(most, largest_word);
  MakeWritable(size() - erased, most);
}

size_t Table::Change(const Column& erases, const Rows& inserts) {
  const size_t piece = PieceRows(format_);
  size_t erased = 0;
  for (size_t begin = 0; begin < erases.size(); begin += piece) {
    erased += ErasePiece(erases, begin, std::min(erases.size(), begin + piece));
  }
  for (size_t begin = 0; begin < inserts.keys.size(); begin += piece) {
    InsertPiece(inserts, begin, std::min(inserts.keys.size(), begin + piece));
  }
  return erased;
}

void Table::PutInKeyOrder() {
  if (index_.is_hashed() || index_.is_identity() || format_.value.is_blob()) return;
  if (shared_pages_ != 0) return;
  const auto rows = static_cast<uint32_t>(size());
  const auto link_of = [&](uint64_t word) {
    return index_.Find(word, [](uint32_t) { return true; });
  };
  for (uint64_t word = 0; word < rows; ++word) {
    if (link_of(word) == 0) return;
  }
  constexpr uint32_t kLead = 16;
  const size_t value_bytes = format_.value.bytes();
  std::vector<char> spare(std::max(value_bytes, format_.key.bytes()));
  const auto swap = [&](char* left, char* right, size_t bytes) {
    std::memcpy(spare.data(), left, bytes);
    std::memcpy(left, right, bytes);
    std::memcpy(right, spare.data(), bytes);
  };
  for (uint32_t word = 0; word < rows; ++word) {
    if (word % 256 == 255) ThreadPool::GiveWay();
    if (rows - word > kLead) {
      const uint32_t coming = link_of(word + kLead);
      __builtin_prefetch(Key(coming));
      for (size_t at = 0; at < std::min(value_bytes, kKiB); at += kCacheLineBytes) {
        __builtin_prefetch(Value(coming) + at);
      }
    }
    const uint32_t home = word + 1;
    const uint32_t away = link_of(word);
    if (away == home) continue;
    const uint64_t displaced = Word(format_.key.view(Key(home)));
    swap(Key(home), Key(away), format_.key.bytes());
    swap(Value(home), Value(away), value_bytes);
    index_.Remove(word, away);
    index_.Remove(displaced, home);
    index_.Add(word, home);
    index_.Add(displaced, away);
  }
}

Column Table::KeysWhere(size_t begin, size_t end,
                        absl::FunctionRef<bool(std::string_view value)> wanted) const {
  std::vector<std::string_view> keys;
  for (auto link = static_cast<uint32_t>(begin + 1); link <= end; ++link) {
    if (wanted(format_.value.view(Value(link)))) keys.push_back(format_.key.view(Key(link)));
  }
  if (format_.key.is_blob()) return {Tensor::Vector<std::string_view>(keys), kVariableWidth};
  const size_t bytes = keys.size() * format_.key.width;
  TensorBuilder cells(DType::kUint8, {static_cast<int64_t>(bytes)}, bytes);
  char* next = cells.data();
  for (const std::string_view key : keys) next = std::copy(key.begin(), key.end(), next);
  return {std::move(cells).Finish(), format_.key.width};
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

void Table::ReserveRows(size_t rows, uint64_t largest_word) {
  if (!index_.HasCapacity(rows, largest_word)) ReplaceIndex(index_.Grown(rows, largest_word));
  const size_t capacity = PageCapacityFor(rows);
  if (!pages_.empty() && pages_[0]->capacity() < capacity) ReplacePage(0, capacity);
  while (pages_.size() * capacity < rows) {
    auto page = std::make_shared<RowPage>(format_, capacity);
    Lock lock(mutex_);
    page_cells_.push_back({page->key(0), page->value(0)});
    pages_.push_back(std::move(page));
  }
}

// The old index is freed after the lock is released.
void Table::ReplaceIndex(RowIndex index) {
  Lock lock(mutex_);
  std::swap(index, index_);
}

void Table::ReplacePage(size_t page, size_t capacity) {
  auto copy = std::make_shared<RowPage>(format_, capacity, pages_[page].get());
  if (pages_[page]->shared()) {
    --shared_pages_;
  } else if (pages_[page]->pinned()) {
    pages_[page]->ChargeTo(memory_);
  }
  Lock lock(mutex_);
  page_cells_[page] = {copy->key(0), copy->value(0)};
  std::swap(copy, pages_[page]);
}

void Table::MakeWritable(size_t begin, size_t end) {
  if (begin == end) return;
  const size_t last_page = (end - 1) / format_.rows_per_page;
  for (size_t page = begin / format_.rows_per_page; page <= last_page; ++page) {
    const RowPage& old = *pages_[page];
    if (old.pinned() || old.shared()) ReplacePage(page, old.capacity());
  }
}

// Makes the rows of these keys writable, and brings them into the cache if they are few enough to
// stay there. Gives how many exist.
size_t Table::PrepareRows(const Column& keys, size_t begin, size_t end) {
  std::vector<uint32_t> present;
  ForEachLink(keys, begin, end, [&](size_t, uint32_t link) {
    if (link != 0) present.push_back(link);
  });
  const bool is_one_piece = end - begin <= PieceRows(format_);
  for (const uint32_t link : present) {
    MakeWritable(link - 1, link);
    if (!is_one_piece) continue;
    __builtin_prefetch(Key(link), /*rw=*/1, /*locality=*/2);
    const char* const value = Value(link);
    for (size_t at = 0; at < std::min(format_.value.bytes(), kKiB); at += kCacheLineBytes) {
      __builtin_prefetch(value + at, /*rw=*/1, /*locality=*/2);
    }
  }
  return present.size();
}

void Table::InsertPiece(const Rows& rows, size_t begin, size_t end) {
  auto count = static_cast<uint32_t>(size());
  const size_t most = count + (end - begin) - PrepareRows(rows.keys, begin, end);
  uint64_t largest_word = 0;
  for (size_t i = begin; most != count && i < end; ++i) {
    largest_word = std::max(largest_word, WordBound(rows.keys[i]));
  }
  ReserveRows(most, largest_word);
  MakeWritable(count, most);
  StagedCells keys(format_.key, rows.keys, begin, end);
  StagedCells values(format_.value, rows.values, begin, end);
  for (size_t i = begin; format_.value.is_blob() && i < end; ++i) {
    if (rows.values[i].size() > largest_value_bytes()) largest_value_bytes_ = rows.values[i].size();
  }

  Lock lock(mutex_);
  for (size_t i = begin; i < end; ++i) {
    const uint64_t word = Word(rows.keys[i]);
    uint32_t link = FindLink(rows.keys[i], word);
    if (link == 0) {
      link = ++count;
      index_.Add(word, link);
      keys.Store(i, Key(link), heap_bytes_, text_bytes_);
    }
    values.Store(i, Value(link), heap_bytes_, text_bytes_);
  }
  size_.store(count, std::memory_order_relaxed);
}

size_t Table::ErasePiece(const Column& keys, size_t begin, size_t end) {
  const size_t before = size();
  const size_t kept = before - std::min(before, PrepareRows(keys, begin, end));
  MakeWritable(kept, before);
  // The last rows will fill the holes, which changes their places in the index.
  for (size_t link = before; link > kept; --link) {
    index_.Prefetch(Word(format_.key.view(Key(static_cast<uint32_t>(link)))));
  }
  std::vector<Blob> erased;  // Freed after the lock is released.
  const auto fill_hole = [&](const CellFormat& cell, char* hole, char* last) {
    if (!cell.is_blob()) {
      std::memmove(hole, last, cell.width);
      return;
    }
    heap_bytes_ -= HeapBytes(cell, cell.view(hole));
    text_bytes_ -= cell.view(hole).size();
    std::swap(CellFormat::blob(hole), CellFormat::blob(last));
    erased.push_back(std::exchange(CellFormat::blob(last), Blob()));
  };

  Lock lock(mutex_);
  auto count = static_cast<uint32_t>(before);
  for (size_t i = begin; i < end; ++i) {
    const uint64_t word = Word(keys[i]);
    const uint32_t hole = FindLink(keys[i], word);
    if (hole == 0) continue;
    index_.Remove(word, hole);
    const uint32_t last = count--;
    if (hole != last) {
      const uint64_t moved = Word(format_.key.view(Key(last)));
      index_.Remove(moved, last);
      index_.Add(moved, hole);
    }
    fill_hole(format_.key, Key(hole), Key(last));
    fill_hole(format_.value, Value(hole), Value(last));
  }
  size_.store(count, std::memory_order_relaxed);
  return before - count;
}

void Table::Tidy() {
  while (pages_.size() > DivideRoundingUp(size(), format_.rows_per_page)) {
    const std::shared_ptr<RowPage> spare = pages_.back();
    if (spare->shared()) --shared_pages_;
    Lock lock(mutex_);
    pages_.pop_back();
    page_cells_.pop_back();
  }
  if (std::optional<RowIndex> smaller = index_.Shrunk()) ReplaceIndex(*std::move(smaller));
  UpdateBytes();
}

size_t Table::StructureBytes(size_t pages, size_t page_capacity, size_t index_bytes) const {
  return pages * format_.PageBytes(page_capacity) + index_bytes;
}

void Table::UpdateBytes() {
  bytes_ = StructureBytes(pages_.size(), PageCapacityFor(0), index_.bytes()) + heap_bytes_;
  static_assert(kVariableWidth == 0);
  cell_bytes_ = size() * (format_.key.width + format_.value.width) + text_bytes_;
}

}  // namespace tensorops
