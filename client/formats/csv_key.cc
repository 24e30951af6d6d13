#include "client/formats/csv_key.h"

#include <absl/strings/ascii.h>

#include <algorithm>

#include "client/formats/csv_columns.h"
#include "core/base/status.h"
#include "core/tensor/visit.h"

namespace tensorops::cli {
namespace {

template <typename Matches>
bool AllCells(const CsvTable& table, size_t column, Matches matches) {
  return !table.sample().empty() &&
         std::all_of(table.sample().begin(), table.sample().end(),
                     [&](const CsvRecord& row) { return matches(row[column]); });
}

// An unnamed index may be only the numbers of rows, perhaps of those that a filter left. Gives a
// column that could then be the key.
std::optional<size_t> FindOtherKeyCandidate(const CsvTable& table) {
  const auto is_row_number = [](std::string_view text) {
    return IsWholeNumber(text) && text.size() < 10;
  };
  const auto could_be_key = [](std::string_view text) {
    return IsIntegral(text) || !(IsNumber(text) || IsFormattedNumber(text) || IsVector(text));
  };
  const size_t indexes = table.CountIndexColumns();
  if (indexes == 0 || !AllCells(table, 0, is_row_number)) return std::nullopt;
  // A lone column is the value.
  if (indexes + 1 == table.width() && indexes == 1) return std::nullopt;
  for (size_t column = 1; column < table.width(); ++column) {
    if (AllCells(table, column, could_be_key)) return std::max(column, indexes);
  }
  return std::nullopt;
}

std::string LowerCaseName(const CsvTable& table, size_t column) {
  return table.header() ? absl::AsciiStrToLower(std::string((*table.header())[column])) : "";
}

// The only column that is named like an id, unless the first column is an index.
std::optional<size_t> FindOnlyIdColumn(const CsvTable& table) {
  std::vector<size_t> found;
  for (size_t column = 0; column < table.width(); ++column) {
    const std::string name = LowerCaseName(table, column);
    if (name == "id" || name.ends_with("_id") || name.ends_with(" id")) found.push_back(column);
  }
  if (found.size() != 1 || table.CountIndexColumns() > 0) return std::nullopt;
  return found[0];
}

// For a table that does not start with an ambiguous index.
absl::StatusOr<size_t> GuessKeyColumn(const CsvTable& table, const TypeChoice& type) {
  const auto lacks_point = [](std::string_view text) { return text.find('.') == text.npos; };
  const bool has_vectors =
      table.width() > 1 && AllCells(table, 0, IsVector) && !AllCells(table, 0, lacks_point);
  const size_t id = FindOnlyIdColumn(table).value_or(0);
  const DType dtype = type.dtype.value_or(type.expected_dtype.value_or(DType::kInt64));
  if (id > 0 && IsInteger(dtype) && (has_vectors || AllCells(table, 0, IsNumber))) {
    if (!AllCells(table, 0, IsIntegral)) return id;
    if (LowerCaseName(table, id) == "id") {
      return InvalidArgument("the key could be column 1 ({}) or column {} ({}); give --key-columns",
                             Quoted((*table.header())[0]), id + 1, Quoted((*table.header())[id]));
    }
  }
  if (has_vectors && !type.dtype && dtype != DType::kString) {
    return InvalidArgument("column 1 has vectors, which are unlikely keys; give --key-columns");
  }
  return 0;
}

}  // namespace

absl::StatusOr<std::vector<size_t>> ChooseKeyColumns(const CsvTable& table,
                                                     const Selection& selection) {
  const auto& header = table.header();
  if (!selection.columns.empty()) return FindColumns(selection.columns, header, table.width());
  if (auto named = FindColumns({"key"}, header, table.width()); named.ok()) return named;
  if (const std::optional<size_t> candidate = FindOtherKeyCandidate(table)) {
    return InvalidArgument(
        "line {}, column 1 is unnamed, like the index of row numbers that pandas adds; give "
        "--key-columns 1 to use it as the key, or name another, such as {}",
        header->line, Quoted((*header)[*candidate]));
  }
  ASSIGN_OR_RETURN(const size_t column, GuessKeyColumn(table, selection.type));
  return std::vector<size_t>{column};
}

}  // namespace tensorops::cli
