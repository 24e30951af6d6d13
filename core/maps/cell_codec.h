#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <string_view>

#include "core/maps/rows.h"
#include "core/runtime/budget.h"
#include "tensorops/map_types.h"

namespace tensorops {

// Turns tensors into the keys, or the values, of one map, and back. Equal tensors give equal cells.
// Cells are stored on disk, so docs/storage-format.md fixes their form. Errors name `field`.
class CellCodec {
 public:
  // The spec must outlive the codec.
  static CellCodec ForKeys(const std::optional<MapSpec>& spec);
  static CellCodec ForValues(const std::optional<MapSpec>& spec);

  size_t width() const { return width_; }

  // One cell from one key or value.
  absl::StatusOr<Column> EncodeOne(std::string_view field, const Tensor& tensor,
                                   Budget& budget) const;
  absl::StatusOr<Tensor> DecodeOne(std::string_view field, const Column& column, size_t index,
                                   Budget& budget) const;

  // For typed maps. The shape of `tensor` less the spec's, which it must end with.
  absl::StatusOr<Shape> BatchShape(std::string_view field, const Tensor& tensor) const;
  absl::StatusOr<Column> EncodeBatch(std::string_view field, const Tensor& tensor,
                                     Budget& budget) const;
  absl::StatusOr<Tensor> DecodeBatch(std::string_view field, const Column& column,
                                     const Shape& batch, Budget& budget) const;

 private:
  CellCodec(const TensorSpec* spec, size_t width, bool converts_integers)
      : spec_(spec), width_(width), converts_integers_(converts_integers) {}

  // Null for an untyped map.
  const TensorSpec* spec_;
  size_t width_;
  bool converts_integers_;
};

}  // namespace tensorops
