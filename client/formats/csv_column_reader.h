#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "client/formats/csv_padding.h"
#include "client/formats/csv_table.h"

namespace tensorops::cli {

// Put before a string that a spreadsheet would run as a formula. The reader removes it from a table
// with typed names, so a string that starts with the guard gets one too.
constexpr char kFormulaGuard = '\'';

// A spreadsheet's row of totals would otherwise load with a string key. `option` sets the key's
// type.
absl::Status CheckNotTotal(const CsvRecord& last_row, size_t key_column, std::string_view option);

// Turns some columns of each batch of rows into a tensor.
class ColumnReader {
 public:
  ColumnReader(const CsvTable& table, std::vector<size_t> columns, const Selection& selection,
               const ReadOptions& options);

  bool is_declared() const { return declared_.has_value(); }
  // Whether the cells of the first column hold vectors of numbers.
  bool has_vectors() const { return vector_shapes_[0].has_value(); }
  std::string origin() const;

  absl::StatusOr<Tensor> Read(const std::vector<CsvRecord>& rows);

 private:
  absl::Status CheckDecimalPoints(std::span<const Cell> cells, CellParser::Locate locate) const;
  absl::Status CheckStrings(const std::vector<CsvRecord>& rows);
  std::optional<Shape> FindVectorShape(std::span<const CsvRecord> rows, size_t column) const;
  std::string Location(const CsvRecord& row, size_t column) const;

  const std::optional<CsvRecord> header_;
  const std::vector<size_t> columns_;
  const std::optional<TensorSpec> declared_;
  const bool has_typed_names_;
  const bool decimal_comma_;
  const bool has_semicolons_;
  // Empty if the user has already chosen the columns.
  const std::string_view columns_option_;
  CellParser parser_;
  // The result of FindVectorShape for each of `columns_`.
  std::vector<std::optional<Shape>> vector_shapes_;
  // For each element of a row, the column that holds it.
  std::vector<size_t> cell_columns_;
  // Empty if the user has said what spaces are.
  std::vector<PaddingCheck> padding_checks_;
};

}  // namespace tensorops::cli
