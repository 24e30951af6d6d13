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

// The place of a key or a value within a row in memory: its bytes, or a Blob if its width varies.
struct CellFormat {
  size_t offset;
  size_t width;

  bool is_blob() const { return width == kVariableWidth; }
  size_t bytes() const { return is_blob() ? sizeof(Blob) : width; }
  Blob& blob(char* row) const { return *reinterpret_cast<Blob*>(row + offset); }
  const Blob& blob(const char* row) const { return *reinterpret_cast<const Blob*>(row + offset); }
  std::string_view view(const char* row) const {
    return is_blob() ? blob(row).view() : std::string_view(row + offset, width);
  }
};

// A row is its key and then its value, so one prefetch serves the comparison and the copy.
struct RowFormat {
  explicit RowFormat(RowLayout layout);

  // The memory of a page that has room for `rows`.
  size_t PageBytes(size_t rows) const;

  CellFormat key;
  CellFormat value;
  size_t stride;
  // As many as fill a huge page, and at least one.
  uint32_t rows_per_page;
};

// Room for consecutive rows. While a snapshot has it pinned, a page must not change.
class RowPage {
 public:
  // Starts with the rows of `source`, if that is given.
  RowPage(const RowFormat& format, size_t capacity, const RowPage* source = nullptr);
  ~RowPage();

  size_t capacity() const { return capacity_; }
  char* row(size_t index) const { return memory_.data() + index * format_.stride; }

  // Pins `page` until the result and its copies are gone.
  static std::shared_ptr<const RowPage> Pin(const std::shared_ptr<RowPage>& page);
  bool pinned() const { return pins_.load(std::memory_order_acquire) != 0; }

  // For a page that has left its table but lives on in a snapshot. Its strings count too, since the
  // table may drop its share of them at any time.
  void ChargeTo(Quota& memory);

 private:
  const RowFormat format_;
  const size_t capacity_;
  const Pages memory_;
  std::atomic<int> pins_ = 0;
  std::optional<Reservation> charge_;
};

}  // namespace tensorops
