#pragma once

#include <atomic>
#include <memory>
#include <set>
#include <span>
#include <vector>

#include "core/base/mutex.h"
#include "core/maps/map.h"
#include "core/maps/table/row_index.h"
#include "core/maps/table/row_page.h"
#include "core/maps/table/table_snapshot.h"

namespace tensorops {

// A table of packed rows, for many readers and one writer at a time.
//
// Rows are dense: erasing one moves the last into its place. The writer does what is slow (finding
// rows, indexing, allocating, copying and freeing pages) without the lock, since nobody else
// changes the table, and takes the lock only to change a few rows or to swap a pointer.
class Table {
 public:
  // What erasing and inserting some rows would add.
  struct Growth {
    size_t rows = 0;
    size_t heap_bytes = 0;
    uint64_t largest_word = 0;
    // Whether a row to overwrite lies in a page that a snapshot has pinned.
    bool copies_pages = false;
    // The pages that would have to be copied because another table holds them too.
    std::set<size_t> shared_pages = {};
    size_t erased_rows = 0;
  };

  // `memory` is charged for shared pages, and for those that snapshots keep after the table has
  // replaced them. Charging it for unshared_bytes() is left to the owner.
  Table(RowLayout layout, Quota& memory);

  // For any thread.
  size_t size() const { return size_.load(std::memory_order_relaxed); }
  size_t bytes() const { return bytes_.load(std::memory_order_relaxed); }
  // The length of all keys and values together.
  size_t cell_bytes() const { return cell_bytes_.load(std::memory_order_relaxed); }
  // The longest value that it has ever held.
  size_t largest_value_bytes() const {
    return largest_value_bytes_.load(std::memory_order_relaxed);
  }
  void Lookup(const Column& keys, size_t begin, size_t end, const LookupOutput& output) const;
  // The values are located but not read, so prefetching them is up to the visitor.
  void Visit(const Column& keys, size_t begin, size_t end, ValueVisitor visit) const;
  // How many keys are worth one Lookup or Visit: it holds off the writer for tens of microseconds.
  size_t lookup_grain() const;

  // For the writer.
  size_t unshared_bytes() const { return bytes() - shared_pages_ * PageBytes(); }
  void AddGrowth(const Rows& rows, Growth& growth) const;
  void AddErases(const Column& keys, Growth& growth) const;
  // At least what the memory in use would rise by.
  size_t BytesFor(const Growth& growth) const;
  void Insert(const Rows& rows);
  // Gives the number of keys that were there.
  size_t Erase(const Column& keys);
  // An Erase and then an Insert, in three steps of which the middle one is as short as can be. The
  // others allocate, copy and free, and change nothing that a reader sees. No snapshot may come
  // between the first two.
  void PrepareChange(const Column& erases, const Column& inserts);
  // Gives the number of keys that it erased.
  size_t Change(const Column& erases, const Rows& inserts);
  void Tidy();

  // If the keys are 0 to n - 1, moves each row to that number, so that lookups need no index. Only
  // for a table that has no readers or snapshots yet. One with shared pages stays as it is.
  void PutInKeyOrder();

  // Tables of one layout and quota can share pages, each of which is copied by whichever table
  // writes to it. These two are for a table that has no readers or snapshots yet, and the caller
  // must be the other table's writer.
  // Makes this table, which is empty, a copy of `source` that takes source.BytesBesidePages().
  void ShareRowsOf(Table& source);
  // Trades each page for that of `other` with the same number, if their contents are equal.
  void ShareEqualPages(Table& other);
  size_t BytesBesidePages() const { return bytes() - pages_.size() * PageBytes(); }

  // The keys of the rows [begin, end) whose values satisfy `wanted`. An erase only ever moves a row
  // to a lower number, so a walk from the last row to the first misses none.
  Column KeysWhere(size_t begin, size_t end,
                   absl::FunctionRef<bool(std::string_view value)> wanted) const;

  // For any thread, while no Insert or Erase runs.
  TableSnapshot Snapshot() const;

 private:
  struct PageCells {
    char* keys;
    char* values;
  };

  // The index knows a key of up to eight bytes as a number, and any other by its hash.
  bool keys_are_words() const { return !format_.key.is_blob() && format_.key.width <= 8; }
  uint64_t Word(std::string_view key) const;
  uint64_t WordBound(std::string_view key) const;

  // Rows go by their links, as in RowIndex.
  size_t PageOf(uint32_t link) const;
  char* Cell(char* PageCells::*part, size_t cell_bytes, uint32_t link) const;
  char* Key(uint32_t link) const { return Cell(&PageCells::keys, format_.key.bytes(), link); }
  char* Value(uint32_t link) const { return Cell(&PageCells::values, format_.value.bytes(), link); }

  uint32_t FindLink(std::string_view key, uint64_t word) const;
  // Of as many keys from `first` on as `buffer` holds: in there, or where the keys lie.
  std::span<const uint64_t> Words(const Column& keys, size_t first,
                                  std::span<uint64_t> buffer) const;
  // For up to RowIndex::kBatch keys from `first` on.
  void FindLinks(const Column& keys, size_t first, std::span<uint32_t> links) const;
  // Calls `visit(i, link)` for each i in [begin, end). It must not change the table.
  template <typename Visitor>
  void ForEachLink(const Column& keys, size_t begin, size_t end, Visitor visit) const;

  size_t PageCapacityFor(size_t rows) const;
  size_t PageBytes() const { return format_.PageBytes(PageCapacityFor(0)); }
  std::shared_ptr<RowPage> SharePage(size_t page);
  void AddIfShared(size_t page, Growth& growth) const;
  void ReserveRows(size_t rows, uint64_t largest_word);
  void ReplaceIndex(RowIndex index);
  void ReplacePage(size_t page, size_t capacity);
  void MakeWritable(size_t begin, size_t end);
  size_t PrepareRows(const Column& keys, size_t begin, size_t end);
  void InsertPiece(const Rows& rows, size_t begin, size_t end);
  size_t ErasePiece(const Column& keys, size_t begin, size_t end);
  size_t StructureBytes(size_t pages, size_t page_capacity, size_t index_bytes) const;
  void UpdateBytes();

  const RowFormat format_;
  // 2^64 / rows_per_page, rounded down, which turns a division into a multiplication.
  const uint64_t page_reciprocal_;
  uint64_t seed_;
  Quota& memory_;

  // Readers hold the lock; the writer reads these freely and holds it to change them.
  mutable SharedMutex mutex_;
  RowIndex index_;
  // All are full-sized, unless there is just one.
  std::vector<std::shared_ptr<RowPage>> pages_;
  // Their memory, so that finding a row costs no visit to its page's object.
  std::vector<PageCells> page_cells_;
  std::atomic<size_t> size_ = 0;

  size_t shared_pages_ = 0;
  size_t heap_bytes_ = 0;
  // The length of the cells of variable width.
  size_t text_bytes_ = 0;
  std::atomic<size_t> bytes_ = 0;
  std::atomic<size_t> cell_bytes_ = 0;
  std::atomic<size_t> largest_value_bytes_ = format_.value.width;
};

}  // namespace tensorops
