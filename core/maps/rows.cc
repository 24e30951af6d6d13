#include "core/maps/rows.h"

#include "core/tensor/builder.h"
#include "core/tensor/shape.h"

namespace tensorops {
namespace {

size_t CellWidth(const TensorSpec& spec) {
  if (spec.dtype == DType::kString) return kVariableWidth;
  return *CountElements(spec.shape) * ElementBytes(spec.dtype);
}

}  // namespace

RowLayout RowLayout::Of(const std::optional<MapSpec>& spec) {
  if (!spec) return {};
  return {CellWidth(spec->key), CellWidth(spec->value)};
}

size_t Column::bytes() const {
  return width_ == kVariableWidth ? TextBytes(cells_) : size_ * width_;
}

Column Column::Slice(size_t first, size_t count) const {
  const Tensor flat = *cells_.Reshape({static_cast<int64_t>(cells_.size())});
  const size_t elements_each = width_ == kVariableWidth ? 1 : width_ / ElementBytes(flat.dtype());
  return {flat.Rows(first * elements_each, count * elements_each), width_};
}

}  // namespace tensorops
