// Tensors and maps as CSV or TSV. Each row of the table is a row of the tensor, or an entry.

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "client/formats/csv_columns.h"
#include "client/formats/csv_key.h"
#include "client/formats/csv_padding.h"
#include "client/formats/csv_table.h"
#include "client/formats/files.h"
#include "client/io/text.h"
#include "core/base/status.h"
#include "core/tensor/shape.h"

namespace tensorops::cli {
namespace {

// Put before a string that a spreadsheet would run as a formula. The reader removes it from a table
// with typed names, so a string that starts with the guard gets one too.
constexpr char kFormulaGuard = '\'';

bool NeedsGuard(std::string_view text) {
  const size_t first = text.find_first_not_of(' ');
  return first != text.npos && std::string_view("=+-@\t\r\n'").find(text[first]) != text.npos;
}

void AppendFields(const Tensor& rows, size_t row, char delimiter, std::string& line) {
  const size_t width = rows.size() / CountRows(rows);
  for (size_t i = row * width; i < (row + 1) * width; ++i) {
    const std::string text = ElementText(rows, i);
    if (rows.dtype() == DType::kString) {
      line += QuoteCsv(NeedsGuard(text) ? kFormulaGuard + text : text);
    } else {
      line += text;
    }
    line += delimiter;
  }
}

absl::Status WriteHeader(Output& output, char delimiter, const std::vector<std::string>& names) {
  if (names.empty()) return InvalidArgument("rows without elements make no table; use npy or pb");
  return output.Write(fmt::format("{}", fmt::join(names, std::string(1, delimiter))));
}

// A line is ended only when the next one starts, or by Finish. So an export that fails into a pipe
// lacks its last line ending, and is refused by the reader.
class CsvWriter final : public TensorWriter, public MapWriter {
 public:
  CsvWriter(Output& output, char delimiter) : output_(output), delimiter_(delimiter) {}

  absl::Status Write(const Tensor& rows) override { return WriteSideBySide({rows}); }
  absl::Status Write(const MapEntries& entries) override {
    return WriteSideBySide({entries.keys, entries.values});
  }
  absl::Status Finish() override { return output_.Write("\n"); }

 private:
  absl::Status WriteSideBySide(std::initializer_list<Tensor> tensors) {
    std::string line;
    for (size_t row = 0; row < CountRows(*tensors.begin()); ++row) {
      line = "\n";
      for (const Tensor& tensor : tensors) AppendFields(tensor, row, delimiter_, line);
      line.pop_back();
      RETURN_IF_ERROR(output_.Write(line));
    }
    return absl::OkStatus();
  }

  Output& output_;
  const char delimiter_;
};

// Whether `text` is like 3.400, which is 3400 in the locales whose tables have semicolons.
bool MayHaveThousandsPoint(std::string_view text) {
  if (text.starts_with('-')) text.remove_prefix(1);
  const size_t point = text.find('.');
  return point >= 1 && point <= 3 && text.size() == point + 4 && text[0] != '0' &&
         IsWholeNumber(text.substr(0, point)) && IsWholeNumber(text.substr(point + 1));
}

// Turns some columns of each batch of rows into a tensor.
class ColumnReader {
 public:
  ColumnReader(const CsvTable& table, std::vector<size_t> columns, const Selection& selection,
               const ReadOptions& options)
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

  bool is_declared() const { return declared_.has_value(); }

  std::string origin() const {
    const auto name = [&](size_t column) {
      return fmt::format(
          "{}{}", column + 1,
          header_ && header_->has(column) ? " (" + Quoted((*header_)[column]) + ")" : "");
    };
    if (columns_.size() == 1) return "column " + name(columns_[0]);
    return fmt::format("{} columns, {} to {}", columns_.size(), name(columns_.front()),
                       name(columns_.back()));
  }

  absl::StatusOr<Tensor> Read(const std::vector<CsvRecord>& rows) {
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
          cells.push_back({text});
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

 private:
  // Passes if any one number, such as 0.5, shows that the points are decimal points.
  absl::Status CheckDecimalPoints(std::span<const Cell> cells, CellParser::Locate locate) const {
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

  absl::Status CheckStrings(const std::vector<CsvRecord>& rows) {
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
  std::optional<Shape> FindVectorShape(std::span<const CsvRecord> rows, size_t column) const {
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

  std::string Location(const CsvRecord& row, size_t column) const {
    const std::string location = fmt::format("line {}, column {}", row.line, column + 1);
    if (!header_ || !header_->has(column)) return location;
    return fmt::format("{} ({})", location, Quoted((*header_)[column]));
  }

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

class CsvReader final : public TensorReader {
 public:
  CsvReader(CsvTable table, ColumnReader columns)
      : table_(std::move(table)), columns_(std::move(columns)) {}

  absl::StatusOr<std::optional<Tensor>> Next() override {
    ASSIGN_OR_RETURN(const std::vector<CsvRecord> rows, table_.NextRows());
    if (std::exchange(started_, true) && rows.empty()) return std::optional<Tensor>();
    ASSIGN_OR_RETURN(Tensor batch, columns_.Read(rows));
    return std::optional(std::move(batch));
  }

  std::string origin() const override { return columns_.origin(); }
  HeaderLikelihood header_likelihood() const override { return table_.header_likelihood(); }

 private:
  CsvTable table_;
  ColumnReader columns_;
  bool started_ = false;
};

// A column that is asked for by name proves that there is a header.
void NoteNamedColumns(const Selection& selection, ReadOptions& options) {
  for (const std::string& column : selection.columns) {
    const bool is_name = column.find_first_not_of("0123456789-") != column.npos;
    if (is_name && !options.has_header) options.has_header = true;
  }
}

std::vector<size_t> OtherColumns(size_t width, const std::vector<size_t>& taken) {
  std::vector<size_t> columns(width);
  std::iota(columns.begin(), columns.end(), 0);
  for (const size_t column : taken) std::erase(columns, column);
  return columns;
}

// A spreadsheet's row of totals would otherwise load as an entry with a string key.
absl::Status CheckNotTotal(const CsvRecord& last_row, size_t key_column) {
  const std::string_view key = last_row[key_column];
  if (key != "Total" && key != "TOTAL" && key != "Totals" && key != "Grand Total") {
    return absl::OkStatus();
  }
  return InvalidArgument(
      "line {} looks like a row of totals; remove it, or give --key-type string to keep {} as a "
      "key",
      last_row.line, Quoted(key));
}

// One column gives a vector, and several a matrix.
template <char kDelimiter>
StatusOrPtr<TensorReader> MakeCsvReader(Input& input, const ReadOptions& given,
                                        const Selection& selection) {
  ReadOptions options = given;
  NoteNamedColumns(selection, options);
  ASSIGN_OR_RETURN(CsvTable table, CsvTable::Open(input, options, kDelimiter));
  if (table.width() == 0) return InvalidArgument("it is empty");
  std::vector<size_t> columns = OtherColumns(table.width(), {});
  if (!selection.columns.empty()) {
    ASSIGN_OR_RETURN(columns, FindColumns(selection.columns, table.header(), table.width()));
  } else if (const size_t indexes = table.CountIndexColumns(); indexes > 0) {
    const std::string_view option = selection.columns_option;
    return InvalidArgument(
        "line {}, column 1 has no name, like an index that pandas adds; give {} {}-{} to leave it "
        "out",
        table.header()->line, option.starts_with("--") ? option : "--columns", indexes + 1,
        table.width());
  }
  ColumnReader reader(table, std::move(columns), selection, options);
  return {std::make_unique<CsvReader>(std::move(table), std::move(reader))};
}

template <char kDelimiter>
StatusOrPtr<TensorWriter> MakeCsvWriter(Output& output, const TensorSpec& spec) {
  RETURN_IF_ERROR(
      WriteHeader(output, kDelimiter, TypedNames("value", RowSpec(spec.dtype, spec.shape))));
  return {std::make_unique<CsvWriter>(output, kDelimiter)};
}

// By default the value is every column but the key and an unnamed index.
template <char kDelimiter>
absl::Status ReadCsvMap(Input& input, const ReadOptions& given, const MapSelection& selection,
                        MapSink& sink) {
  ReadOptions options = given;
  NoteNamedColumns(selection.keys, options);
  NoteNamedColumns(selection.values, options);
  ASSIGN_OR_RETURN(CsvTable table, CsvTable::Open(input, options, kDelimiter));
  if (table.width() == 0) return absl::OkStatus();
  if (table.header_likelihood() == HeaderLikelihood::kLikely) {
    return InvalidArgument(
        "line {} could be a header, in which pandas has named a column 0, or a row; give --header "
        "or --no-header",
        table.sample().front().line);
  }
  ASSIGN_OR_RETURN(const std::vector<size_t> key_columns, ChooseKeyColumns(table, selection.keys));
  std::vector<size_t> value_columns = OtherColumns(table.width(), key_columns);
  if (!selection.values.columns.empty()) {
    ASSIGN_OR_RETURN(value_columns,
                     FindColumns(selection.values.columns, table.header(), table.width()));
  } else if (const size_t indexes = table.CountIndexColumns();
             !value_columns.empty() && value_columns.back() >= indexes) {
    std::erase_if(value_columns, [&](size_t column) { return column < indexes; });
  }
  if (value_columns.empty()) {
    // A row wider than the first is the better explanation, so look for one.
    RETURN_IF_ERROR(table.NextRows().status());
    return InvalidArgument(
        "it has {}, which leaves none for the values; is --delimiter needed, or --input-format "
        "vocab?",
        Counted(table.width(), "column", "columns"));
  }
  ColumnReader keys(table, key_columns, selection.keys, options);
  ColumnReader values(table, std::move(value_columns), selection.values, options);
  ASSIGN_OR_RETURN(std::vector<CsvRecord> rows, table.NextRows());
  if (rows.empty() && !(keys.is_declared() && values.is_declared())) return absl::OkStatus();
  sink.TakeSummary({table.layout(), keys.origin(), values.origin()});

  BatchFeeder feeder(selection, sink);
  CsvRecord last_row;
  do {
    ASSIGN_OR_RETURN(const Tensor key_batch, keys.Read(rows));
    ASSIGN_OR_RETURN(const Tensor value_batch, values.Read(rows));
    RETURN_IF_ERROR(feeder.Feed(key_batch, value_batch));
    if (!rows.empty()) last_row = std::move(rows.back());
    ASSIGN_OR_RETURN(rows, table.NextRows());
  } while (!rows.empty());
  if (selection.keys.type.dtype || !last_row.has(key_columns.front())) return absl::OkStatus();
  // An export quotes every string, unlike a spreadsheet that adds a row of totals to one.
  if (keys.is_declared() && last_row.fields[key_columns.front()].is_quoted) return absl::OkStatus();
  return CheckNotTotal(last_row, key_columns.front());
}

template <char kDelimiter>
StatusOrPtr<MapWriter> MakeCsvMapWriter(Output& output, const MapInfo& info) {
  std::vector<std::string> names = TypedNames("key", info.spec->key);
  for (std::string& name : TypedNames("value", info.spec->value)) names.push_back(std::move(name));
  RETURN_IF_ERROR(WriteHeader(output, kDelimiter, names));
  return {std::make_unique<CsvWriter>(output, kDelimiter)};
}

template <char kDelimiter>
constexpr Format TableFormat(std::string_view name) {
  return {.name = name,
          .has_columns = true,
          .read_tensor = MakeCsvReader<kDelimiter>,
          .write_tensor = MakeCsvWriter<kDelimiter>,
          .read_map = ReadCsvMap<kDelimiter>,
          .write_map = MakeCsvMapWriter<kDelimiter>};
}

}  // namespace

const Format kCsv = TableFormat<','>("csv");
const Format kTsv = TableFormat<'\t'>("tsv");

}  // namespace tensorops::cli
