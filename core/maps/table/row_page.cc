#include "core/maps/table/row_page.h"

#include <algorithm>

namespace tensorops {
namespace {

char* NextCacheLine(char* data) {
  return data + -reinterpret_cast<uintptr_t>(data) % kCacheLineBytes;
}

// Full pages are recycled, so that a table can take over the memory of one that was just replaced.
// Clearing a fresh one holds up its core, in a virtual machine for milliseconds.
std::shared_ptr<char> AllocatePage(size_t bytes) {
  if (bytes == kHugePageBytes) return AllocateBuffer(bytes);
  const auto pages = std::make_shared<Pages>(bytes);
  return {pages, pages->data()};
}

void FillCells(const CellFormat& cell, char* cells, size_t count, const char* source,
               size_t copied) {
  if (!cell.is_blob()) {
    if (copied != 0) std::memcpy(cells, source, copied * cell.width);
    return;
  }
  for (size_t i = 0; i < count; ++i) {
    const size_t at = i * sizeof(Blob);
    new (cells + at) Blob(i < copied ? CellFormat::blob(source + at) : Blob());
  }
}

// Blobs that are not in use must be equal too, since an insert counts on their being empty.
bool SameCells(const CellFormat& cell, const char* left, const char* right, size_t rows,
               size_t capacity) {
  if (!cell.is_blob()) return std::memcmp(left, right, rows * cell.width) == 0;
  for (size_t at = 0; at < capacity * sizeof(Blob); at += sizeof(Blob)) {
    if (cell.view(left + at) != cell.view(right + at)) return false;
  }
  return true;
}

}  // namespace

RowFormat::RowFormat(RowLayout layout)
    : key{layout.key_width},
      value{layout.value_width},
      rows_per_page(static_cast<uint32_t>(
          std::max<size_t>(1, (kHugePageBytes - alignof(Blob)) / row_bytes()))) {}

// A huge page starts a cache line. A smaller block has space to skip to one.
size_t RowFormat::PageBytes(size_t rows) const {
  const size_t bytes = KeysOffset(rows) + rows * key.bytes();
  return bytes >= kHugePageBytes / 16 * 15 ? std::max(bytes, kHugePageBytes)
                                           : bytes + kCacheLineBytes;
}

RowPage::RowPage(const RowFormat& format, size_t capacity, const RowPage* source)
    : format_(format),
      capacity_(capacity),
      memory_(AllocatePage(format.PageBytes(capacity))),
      values_(NextCacheLine(memory_.get())),
      keys_(values_ + format.KeysOffset(capacity)) {
  // Takes the fault of a huge page here, where no reader is waiting.
  *static_cast<volatile char*>(values_) = 0;
  const size_t copied = source == nullptr ? 0 : std::min(capacity, source->capacity_);
  FillCells(format.value, values_, capacity, copied == 0 ? nullptr : source->values_, copied);
  FillCells(format.key, keys_, capacity, copied == 0 ? nullptr : source->keys_, copied);
}

template <typename Visitor>
void RowPage::ForEachBlob(Visitor visit) const {
  for (size_t i = 0; format_.key.is_blob() && i < capacity_; ++i) visit(CellFormat::blob(key(i)));
  for (size_t i = 0; format_.value.is_blob() && i < capacity_; ++i) {
    visit(CellFormat::blob(value(i)));
  }
}

RowPage::~RowPage() {
  ForEachBlob([](Blob& blob) { blob.~Blob(); });
}

void RowPage::Share(Quota& memory) {
  shared_ = true;
  charge_.emplace(memory).Resize(format_.PageBytes(capacity_));
}

bool RowPage::HasSameCells(const RowPage& other, size_t rows) const {
  return capacity_ == other.capacity_ &&
         SameCells(format_.value, values_, other.values_, rows, capacity_) &&
         SameCells(format_.key, keys_, other.keys_, rows, capacity_);
}

void RowPage::ChargeTo(Quota& memory) {
  size_t bytes = format_.PageBytes(capacity_);
  ForEachBlob([&](const Blob& blob) { bytes += Blob::HeapBytes(blob.view().size()); });
  charge_.emplace(memory).Resize(bytes);
}

std::shared_ptr<const RowPage> RowPage::Pin(const std::shared_ptr<RowPage>& page) {
  page->pins_.fetch_add(1, std::memory_order_relaxed);
  return {page.get(),
          [page](const RowPage*) { page->pins_.fetch_sub(1, std::memory_order_release); }};
}

}  // namespace tensorops
