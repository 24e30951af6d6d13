#include "core/maps/rows/rows.h"

#include "core/tensor/builder.h"

namespace tensorops {

size_t Column::bytes() const {
  return width_ == kVariableWidth ? TextBytes(cells_) : size_ * width_;
}

Column Column::Slice(size_t first, size_t count) const {
  const Tensor flat = *cells_.Reshape({static_cast<int64_t>(cells_.size())});
  const size_t elements_each = width_ == kVariableWidth ? 1 : width_ / ElementBytes(flat.dtype());
  return {flat.Rows(first * elements_each, count * elements_each), width_};
}

}  // namespace tensorops
