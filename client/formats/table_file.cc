#include "client/formats/table_file.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <utility>

#include "client/formats/files.h"
#include "client/io/lines.h"
#include "client/io/text.h"
#include "core/base/status.h"
#include "core/tensor/shape.h"

namespace tensorops::cli {
namespace {

constexpr size_t kMostColumnsInAnError = 12;

// Turns records into batches. The first record names the columns, unless they were chosen.
class RecordBatcher {
 public:
  explicit RecordBatcher(const TableSelection& selection) : selection_(selection) {}

  // `record` must last until Flush.
  absl::Status Add(const Literal& record, int64_t line) {
    if (record.kind != Literal::Kind::kObject) {
      return InvalidArgument("line {} is not an object, with a member for each column", line);
    }
    if (names_.empty()) RETURN_IF_ERROR(Start(record));
    std::vector<bool> is_given(names_.size());
    for (const Literal& member : record.items) {
      const auto column = indexes_.find(member.name);
      if (column == indexes_.end()) {
        if (!selection_.columns.empty()) continue;
        return InvalidArgument("line {} has {}, which the first line lacks; choose with --column",
                               line, Quoted(member.name));
      }
      ColumnBuilder& builder = builders_[column->second];
      if (is_given[column->second])
        return InvalidArgument("{} is repeated", builder.Location(line));
      is_given[column->second] = true;
      const Shape shape = ShapeOf(member);
      cells_.clear();
      if (const absl::Status even = CollectCells(member, shape, cells_); !even.ok()) {
        return WithContext(builder.Location(line), even);
      }
      RETURN_IF_ERROR(builder.Add(cells_, shape, line));
    }
    const auto absent = static_cast<size_t>(std::ranges::find(is_given, false) - is_given.begin());
    if (absent == names_.size()) return absl::OkStatus();
    return InvalidArgument("{} has no value", builders_[absent].Location(line));
  }

  absl::Status Flush(TableSink sink) {
    NamedTensors batch;
    for (size_t i = 0; i < names_.size(); ++i) {
      ASSIGN_OR_RETURN(Tensor rows, builders_[i].Take());
      batch.emplace_back(names_[i], std::move(rows));
    }
    return sink(batch);
  }

 private:
  absl::Status Start(const Literal& record) {
    std::vector<std::string> members;
    members.reserve(record.items.size());
    for (const Literal& member : record.items) members.push_back(member.name);
    ASSIGN_OR_RETURN(names_, selection_.Choose(members));
    builders_.reserve(names_.size());
    for (const std::string& name : names_) {
      indexes_[name] = builders_.size();
      builders_.emplace_back(name, selection_.Of(name));
    }
    return absl::OkStatus();
  }

  const TableSelection& selection_;
  std::vector<std::string> names_;
  std::map<std::string, size_t> indexes_;
  std::vector<ColumnBuilder> builders_;
  std::vector<Cell> cells_;
};

absl::Status ReadTableFormat(Input& input, const ReadOptions& options,
                             const TableSelection& selection, TableSink sink) {
  ASSIGN_OR_RETURN(const Format* const format, ChooseInputFormat(input, options, Purpose::kTable));
  if (format == &kParquet) return ReadParquetTable(input, selection, sink);
  if (format == &kCsv || format == &kTsv) {
    return ReadCsvTable(input, options, format == &kCsv ? ',' : '\t', selection, sink);
  }
  if (format == &kJsonLines || format == &kJson) return ReadJsonLinesTable(input, selection, sink);
  return InvalidArgument("it is {}, but a table needs CSV, TSV, JSON Lines or Parquet",
                         format->name);
}

}  // namespace

ColumnChoice TableSelection::Of(const std::string& column) const {
  const auto chosen = choices.find(column);
  ColumnChoice choice = chosen == choices.end() ? ColumnChoice() : chosen->second;
  choice.type.is_key = column == key;
  return choice;
}

absl::StatusOr<std::vector<std::string>> TableSelection::Choose(
    const std::vector<std::string>& names) const {
  std::vector<std::string> chosen = {key};
  for (const std::string& name : columns.empty() ? names : columns) {
    if (name != key) chosen.push_back(name);
  }
  const std::multiset<std::string_view> present(names.begin(), names.end());
  for (const std::string& name : chosen) {
    if (present.count(name) > 1)
      return InvalidArgument("several columns are named {}", Quoted(name));
    if (present.contains(name)) continue;
    std::vector<std::string> shown;
    for (const std::string& each : names) {
      shown.push_back(shown.size() < kMostColumnsInAnError ? Quoted(each) : "...");
      if (shown.size() > kMostColumnsInAnError) break;
    }
    return InvalidArgument("there is no column {}; it has {}", Quoted(name),
                           fmt::join(shown, ", "));
  }
  return chosen;
}

absl::Status ReadTable(Input& input, const ReadOptions& options, const TableSelection& selection,
                       TableSink sink) {
  return WithContext(input.name(), ReadTableFormat(input, options, selection, sink));
}

absl::Status ReadJsonLinesTable(Input& input, const TableSelection& selection, TableSink sink) {
  LineReader reader(input);
  RecordBatcher batcher(selection);
  while (true) {
    ASSIGN_OR_RETURN(const std::vector<Line> lines, reader.Next());
    if (lines.empty()) return absl::OkStatus();
    std::vector<Literal> records;
    records.reserve(lines.size());
    for (const Line& line : lines) {
      if (line.is_blank()) continue;
      ASSIGN_OR_RETURN(records.emplace_back(), ParseJsonLine(line));
      RETURN_IF_ERROR(batcher.Add(records.back(), line.number));
    }
    if (!records.empty()) RETURN_IF_ERROR(batcher.Flush(sink));
  }
}

ColumnBuilder::ColumnBuilder(std::string name, ColumnChoice choice)
    : name_(std::move(name)),
      fill_(std::move(choice.fill)),
      parser_(choice.type),
      shape_(choice.type.expected_shape) {}

std::string ColumnBuilder::Location(int64_t line) const {
  return fmt::format("line {}, column {}", line, Quoted(name_));
}

absl::Status ColumnBuilder::Add(std::span<const Cell> cells, const Shape& shape, int64_t line) {
  if (!shape_) shape_ = shape;
  if (fill_ && shape.size() == 1) {
    if (shape[0] > shape_->front()) {
      return InvalidArgument("{} has {} elements, but is padded to {}", Location(line), shape[0],
                             shape_->front());
    }
  } else if (shape != *shape_ || cells.empty()) {
    return InvalidArgument("{} has the shape {}, but needs {}{}", Location(line), ShapeText(shape),
                           cells.empty() && shape == *shape_ ? "elements" : ShapeText(*shape_),
                           shape.size() == 1 ? "; --pad takes lists of different lengths" : "");
  }
  cells_.insert(cells_.end(), cells.begin(), cells.end());
  if (fill_) cells_.insert(cells_.end(), static_cast<size_t>(shape_->front() - shape[0]), {*fill_});
  lines_.push_back(line);
  return absl::OkStatus();
}

absl::StatusOr<Tensor> ColumnBuilder::Take(CellDialect dialect) {
  const std::vector<Cell> cells = std::exchange(cells_, {});
  const std::vector<int64_t> lines = std::exchange(lines_, {});
  const auto locate = [&](size_t cell) {
    const bool is_fill = fill_ && cells[cell].text.data() == fill_->data();
    return is_fill ? "the fill of column " + Quoted(name_)
                   : Location(lines[cell / (cells.size() / lines.size())]);
  };
  return parser_.Parse(cells, Concatenate({std::ssize(lines)}, *shape_), locate, dialect);
}

}  // namespace tensorops::cli
