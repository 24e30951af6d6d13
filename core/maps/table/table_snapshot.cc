#include "core/maps/table/table_snapshot.h"

#include "core/tensor/builder.h"

namespace tensorops {
namespace {

// Counts what a string costs to carry beside its text, so that a piece of short ones stays small.
size_t Weight(const CellFormat& cell, const char* bytes) {
  return cell.is_blob() ? cell.view(bytes).size() + 2 * sizeof(Blob) : cell.width;
}

}  // namespace

Rows TableSnapshot::Next(size_t bytes, MapCursor::Parts parts) {
  const bool with_values = parts == MapCursor::Parts::kKeysAndValues;
  size_t count = 0;
  for (size_t taken = 0; position_ + count < size_; ++count) {
    const size_t row = position_ + count;
    taken += Weight(format_.key, Cell(&RowPage::key, row));
    if (with_values) taken += Weight(format_.value, Cell(&RowPage::value, row));
    if (taken > bytes && count != 0) break;
  }
  Rows rows{Gather(format_.key, &RowPage::key, count),
            with_values ? Gather(format_.value, &RowPage::value, count) : Column()};

  const size_t first_page = position_ / format_.rows_per_page;
  position_ += count;
  const size_t end_page = position_ == size_ ? pages_.size() : position_ / format_.rows_per_page;
  for (size_t page = first_page; page < end_page; ++page) pages_[page].reset();
  return rows;
}

Column TableSnapshot::Gather(const CellFormat& cell, Part part, size_t count) const {
  if (cell.is_blob()) {
    const auto blobs = std::make_shared<std::vector<Blob>>(count);
    TensorBuilder views(DType::kString, {static_cast<int64_t>(count)}, count);
    for (size_t i = 0; i < count; ++i) {
      (*blobs)[i] = CellFormat::blob(Cell(part, position_ + i));
      views.values<std::string_view>()[i] = (*blobs)[i].view();
    }
    return {std::move(views).Finish(blobs), kVariableWidth};
  }
  const size_t size = count * cell.width;
  TensorBuilder bytes(DType::kUint8, {static_cast<int64_t>(size)}, size);
  for (size_t i = 0; i < count; ++i) {
    std::memcpy(bytes.data() + i * cell.width, Cell(part, position_ + i), cell.width);
  }
  return {std::move(bytes).Finish(), cell.width};
}

}  // namespace tensorops
