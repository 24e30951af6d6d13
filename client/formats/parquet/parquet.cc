// Reads Parquet as a map, and as a table of features.

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "client/formats/files.h"
#include "client/formats/foreign.h"
#include "client/formats/parquet/dataset.h"
#include "client/formats/parquet/map_columns.h"
#include "client/formats/table_file.h"
#include "client/io/text.h"
#include "core/base/status.h"
#include "core/tensor/builder.h"
#include "core/tensor/visit.h"

namespace tensorops::cli {
namespace parquet {
namespace {

// Where a map's key or value comes from, and the columns' dtypes if it has another.
std::string Origin(const Columns& side, DType dtype) {
  std::string source = "column " + Listed(side);
  if (side.size() > 1) {
    source = fmt::format("the {} columns {}", side.size(), Listed(side));
  } else if (side[0]->origin == Column::Origin::kRowNumber) {
    source = "the row numbers";
  } else if (side[0]->origin == Column::Origin::kFolder) {
    source = "the folders' names " + Listed(side);
  } else if (side[0]->is_index) {
    source = "pandas's index " + Listed(side);
  }
  std::set<std::string_view> own;
  for (const Column* const column : side) own.insert(NameOf(OwnDType(*column)));
  own.erase(NameOf(dtype));
  return own.empty() ? source : fmt::format("{} ({})", source, fmt::join(own, " and "));
}

// Each row of the result is the columns' rows, one after another.
Tensor JoinColumns(std::span<const Tensor> columns) {
  if (columns.size() == 1) return columns.front();
  const size_t rows = CountRows(columns.front());
  const DType dtype = columns.front().dtype();
  size_t width = 0;
  for (const Tensor& column : columns) width += column.size() / rows;
  TensorBuilder builder(dtype, {static_cast<int64_t>(rows), static_cast<int64_t>(width)},
                        rows * width);
  VisitDType(dtype, [&]<typename T>(T) {
    T* to = builder.values<T>().data();
    for (const Tensor& column : columns) {
      const T* const from = column.values<T>().data();
      const size_t own = column.size() / rows;
      for (size_t element = 0; element < own; ++element, ++to) {
        for (size_t row = 0; row < rows; ++row) to[row * width] = from[row * own + element];
      }
    }
  });
  if (dtype != DType::kString) return std::move(builder).Finish();
  return std::move(builder).Finish(
      std::make_shared<std::vector<Tensor>>(columns.begin(), columns.end()));
}

// The shape of a key or a value in a file without rows, if anything says what it is.
std::optional<Shape> DeclaredShape(const Columns& side, const TypeChoice& choice) {
  if (choice.shape || choice.expected_shape)
    return choice.shape ? choice.shape : choice.expected_shape;
  if (side.size() == 1 && std::ranges::count(side[0]->shape, -1) == 0) return side[0]->shape;
  if (std::ranges::any_of(side, &Column::is_list)) return std::nullopt;
  return Shape{std::ssize(side)};
}

absl::Status ReadEntries(Input& input, const ReadOptions&, const MapSelection& selection,
                         MapSink& sink) {
  ASSIGN_OR_RETURN(Dataset dataset, Dataset::Open(input));
  ASSIGN_OR_RETURN(const MapColumns columns,
                   ChooseMapColumns(dataset.columns(), selection, dataset.has_folders()));
  std::vector<WantedColumn> wanted;
  const auto want = [&](const Columns& side, const TypeChoice& choice) -> absl::StatusOr<DType> {
    ASSIGN_OR_RETURN(const DType dtype, ChooseDType(side, choice));
    for (const Column* const column : side) {
      wanted.push_back({column, dtype, choice.dtype || choice.expected_dtype});
    }
    return dtype;
  };
  ASSIGN_OR_RETURN(const DType key_dtype, want(columns.keys, selection.keys.type));
  ASSIGN_OR_RETURN(const DType value_dtype, want(columns.values, selection.values.type));
  sink.TakeSummary(
      {dataset.layout(), Origin(columns.keys, key_dtype), Origin(columns.values, value_dtype)});

  BatchFeeder feeder(selection, sink);
  bool has_rows = false;
  const std::string_view option = selection.values.columns.empty() ? "--value-columns" : "";
  RETURN_IF_ERROR(dataset.Read(std::move(wanted), option, [&](const std::vector<Tensor>& batch) {
    has_rows = true;
    return feeder.Feed(JoinColumns(std::span(batch).first(columns.keys.size())),
                       JoinColumns(std::span(batch).last(columns.values.size())));
  }));
  const std::optional<Shape> key_shape = DeclaredShape(columns.keys, selection.keys.type);
  const std::optional<Shape> value_shape = DeclaredShape(columns.values, selection.values.type);
  if (has_rows || !key_shape || !value_shape) return absl::OkStatus();
  return sink.Begin(MapSpec{{key_dtype, *key_shape}, {value_dtype, *value_shape}});
}

}  // namespace
}  // namespace parquet

const Format kParquet = {
    .name = "parquet",
    .is_binary = true,
    .has_columns = true,
    .recognises = [](const Sample& sample) { return StartsAsParquet(sample.bytes); },
    .read_map = parquet::ReadEntries};

absl::Status ReadParquetTable(Input& input, const TableSelection& selection, TableSink sink) {
  ASSIGN_OR_RETURN(parquet::Dataset dataset, parquet::Dataset::Open(input));
  const parquet::Columns columns = dataset.columns();
  // pandas's index is loaded only if it is asked for.
  std::vector<std::string> present;
  for (const parquet::Column* const column : columns) {
    if (!column->is_index || column->name == selection.key || !selection.columns.empty()) {
      present.push_back(column->name);
    }
  }
  ASSIGN_OR_RETURN(const std::vector<std::string> names, selection.Choose(present));
  std::vector<parquet::WantedColumn> wanted;
  for (const std::string& name : names) {
    const parquet::Column* const column = *std::ranges::find(columns, name, &parquet::Column::name);
    if (!column->dtype) {
      return InvalidArgument("the column {} is {}, which a table cannot hold; choose with --column",
                             Quoted(name), column->type_name);
    }
    if (name == selection.key && column->is_list()) {
      return InvalidArgument("the key {} has lists, but needs one id in each row", Quoted(name));
    }
    const auto [type, fill] = selection.Of(name);
    const std::optional<DType> given = type.dtype ? type.dtype : type.expected_dtype;
    wanted.push_back({column, given.value_or(*column->dtype), given.has_value(),
                      fill ? type.expected_shape : std::nullopt, fill});
  }
  const std::string_view option = selection.columns.empty() ? "--column" : "";
  return dataset.Read(std::move(wanted), option, [&](const std::vector<Tensor>& rows) {
    NamedTensors batch;
    for (size_t i = 0; i < names.size(); ++i) {
      ASSIGN_OR_RETURN(Tensor shaped, ShapeRows(rows[i], selection.Of(names[i]).type));
      batch.emplace_back(names[i], std::move(shaped));
    }
    return sink(batch);
  });
}

}  // namespace tensorops::cli
