#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "client/formats/format.h"

// Reads a table of features, whose columns each have a type of their own.
namespace tensorops::cli {

// What is known of a column before the file is read.
struct ColumnChoice {
  TypeChoice type = {.option = "--type"};
  // Pads each list to `type.expected_shape`.
  std::optional<std::string> fill = {};
};

struct TableSelection {
  ColumnChoice Of(const std::string& column) const;
  // The key, and then the chosen columns, or else the others of `names`.
  absl::StatusOr<std::vector<std::string>> Choose(const std::vector<std::string>& names) const;

  std::string key;
  // Empty for all.
  std::vector<std::string> columns = {};
  // By name, for the key too.
  std::map<std::string, ColumnChoice> choices = {};
};

// Takes a batch: the keys and then each column, under their names. Every batch has the same names,
// dtypes and shapes of rows.
using TableSink = absl::FunctionRef<absl::Status(const NamedTensors&)>;

// It calls `sink` only for a file with rows. Every failure starts with the input's name.
absl::Status ReadTable(Input& input, const ReadOptions& options, const TableSelection& selection,
                       TableSink sink);
// For one format each.
absl::Status ReadCsvTable(Input& input, ReadOptions options, char delimiter,
                          const TableSelection& selection, TableSink sink);
absl::Status ReadJsonLinesTable(Input& input, const TableSelection& selection, TableSink sink);
absl::Status ReadParquetTable(Input& input, const TableSelection& selection, TableSink sink);

// Gathers the rows of one column as text, and pads its lists.
class ColumnBuilder {
 public:
  ColumnBuilder(std::string name, ColumnChoice choice);

  // `cells` has the shape, and must last until Take.
  absl::Status Add(std::span<const Cell> cells, const Shape& shape, int64_t line);
  // The rows since the last call.
  absl::StatusOr<Tensor> Take(CellDialect dialect = {});

  std::string Location(int64_t line) const;

 private:
  std::string name_;
  std::optional<std::string> fill_;
  CellParser parser_;
  // Of a row. Unless it was chosen, the first row sets it.
  std::optional<Shape> shape_;
  std::vector<Cell> cells_;
  std::vector<int64_t> lines_;
};

}  // namespace tensorops::cli
