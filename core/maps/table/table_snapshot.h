#pragma once

#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "core/maps/map.h"
#include "core/maps/table/row_page.h"

namespace tensorops {

// The rows of a table at one moment, read once from first to last. It shares the table's pages and
// lets go of each as it passes, so only a page that is written ahead of it is ever copied.
class TableSnapshot {
 public:
  TableSnapshot(const RowFormat& format, std::vector<std::shared_ptr<const RowPage>> pages,
                size_t size)
      : format_(format), pages_(std::move(pages)), size_(size) {}

  // Before the first Next: leaves out the rows whose write time is not above `cutoff`, and gives
  // the number of the others.
  size_t DropExpired(int64_t cutoff);

  // As MapCursor::Next.
  Rows Next(size_t bytes, MapCursor::Parts parts);

 private:
  // RowPage::key or RowPage::value.
  using Part = char* (RowPage::*)(size_t) const;

  const char* Cell(Part part, size_t row) const {
    return (*pages_[row / format_.rows_per_page].*part)(row % format_.rows_per_page);
  }
  bool IsWanted(size_t row) const;
  Column Gather(const CellFormat& cell, Part part, std::span<const size_t> rows) const;

  RowFormat format_;
  std::vector<std::shared_ptr<const RowPage>> pages_;
  size_t size_;
  size_t position_ = 0;
  std::optional<int64_t> cutoff_;
};

}  // namespace tensorops
