#include "core/ops/bucketize.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <memory>
#include <string>

#include "core/base/status.h"
#include "core/cpu/bucketize.h"
#include "core/cpu/float_keys.h"
#include "core/offload/jobs.h"
#include "core/ops/scratch.h"
#include "core/tensor/builder.h"
#include "core/tensor/shape.h"

namespace tensorops {
namespace {

using cpu::BoundaryIndex;
using BoundaryLists = std::span<const std::span<const float>>;

constexpr size_t kValuesPerPiece = 64 * 1024;
constexpr size_t kColumnsPerCheck = 256;
constexpr size_t kMostBoundaries = std::numeric_limits<int32_t>::max();

// Columns are searched in tiles of this many rows, so that the cache lines which one column brings
// in are still there for its neighbours.
constexpr size_t kRowsPerTile = 256;

// A flat input is one column.
template <typename T>
absl::Status Search(const OpContext& context, const Tensor& input,
                    std::span<const BoundaryIndex> indexes, std::span<int32_t> buckets) {
  const std::span<const T> values = input.values<T>();
  ASSIGN_OR_RETURN(const bool done, offload::TryBucketize(context, values, indexes, buckets));
  if (done) return absl::OkStatus();

  const size_t columns = indexes.size();
  const size_t rows = values.size() / columns;
  const size_t tile_rows = std::min(rows, columns == 1 ? kValuesPerPiece : kRowsPerTile);
  const auto search_tiles = [&](size_t begin, size_t end) {
    for (size_t tile = begin; tile < end; ++tile) {
      const size_t column = tile % columns;
      const size_t first = tile / columns * tile_rows * columns + column;
      const size_t extent = std::min(tile_rows * columns, values.size() - first);
      cpu::Bucketize(indexes[column], values.subspan(first, extent), columns,
                     buckets.subspan(first, extent));
    }
  };
  return context.ForRanges(DivideRoundingUp(rows, tile_rows) * columns, kValuesPerPiece / tile_rows,
                           search_tiles);
}

using SearchFunction = decltype(&Search<float>);

absl::StatusOr<SearchFunction> SearchFor(DType dtype, Subnormals subnormals) {
  if (dtype == DType::kFloat) return Search<float>;
  if (subnormals == Subnormals::kKept) {
    return InvalidArgument("input is {}, but keep_subnormals needs DT_FLOAT", DTypeName(dtype));
  }
  if (dtype == DType::kDouble) return Search<double>;
  if (dtype == DType::kInt32) return Search<int32_t>;
  if (dtype == DType::kInt64) return Search<int64_t>;
  return InvalidArgument("input is {}, but must be DT_INT32, DT_INT64, DT_FLOAT or DT_DOUBLE",
                         DTypeName(dtype));
}

// As cpu::EncodeBoundaries. A float's own key keeps subnormals anyway, so only the boundaries' need
// to differ. Zero takes the key of -0, the lower of the two.
std::optional<size_t> EncodeWithSubnormals(std::span<const float> boundaries,
                                           std::span<int32_t> keys) {
  for (size_t i = 0; i < boundaries.size(); ++i) {
    const auto bits = std::bit_cast<int32_t>(boundaries[i]);
    const int32_t magnitude = bits & cpu::kMagnitudeBits;
    keys[i] = magnitude == 0 ? -1 : magnitude ^ (bits >> 31);
    if (magnitude > cpu::kInfinityBits || (i != 0 && keys[i] < keys[i - 1])) return i;
  }
  return std::nullopt;
}

// `name()` gives the field's name, which only an error needs.
absl::Status EncodeKeys(absl::FunctionRef<std::string()> name, std::span<const float> boundaries,
                        Subnormals subnormals, std::span<int32_t> keys) {
  if (boundaries.size() > kMostBoundaries) {
    return InvalidArgument("{} has {} values, but at most {} are allowed", name(),
                           boundaries.size(), kMostBoundaries);
  }
  const std::optional<size_t> position = subnormals == Subnormals::kKept
                                             ? EncodeWithSubnormals(boundaries, keys)
                                             : cpu::EncodeBoundaries(boundaries, keys);
  if (!position) return absl::OkStatus();
  if (std::isnan(boundaries[*position])) {
    return InvalidArgument("{}[{}] is NaN, but must be a number", name(), *position);
  }
  return InvalidArgument("{0} must be ascending, but {0}[{1}] = {2} follows {3}", name(), *position,
                         boundaries[*position], boundaries[*position - 1]);
}

std::string_view FieldOf(bool per_column) {
  return per_column ? "column_boundaries" : "boundaries";
}

// `rows` is how many values each list will be searched for.
size_t StorageWords(BoundaryLists lists, size_t rows) {
  size_t words = 0;
  for (const std::span<const float> list : lists) {
    words += BoundaryIndex::StorageWords(list.size(), rows);
  }
  return words;
}

// `indexes` has space for one index for each list.
absl::Status BuildIndexes(const OpContext& context, BoundaryLists lists, bool per_column,
                          Subnormals subnormals, size_t rows, std::span<int32_t> storage,
                          std::span<BoundaryIndex> indexes) {
  for (size_t column = 0; column < lists.size(); ++column) {
    if (column != 0 && column % kColumnsPerCheck == 0) RETURN_IF_ERROR(context.CheckWanted());
    const auto name = [&] {
      return per_column ? fmt::format("column_boundaries[{}]", column) : "boundaries";
    };
    RETURN_IF_ERROR(EncodeKeys(name, lists[column], subnormals, storage));
    std::construct_at(&indexes[column], BoundaryIndex::Build(lists[column].size(), rows, storage));
    storage = storage.subspan(BoundaryIndex::StorageWords(lists[column].size(), rows));
  }
  return absl::OkStatus();
}

absl::Status CheckColumns(const Tensor& input, size_t columns) {
  if (input.rank() != 0 && static_cast<size_t>(input.shape().back()) == columns) {
    return absl::OkStatus();
  }
  return InvalidArgument(
      "column_boundaries has {} lists, but needs one for each index of the last axis of input, "
      "whose shape is {}",
      columns, ShapeText(input.shape()));
}

absl::StatusOr<Tensor> SearchAll(OpContext& context, const Tensor& input, Subnormals subnormals,
                                 std::span<const BoundaryIndex> indexes) {
  ASSIGN_OR_RETURN(const SearchFunction search, SearchFor(input.dtype(), subnormals));
  ASSIGN_OR_RETURN(TensorBuilder output,
                   TensorBuilder::Create("output", DType::kInt32, input.shape(), context.budget()));
  if (input.size() != 0) RETURN_IF_ERROR(search(context, input, indexes, output.values<int32_t>()));
  return std::move(output).Finish();
}

absl::StatusOr<Tensor> BucketizeOnce(OpContext& context, const Tensor& input, BoundaryLists lists,
                                     bool per_column, Subnormals subnormals,
                                     std::span<BoundaryIndex> indexes) {
  const size_t rows = lists.empty() ? 0 : input.size() / lists.size();
  ASSIGN_OR_RETURN(
      auto storage,
      Scratch<int32_t>::Create(FieldOf(per_column), StorageWords(lists, rows), context.budget()));
  RETURN_IF_ERROR(
      BuildIndexes(context, lists, per_column, subnormals, rows, storage.values(), indexes));
  return SearchAll(context, input, subnormals, indexes);
}

}  // namespace

absl::StatusOr<Tensor> Bucketize(OpContext& context, const Tensor& input,
                                 std::span<const float> boundaries, Subnormals subnormals) {
  BoundaryIndex index;
  return BucketizeOnce(context, input, {&boundaries, 1}, /*per_column=*/false, subnormals,
                       {&index, 1});
}

absl::StatusOr<Tensor> BucketizeColumns(OpContext& context, const Tensor& input,
                                        BoundaryLists column_boundaries, Subnormals subnormals) {
  const size_t columns = column_boundaries.size();
  RETURN_IF_ERROR(CheckColumns(input, columns));
  ASSIGN_OR_RETURN(auto indexes,
                   Scratch<BoundaryIndex>::Create("column_boundaries", columns, context.budget()));
  return BucketizeOnce(context, input, column_boundaries, /*per_column=*/true, subnormals,
                       indexes.values());
}

absl::StatusOr<PreparedBoundaries> PreparedBoundaries::Flat(std::span<const float> boundaries,
                                                            Budget& budget, Subnormals subnormals) {
  return Create({&boundaries, 1}, /*per_column=*/false, subnormals, budget);
}

absl::StatusOr<PreparedBoundaries> PreparedBoundaries::PerColumn(BoundaryLists column_boundaries,
                                                                 Budget& budget,
                                                                 Subnormals subnormals) {
  return Create(column_boundaries, /*per_column=*/true, subnormals, budget);
}

absl::StatusOr<PreparedBoundaries> PreparedBoundaries::Create(BoundaryLists lists, bool per_column,
                                                              Subnormals subnormals,
                                                              Budget& budget) {
  // The tables will be searched without end, so they get their finest size.
  constexpr size_t kRows = std::numeric_limits<size_t>::max();
  const size_t words = StorageWords(lists, kRows);
  RETURN_IF_ERROR(budget.Charge(FieldOf(per_column), words, sizeof(int32_t)));
  RETURN_IF_ERROR(budget.Charge(FieldOf(per_column), lists.size(), sizeof(BoundaryIndex)));
  PreparedBoundaries prepared;
  prepared.per_column_ = per_column;
  prepared.subnormals_ = subnormals;
  prepared.storage_ = std::make_shared<std::vector<int32_t>>(words);
  prepared.indexes_.resize(lists.size());
  RETURN_IF_ERROR(BuildIndexes(OpContext(), lists, per_column, subnormals, kRows,
                               *prepared.storage_, prepared.indexes_));
  return prepared;
}

absl::StatusOr<Tensor> PreparedBoundaries::Bucketize(OpContext& context,
                                                     const Tensor& input) const {
  if (per_column_) RETURN_IF_ERROR(CheckColumns(input, indexes_.size()));
  return SearchAll(context, input, subnormals_, indexes_);
}

}  // namespace tensorops
