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

}  // namespace tensorops
