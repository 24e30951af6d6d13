#include "core/maps/table/row_page.h"

#include <algorithm>

namespace tensorops {

RowFormat::RowFormat(RowLayout layout) : key{0, layout.key_width}, value{0, layout.value_width} {
  const size_t alignment = key.is_blob() || value.is_blob() ? alignof(Blob) : 1;
  value.offset = RoundUp(key.bytes(), alignment);
  stride = RoundUp(value.offset + value.bytes(), alignment);
  rows_per_page = static_cast<uint32_t>(std::max<size_t>(1, kHugePageBytes / stride));
}

size_t RowFormat::PageBytes(size_t rows) const {
  const size_t bytes = rows * stride;
  return bytes >= kHugePageBytes / 16 * 15 ? std::max(bytes, kHugePageBytes) : bytes;
}

RowPage::RowPage(const RowFormat& format, size_t capacity, const RowPage* source)
    : format_(format), capacity_(capacity), memory_(format.PageBytes(capacity)) {
  // Takes the fault of a huge page here, where no reader is waiting.
  *static_cast<volatile char*>(row(0)) = 0;
  const size_t copied = source == nullptr ? 0 : std::min(capacity, source->capacity_);
  if (copied != 0) std::memcpy(row(0), source->row(0), copied * format.stride);
  for (const CellFormat& cell : {format.key, format.value}) {
    if (!cell.is_blob()) continue;
    for (size_t i = 0; i < capacity; ++i) {
      new (row(i) + cell.offset) Blob(i < copied ? cell.blob(source->row(i)) : Blob());
    }
  }
}

RowPage::~RowPage() {
  for (const CellFormat& cell : {format_.key, format_.value}) {
    if (!cell.is_blob()) continue;
    for (size_t i = 0; i < capacity_; ++i) cell.blob(row(i)).~Blob();
  }
}

void RowPage::ChargeTo(Quota& memory) {
  size_t bytes = memory_.size();
  for (const CellFormat& cell : {format_.key, format_.value}) {
    if (!cell.is_blob()) continue;
    for (size_t i = 0; i < capacity_; ++i) bytes += Blob::HeapBytes(cell.view(row(i)).size());
  }
  charge_.emplace(memory).Resize(bytes);
}

std::shared_ptr<const RowPage> RowPage::Pin(const std::shared_ptr<RowPage>& page) {
  page->pins_.fetch_add(1, std::memory_order_relaxed);
  return {page.get(),
          [page](const RowPage*) { page->pins_.fetch_sub(1, std::memory_order_release); }};
}

}  // namespace tensorops
