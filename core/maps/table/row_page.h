#pragma once

#include <atomic>
#include <cstring>
#include <memory>
#include <optional>
#include <string_view>

#include "core/base/memory.h"
#include "core/maps/rows/blob.h"
#include "core/maps/rows/rows.h"
#include "core/runtime/quota.h"

namespace tensorops {

// How a key or a value lies in memory: as its bytes, or as a Blob if its width varies.
struct CellFormat {
  size_t width;

  bool is_blob() const { return width == kVariableWidth; }
  size_t bytes() const { return is_blob() ? sizeof(Blob) : width; }
  static Blob& blob(char* cell) { return *reinterpret_cast<Blob*>(cell); }
  static const Blob& blob(const char* cell) { return *reinterpret_cast<const Blob*>(cell); }
  std::string_view view(const char* cell) const {
    return is_blob() ? blob(cell).view() : std::string_view(cell, width);
  }
};

// A page has all its values, from the start of a cache line, and then all its keys. So a value of
// 64 floats takes four lines and not five, and a lookup that the index has settled reads no key.
struct RowFormat {
  explicit RowFormat(RowLayout layout);

  size_t row_bytes() const { return key.bytes() + value.bytes(); }
  // For a page that has space for `rows`.
  size_t KeysOffset(size_t rows) const { return RoundUp(rows * value.bytes(), alignof(Blob)); }
  size_t PageBytes(size_t rows) const;

  CellFormat key;
  CellFormat value;
  // As many as fill a huge page, and at least one.
  uint32_t rows_per_page;
};

// Holds consecutive rows. A page must not change while a snapshot has it pinned, nor ever again
// once it is shared.
class RowPage {
 public:
  // Starts with the rows of `source`, if that is given. Other cells of a fixed width hold anything.
  RowPage(const RowFormat& format, size_t capacity, const RowPage* source = nullptr);
  ~RowPage();

  size_t capacity() const { return capacity_; }
  char* key(size_t row) const { return keys_ + row * format_.key.bytes(); }
  char* value(size_t row) const { return values_ + row * format_.value.bytes(); }

  // Pins `page` until the result and its copies are gone.
  static std::shared_ptr<const RowPage> Pin(const std::shared_ptr<RowPage>& page);
  bool pinned() const { return pins_.load(std::memory_order_acquire) != 0; }

  // Lets several tables hold the page. From now on it charges `memory` for itself, though not for
  // the strings that it points to.
  void Share(Quota& memory);
  bool shared() const { return shared_; }
  // Whether `other`, of the same format, can stand in for a page of which `rows` are in use.
  bool HasSameCells(const RowPage& other, size_t rows) const;

  // For a page that has left its table but lives on in a snapshot. Its strings count too, since the
  // table may drop its share of them at any time.
  void ChargeTo(Quota& memory);

 private:
  template <typename Visitor>
  void ForEachBlob(Visitor visit) const;

  const RowFormat format_;
  const size_t capacity_;
  const std::shared_ptr<char> memory_;
  char* const values_;
  char* const keys_;
  std::atomic<int> pins_ = 0;
  bool shared_ = false;
  std::optional<Reservation> charge_;
};

}  // namespace tensorops
