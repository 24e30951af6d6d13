// The members of Table that let several tables hold one page.

#include <algorithm>

#include "core/maps/table/table.h"

namespace tensorops {

void Table::ShareRowsOf(Table& source) {
  seed_ = source.seed_;
  index_ = source.index_.Copy();
  for (size_t page = 0; page < source.pages_.size(); ++page) {
    pages_.push_back(source.SharePage(page));
  }
  page_cells_ = source.page_cells_;
  shared_pages_ = pages_.size();
  size_ = source.size();
  heap_bytes_ = source.heap_bytes_;
  text_bytes_ = source.text_bytes_;
  largest_value_bytes_ = source.largest_value_bytes();
  UpdateBytes();
}

void Table::ShareEqualPages(Table& other) {
  for (size_t page = 0; page < std::min(pages_.size(), other.pages_.size()); ++page) {
    const size_t rows = std::min(pages_[page]->capacity(), size() - page * format_.rows_per_page);
    if (pages_[page]->shared() || !pages_[page]->HasSameCells(*other.pages_[page], rows)) continue;
    pages_[page] = other.SharePage(page);
    page_cells_[page] = other.page_cells_[page];
    ++shared_pages_;
  }
}

std::shared_ptr<RowPage> Table::SharePage(size_t page) {
  if (!pages_[page]->shared()) {
    pages_[page]->Share(memory_);
    ++shared_pages_;
  }
  return pages_[page];
}

// The last holder of a shared page also copies it, but frees the original at once.
void Table::AddIfShared(size_t page, Growth& growth) const {
  if (shared_pages_ != 0 && pages_[page]->shared() && pages_[page].use_count() > 1) {
    growth.shared_pages.insert(page);
  }
}

}  // namespace tensorops
