#include "core/ops/bucketize.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>
#include <string>

#include "core/base/status.h"
#include "core/cpu/bucketize.h"
#include "core/cpu/float_keys.h"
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

absl::StatusOr<SearchFunction> SearchFor(DType dtype) {
  if (dtype == DType::kFloat) return Search<float>;
  if (dtype == DType::kDouble) return Search<double>;
  if (dtype == DType::kInt32) return Search<int32_t>;
  if (dtype == DType::kInt64) return Search<int64_t>;
  return InvalidArgument("input is {}, but must be DT_INT32, DT_INT64, DT_FLOAT or DT_DOUBLE",
                         DTypeName(dtype));
}

// `name()` gives the field's name, which only an error needs.
absl::Status EncodeKeys(absl::FunctionRef<std::string()> name, std::span<const float> boundaries,
                        std::span<int32_t> keys) {
  if (boundaries.size() > kMostBoundaries) {
    return InvalidArgument("{} has {} values, but at most {} are allowed", name(),
                           boundaries.size(), kMostBoundaries);
  }
  const std::optional<size_t> position = cpu::EncodeBoundaries(boundaries, keys);
  if (!position) return absl::OkStatus();
  if (std::isnan(boundaries[*position])) {
    return InvalidArgument("{}[{}] is NaN, but must be a number", name(), *position);
  }
  return InvalidArgument("{0} must be ascending, but {0}[{1}] = {2} follows {3}", name(), *position,
                         boundaries[*position], boundaries[*position - 1]);
}

enum class Form { kFlat, kPerColumn };

// `indexes` has room for one index for each list.
absl::StatusOr<Tensor> BucketizeBy(OpContext& context, const Tensor& input, BoundaryLists lists,
                                   Form form, std::span<BoundaryIndex> indexes) {
  const std::string_view field = form == Form::kFlat ? "boundaries" : "column_boundaries";
  ASSIGN_OR_RETURN(const SearchFunction search, SearchFor(input.dtype()));
  const size_t rows = lists.empty() ? 0 : input.size() / lists.size();

  size_t words = 0;
  for (const std::span<const float> list : lists) {
    words += BoundaryIndex::StorageWords(list.size(), rows);
  }
  ASSIGN_OR_RETURN(auto storage, Scratch<int32_t>::Create(field, words, context.budget()));
  ASSIGN_OR_RETURN(TensorBuilder output,
                   TensorBuilder::Create("output", DType::kInt32, input.shape(), context.budget()));

  std::span<int32_t> unused = storage.values();
  for (size_t column = 0; column < lists.size(); ++column) {
    if (column != 0 && column % kColumnsPerCheck == 0) RETURN_IF_ERROR(context.CheckWanted());
    const auto name = [&] {
      return form == Form::kFlat ? std::string(field) : fmt::format("{}[{}]", field, column);
    };
    RETURN_IF_ERROR(EncodeKeys(name, lists[column], unused));
    std::construct_at(&indexes[column], BoundaryIndex::Build(lists[column].size(), rows, unused));
    unused = unused.subspan(BoundaryIndex::StorageWords(lists[column].size(), rows));
  }
  if (rows != 0) RETURN_IF_ERROR(search(context, input, indexes, output.values<int32_t>()));
  return std::move(output).Finish();
}

}  // namespace

absl::StatusOr<Tensor> Bucketize(OpContext& context, const Tensor& input,
                                 std::span<const float> boundaries) {
  BoundaryIndex index;
  return BucketizeBy(context, input, {&boundaries, 1}, Form::kFlat, {&index, 1});
}

absl::StatusOr<Tensor> BucketizeColumns(OpContext& context, const Tensor& input,
                                        BoundaryLists column_boundaries) {
  const size_t columns = column_boundaries.size();
  if (input.rank() == 0 || static_cast<size_t>(input.shape().back()) != columns) {
    return InvalidArgument(
        "column_boundaries has {} lists, but needs one for each index of the last axis of input, "
        "whose shape is {}",
        columns, ShapeText(input.shape()));
  }
  ASSIGN_OR_RETURN(auto indexes,
                   Scratch<BoundaryIndex>::Create("column_boundaries", columns, context.budget()));
  return BucketizeBy(context, input, column_boundaries, Form::kPerColumn, indexes.values());
}

}  // namespace tensorops
