#include "core/maps/redis/columns.h"

#include <cstring>
#include <utility>
#include <vector>

#include "core/tensor/builder.h"

namespace tensorops::redis {

Column ColumnOf(std::span<const std::string_view> cells, size_t width) {
  if (width == kVariableWidth) return {Tensor::Vector(cells), width};
  const size_t size = cells.size() * width;
  TensorBuilder bytes(DType::kUint8, {static_cast<int64_t>(size)}, size);
  for (size_t i = 0; i < cells.size(); ++i) {
    std::memcpy(bytes.data() + i * width, cells[i].data(), width);
  }
  return {std::move(bytes).Finish(), width};
}

Column Gather(const Column& column, std::span<const size_t> rows) {
  std::vector<std::string_view> cells;
  cells.reserve(rows.size());
  for (const size_t row : rows) cells.push_back(column[row]);
  return ColumnOf(cells, column.width());
}

Column DropFront(const Column& column, size_t count) {
  return column.Slice(count, column.size() - count);
}

size_t RowsWithin(size_t bytes, size_t count, absl::FunctionRef<size_t(size_t)> weight) {
  size_t rows = 1;
  for (size_t taken = weight(0); rows < count && (taken += weight(rows)) <= bytes;) ++rows;
  return rows;
}

}  // namespace tensorops::redis
