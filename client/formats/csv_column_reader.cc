#include "client/formats/csv_column_reader.h"

#include <algorithm>
#include <utility>

#include "client/formats/csv_columns.h"
#include "client/io/text.h"
#include "core/base/status.h"
#include "core/tensor/shape.h"

namespace tensorops::cli {
namespace {

// Whether `text` is like 3.400, which is 3400 in the locales whose tables have semicolons.
bool MayHaveThousandsPoint(std::string_view text) {
  if (text.starts_with('-')) text.remove_prefix(1);
  const size_t point = text.find('.');
  return point >= 1 && point <= 3 && text.size() == point + 4 && text[0] != '0' &&
         IsWholeNumber(text.substr(0, point)) && IsWholeNumber(text.substr(point + 1));
}

}  // namespace

absl::Status CheckNotTotal(const CsvRecord& last_row, size_t key_column, std::string_view option) {
  const std::string_view key = last_row[key_column];
  if (key != "Total" && key != "TOTAL" && key != "Totals" && key != "Grand Total") {
    return absl::OkStatus();
  }
  return InvalidArgument(
      "line {} looks like a row of totals; remove it, or give {} string to keep {} as a key",
      last_row.line, option, Quoted(key));
}

ColumnReader::ColumnReader(const CsvTable& table, std::vector<size_t> columns,
                           const Selection& selection, const ReadOptions& options)
    : header_(table.header()),
      columns_(std::move(columns)),
      declared_(header_ ? DeclaredSpec(*header_, columns_) : std::nullopt),
      has_typed_names_(header_ && HasTypedNames(*header_)),
      decimal_comma_(options.decimal_comma),
      has_semicolons_(table.delimiter() == ';'),
      columns_option_(selection.columns.empty() ? selection.columns_option : ""),
      parser_(selection.type, declared_ ? std::optional(declared_->dtype) : std::nullopt),
      vector_shapes_(columns_.size()) {
  const bool takes_vectors = !has_typed_names_ && !decimal_comma_ && !selection.type.is_key &&
                             parser_.dtype() != DType::kString;
  const bool is_padded = table.is_padded();
  for (size_t i = 0; i < columns_.size(); ++i) {
    if (!options.is_verbatim) padding_checks_.emplace_back(columns_[i], is_padded);
    if (takes_vectors) vector_shapes_[i] = FindVectorShape(table.sample(), columns_[i]);
    const size_t cells = *CountElements(vector_shapes_[i].value_or(Shape()));
    cell_columns_.insert(cell_columns_.end(), cells, columns_[i]);
  }
}

std::string ColumnReader::origin() const {
  const auto name = [&](size_t column) {
    return fmt::format(
        "{}{}", column + 1,
        header_ && header_->has(column) ? " (" + Quoted((*header_)[column]) + ")" : "");
  };
  if (columns_.size() == 1) return "column " + name(columns_[0]);
  return fmt::format("{} columns, {} to {}", columns_.size(), name(columns_.front()),
                     name(columns_.back()));
}

absl::StatusOr<Tensor> ColumnReader::Read(const std::vector<CsvRecord>& rows) {
  std::vector<Cell> cells;
  const size_t width = cell_columns_.size();
  cells.reserve(std::min(rows.size() * width, kBatchBytes));
  size_t failed_cell = 0;
  const auto locate = [&](size_t index) {
    failed_cell = index;
    return Location(rows[index / width], cell_columns_[index % width]);
  };
  for (const CsvRecord& row : rows) {
    for (size_t i = 0; i < columns_.size(); ++i) {
      const size_t column = columns_[i];
      if (!row.has(column)) return InvalidArgument("{} has no value", Location(row, column));
      std::string_view text = row[column];
      if (has_typed_names_ && text.starts_with(kFormulaGuard)) text.remove_prefix(1);
      if (!vector_shapes_[i]) {
        cells.emplace_back(text);
      } else if (SplitVector(text, cells) != vector_shapes_[i]) {
        return InvalidArgument(
            "{} is {}, but needs to be a vector of the shape {} like the others; {} string keeps "
            "it as text",
            Location(row, column), Quoted(text), ShapeText(*vector_shapes_[i]),
            parser_.choice().option.empty() ? "the dtype" : parser_.choice().option);
      }
    }
  }
  Shape shape = {std::ssize(rows)};
  if (columns_.size() > 1) {
    shape.push_back(std::ssize(cell_columns_));
  } else if (vector_shapes_[0]) {
    shape = Concatenate(shape, *vector_shapes_[0]);
  }
  if (declared_) shape = BatchShape(rows.size(), *declared_);

  const bool infers_dtype = !parser_.dtype();
  absl::StatusOr<Tensor> batch = parser_.Parse(
      cells, std::move(shape), locate, {.decimal_comma = decimal_comma_, .marks_missing = true});
  if (!batch.ok()) {
    // If a column fails in its first row, the user may not have meant to read it.
    if (failed_cell >= width || columns_option_.empty()) return batch;
    return InvalidArgument("{}; {} chooses other columns", MessageOf(batch.status()),
                           columns_option_);
  }
  if (batch->dtype() == DType::kString) RETURN_IF_ERROR(CheckStrings(rows));
  if (infers_dtype && has_semicolons_ && batch->dtype() == DType::kFloat) {
    RETURN_IF_ERROR(CheckDecimalPoints(cells, locate));
  }
  return batch;
}

// Passes if any one number, such as 0.5, shows that the points are decimal points.
absl::Status ColumnReader::CheckDecimalPoints(std::span<const Cell> cells,
                                              CellParser::Locate locate) const {
  std::optional<size_t> first;
  for (size_t i = 0; i < cells.size(); ++i) {
    if (cells[i].text.find('.') == std::string_view::npos) continue;
    if (!MayHaveThousandsPoint(cells[i].text)) return absl::OkStatus();
    if (!first) first = i;
  }
  if (!first) return absl::OkStatus();
  return InvalidArgument(
      "{} is {}, whose point could group thousands in a table with semicolons; save the numbers "
      "without grouping, or give {} float32 if it is a decimal point",
      locate(*first), Quoted(cells[*first].text),
      parser_.choice().option.empty() ? "the dtype" : parser_.choice().option);
}

absl::Status ColumnReader::CheckStrings(const std::vector<CsvRecord>& rows) {
  for (const CsvRecord& row : rows) {
    for (PaddingCheck& check : padding_checks_) RETURN_IF_ERROR(check.Add(row));
    for (const size_t column : columns_) {
      // Only the command's own tables hold strings that are not text.
      if (has_typed_names_ || IsUtf8(row[column])) continue;
      return InvalidArgument("{} is {}, which is not UTF-8; save the table as CSV in UTF-8",
                             Location(row, column), Quoted(row[column]));
    }
  }
  return absl::OkStatus();
}

// The shape of the vectors in a column's cells, or nothing if it holds scalars. If the chosen
// type has a shape, ambiguous cells such as "1 234" count as vectors.
std::optional<Shape> ColumnReader::FindVectorShape(std::span<const CsvRecord> rows,
                                                   size_t column) const {
  const TypeChoice& type = parser_.choice();
  const bool is_expected =
      columns_.size() == 1 &&
      CountElements(type.shape.value_or(type.expected_shape.value_or(Shape()))).value_or(0) > 1;
  std::optional<Shape> shape;
  size_t vectors = 0;
  size_t numbers = 0;
  std::vector<Cell> cells;
  for (const CsvRecord& row : rows) {
    if (IsNumber(row[column])) {
      ++numbers;
    } else if (is_expected || IsVector(row[column])) {
      if (!shape) shape = SplitVector(row[column], cells);
      ++vectors;
    }
  }
  return 2 * vectors >= rows.size() && vectors > numbers && !cells.empty() ? shape : std::nullopt;
}

std::string ColumnReader::Location(const CsvRecord& row, size_t column) const {
  const std::string location = fmt::format("line {}, column {}", row.line, column + 1);
  if (!header_ || !header_->has(column)) return location;
  return fmt::format("{} ({})", location, Quoted((*header_)[column]));
}

}  // namespace tensorops::cli
