#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <span>
#include <string_view>

#include "core/maps/rows/row_encoding.h"
#include "core/maps/rows/rows.h"
#include "core/runtime/budget.h"
#include "tensorops/map_types.h"

namespace tensorops {

// Turns tensors into the keys, or the values, of one map, and back. Equal tensors give equal cells.
// Cells are stored on disk, so docs/contributing/formats.md fixes their form. Errors name `field`.
class CellCodec {
 public:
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
  friend class RowCodec;
  CellCodec(const TensorSpec* spec, bool converts_integers);

  // Null for an untyped map.
  const TensorSpec* spec_;
  size_t width_;
  bool converts_integers_;
};

// All that lies between a map's type and its stored rows. A key is stored as its cell, and a value
// as its cell, packed, and then with its write time.
class RowCodec {
 public:
  // The spec must outlive the codec, and suit the options.
  explicit RowCodec(const std::optional<MapSpec>& spec, const MapOptions& options = {});

  const std::optional<MapSpec>& spec() const { return spec_; }
  // Null for values as they are.
  const EncodingFacts* encoding() const { return encoding_; }
  const CellCodec& keys() const { return keys_; }
  const CellCodec& values() const { return values_; }
  RowLayout layout() const;

  // Whether stored values end with the time of their write.
  bool has_write_times() const { return has_write_times_; }
  // Of a stored value, without that.
  size_t packed_width() const;

  // From the cells of values to their encoded form, and back. Without an encoding, both are free.
  // INVALID_ARGUMENT names the key of a value that the encoding cannot hold.
  absl::StatusOr<Rows> Pack(Rows cells, Budget& budget) const;
  absl::StatusOr<Column> Unpack(Column packed, Budget& budget) const;
  // From there to the stored form, and back. Without write times, both are free. `times` has one
  // for each value, or one for all.
  absl::StatusOr<Column> AddWriteTimes(Column packed, std::span<const int64_t> times,
                                       Budget& budget) const;
  absl::StatusOr<Column> DropWriteTimes(Column stored, Budget& budget) const;

  // The elements of an encoded row.
  size_t floats() const { return values_.width() / sizeof(float); }

 private:
  const std::optional<MapSpec>& spec_;
  const EncodingFacts* encoding_;
  bool has_write_times_;
  CellCodec keys_;
  CellCodec values_;
};

}  // namespace tensorops
