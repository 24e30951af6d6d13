// Tensors and maps as CSV or TSV. Each row of the table is a row of the tensor, or an entry.

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "client/formats/csv_column_reader.h"
#include "client/formats/csv_columns.h"
#include "client/formats/csv_key.h"
#include "client/formats/csv_table.h"
#include "client/formats/files.h"
#include "client/io/text.h"
#include "core/base/status.h"
#include "core/tensor/shape.h"

namespace tensorops::cli {
namespace {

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
  MapEntries batch;
  const auto convert = [&](const std::vector<CsvRecord>& some) {
    ASSIGN_OR_RETURN(batch.keys, keys.Read(some));
    ASSIGN_OR_RETURN(batch.values, values.Read(some));
    return absl::OkStatus();
  };
  ASSIGN_OR_RETURN(const CsvRecord last_row, table.ForEachBatch(std::move(rows), convert, [&] {
    return feeder.Feed(batch.keys, batch.values);
  }));
  if (selection.keys.type.dtype || !last_row.has(key_columns.front())) return absl::OkStatus();
  // An export quotes every string, unlike a spreadsheet that adds a row of totals to one.
  if (keys.is_declared() && last_row.fields[key_columns.front()].is_quoted) return absl::OkStatus();
  return CheckNotTotal(last_row, key_columns.front(), "--key-type");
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
