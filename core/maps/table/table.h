#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "core/base/mutex.h"
#include "core/maps/store.h"
#include "core/maps/table/row_index.h"
#include "core/maps/table/row_page.h"
#include "core/maps/table/table_snapshot.h"

namespace tensorops {

// A hash table of packed rows, for many readers and one writer at a time.
//
// Rows are dense: erasing one moves the last into its place. The writer does what is slow (finding
// rows, rehashing, allocating, copying and freeing pages) without the lock, since nobody else
// changes the table, and takes the lock only to change a few rows or to swap a pointer.
class Table {
 public:
  // What inserting some rows would add.
  struct Growth {
    size_t rows = 0;
    size_t heap_bytes = 0;
    // Whether a row to overwrite lies in a page that a snapshot has pinned.
    bool copies_pages = false;
  };

  // `memory` is charged for the pages that snapshots keep after the table has replaced them.
  Table(RowLayout layout, Quota& memory);

  // For any thread.
  size_t size() const { return size_.load(std::memory_order_relaxed); }
  size_t bytes() const { return bytes_.load(std::memory_order_relaxed); }
  // The length of all keys and values together.
  size_t cell_bytes() const { return cell_bytes_.load(std::memory_order_relaxed); }
  void Lookup(const Column& keys, size_t begin, size_t end, const LookupOutput& output) const;
  void Visit(const Column& keys, size_t begin, size_t end, ValueVisitor visit) const;
  // How many keys are worth one Lookup or Visit: it holds off the writer for tens of microseconds.
  size_t lookup_grain() const;

  // For the writer.
  void AddGrowth(const Rows& rows, Growth& growth) const;
  // At least what bytes() would rise by.
  size_t BytesFor(const Growth& growth) const;
  void Insert(const Rows& rows);
  // Gives the number of keys that were there.
  size_t Erase(const Column& keys);

  // For any thread, while no Insert or Erase runs.
  TableSnapshot Snapshot() const;

 private:
  uint32_t Hash(std::string_view key) const;
  char* Row(uint32_t row) const {
    return page_starts_[row / format_.rows_per_page] + row % format_.rows_per_page * format_.stride;
  }
  RowIndex::Slot& FindSlot(std::string_view key, uint32_t hash) const;
  // Calls `visit(i, number, row)` for each i in [begin, end); `row` is null for an absent key.
  // It must not change the table: the rows of the next keys have already been located.
  template <typename Visitor>
  void FindRows(const Column& keys, size_t begin, size_t end, size_t prefetch_bytes,
                Visitor visit) const;
  // `kKeyWidth` is that of the table's keys, or kVariableWidth for any.
  template <size_t kKeyWidth, typename Visitor>
  void FindRowsOf(const Column& keys, size_t begin, size_t end, size_t prefetch_bytes,
                  Visitor visit) const;

  size_t PageCapacityFor(size_t rows) const;
  void ReserveRows(size_t rows);
  void ResizeIndex(size_t capacity);
  void ReplacePage(size_t page, size_t capacity);
  void UnpinRows(size_t begin, size_t end);
  size_t PrepareRows(const Column& keys, size_t begin, size_t end);
  void InsertPiece(const Rows& rows, size_t begin, size_t end);
  size_t ErasePiece(const Column& keys, size_t begin, size_t end);
  void Shrink();
  size_t StructureBytes(size_t pages, size_t page_capacity, size_t index_capacity) const;
  void UpdateBytes();

  const RowFormat format_;
  const uint64_t seed_;
  Quota& memory_;

  // Readers hold the lock; the writer reads these freely and holds it to change them.
  mutable SharedMutex mutex_;
  RowIndex index_;
  // All are full-sized, unless there is just one.
  std::vector<std::shared_ptr<RowPage>> pages_;
  // Their memory, so that finding a row costs no visit to its page's object.
  std::vector<char*> page_starts_;
  std::atomic<size_t> size_ = 0;

  size_t heap_bytes_ = 0;
  // The length of the cells of variable width.
  size_t text_bytes_ = 0;
  std::atomic<size_t> bytes_ = 0;
  std::atomic<size_t> cell_bytes_ = 0;
};

}  // namespace tensorops
