// A table of features as CSV or TSV.

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <deque>
#include <utility>

#include "client/formats/csv_column_reader.h"
#include "client/formats/table_file.h"
#include "client/io/text.h"
#include "core/base/status.h"

namespace tensorops::cli {
namespace {

// Takes a string in single or double quotes from the start of `text`. None if it is not closed, or
// has an escape other than of a quote or a backslash.
std::optional<std::string> TakeQuotedItem(std::string_view& text) {
  std::string item;
  for (size_t i = 1; i < text.size(); ++i) {
    if (text[i] == text[0]) {
      text.remove_prefix(i + 1);
      return item;
    }
    if (text[i] == '\\') {
      ++i;
      if (text.substr(i, 1).find_first_of("\\'\"") != 0) break;
    }
    item += text[i];
  }
  return std::nullopt;
}

// The items between a list's brackets, as Python, NumPy or a database prints them.
bool SplitItems(std::string_view text, std::vector<Cell>& cells, std::deque<std::string>& storage) {
  while (!(text = absl::StripLeadingAsciiWhitespace(text)).empty()) {
    if (text[0] == '\'' || text[0] == '"') {
      std::optional<std::string> item = TakeQuotedItem(text);
      if (!item) return false;
      cells.push_back({storage.emplace_back(*std::move(item)), /*is_string=*/true});
    } else {
      const std::string_view item = text.substr(0, text.find(','));
      text.remove_prefix(item.size());
      cells.push_back({absl::StripAsciiWhitespace(item)});
      const std::string_view word = cells.back().text;
      if (word.empty() || word == "None" || word == "null" || word == "NULL") return false;
    }
    text = absl::StripLeadingAsciiWhitespace(text);
    if (text.starts_with(',')) text.remove_prefix(1);
  }
  return true;
}

// The shape of a list that was written into one cell, whose elements it adds to `cells`. Those may
// point into `storage`. None if `text` is not plainly such a list.
std::optional<Shape> SplitListCell(std::string_view text, std::vector<Cell>& cells,
                                   std::deque<std::string>& storage) {
  const auto is_number = [](const Cell& cell) { return IsNumber(cell.text); };
  std::optional<Shape> shape = SplitVector(text, cells);
  if (shape && std::ranges::all_of(cells, is_number)) return shape;
  cells.clear();
  const std::string ends = text.size() < 2 ? "" : std::string{text.front(), text.back()};
  if (ends == "[]" || ends == "{}") {
    if (const absl::StatusOr<Literal> json = ParseJsonText(text); json.ok()) {
      if (!CollectCells(*json, ShapeOf(*json), cells).ok()) return std::nullopt;
      for (Cell& cell : cells) cell.text = storage.emplace_back(cell.text);
      return ShapeOf(*json);
    }
    if (!SplitItems(text.substr(1, text.size() - 2), cells, storage)) return std::nullopt;
  } else {
    // A comma could part two items, or belong to one.
    if (text.find(',') != text.npos) return std::nullopt;
    for (const std::string_view item : absl::StrSplit(text, '|')) cells.push_back({item});
  }
  return Shape{std::ssize(cells)};
}

class FeatureColumn {
 public:
  FeatureColumn(const CsvTable& table, size_t column, const ColumnChoice& choice,
                const ReadOptions& options)
      : column_(column),
        decimal_comma_(options.decimal_comma),
        scalars_(table, {column}, {choice.type}, options) {
    const std::optional<Shape>& shape = choice.type.expected_shape;
    if (shape ? !shape->empty() : scalars_.has_vectors()) {
      lists_.emplace(std::string((*table.header())[column]), choice);
    }
  }

  absl::StatusOr<Tensor> Read(const std::vector<CsvRecord>& rows) {
    if (!lists_) return scalars_.Read(rows);
    std::deque<std::string> storage;
    std::vector<Cell> cells;
    for (const CsvRecord& row : rows) {
      if (!row.has(column_)) {
        return InvalidArgument("{} has no value; an empty list is []", lists_->Location(row.line));
      }
      cells.clear();
      const std::string_view text = row[column_];
      const std::optional<Shape> shape =
          IsUtf8(text) ? SplitListCell(text, cells, storage) : std::nullopt;
      if (!shape) {
        return InvalidArgument(
            "{} is {}, but needs to be a list in UTF-8 without nulls, such as [1, 2], "
            "['a', 'b'] or a|b",
            lists_->Location(row.line), Quoted(text));
      }
      RETURN_IF_ERROR(lists_->Add(cells, *shape, row.line));
    }
    return lists_->Take({.decimal_comma = decimal_comma_, .marks_missing = true});
  }

 private:
  size_t column_;
  bool decimal_comma_;
  ColumnReader scalars_;
  std::optional<ColumnBuilder> lists_;
};

}  // namespace

absl::Status ReadCsvTable(Input& input, ReadOptions options, char delimiter,
                          const TableSelection& selection, TableSink sink) {
  if (options.has_header == false) return InvalidArgument("a table needs a header");
  options.has_header = true;
  ASSIGN_OR_RETURN(CsvTable table, CsvTable::Open(input, options, delimiter));
  if (table.width() == 0 || !table.header()) return absl::OkStatus();
  std::vector<std::string> header;
  header.reserve(table.width());
  for (size_t i = 0; i < table.width(); ++i) header.emplace_back((*table.header())[i]);
  const auto named = header.begin() + static_cast<std::ptrdiff_t>(table.CountIndexColumns());
  ASSIGN_OR_RETURN(const std::vector<std::string> names, selection.Choose({named, header.end()}));
  std::deque<FeatureColumn> columns;
  for (const std::string& name : names) {
    const auto column = static_cast<size_t>(std::find(named, header.end(), name) - header.begin());
    if (name.empty() || !IsUtf8(name)) {
      return InvalidArgument("column {} needs a name in UTF-8, or --column to leave it out",
                             column + 1);
    }
    columns.emplace_back(table, column, selection.Of(name), options);
  }
  ASSIGN_OR_RETURN(std::vector<CsvRecord> rows, table.NextRows());
  if (rows.empty()) return absl::OkStatus();
  NamedTensors batch;
  const auto convert = [&](const std::vector<CsvRecord>& some) {
    batch.clear();
    for (FeatureColumn& column : columns) {
      ASSIGN_OR_RETURN(Tensor values, column.Read(some));
      batch.emplace_back(names[batch.size()], std::move(values));
    }
    return absl::OkStatus();
  };
  ASSIGN_OR_RETURN(const CsvRecord last_row,
                   table.ForEachBatch(std::move(rows), convert, [&] { return sink(batch); }));
  if (selection.Of(selection.key).type.dtype) return absl::OkStatus();
  const auto key = static_cast<size_t>(std::find(named, header.end(), names[0]) - header.begin());
  return CheckNotTotal(last_row, key, "--type");
}

}  // namespace tensorops::cli
