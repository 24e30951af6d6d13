#include "client/cli/io/csv_table.h"

#include <algorithm>
#include <map>
#include <span>
#include <tuple>
#include <utility>

#include "client/cli/io/cells.h"
#include "client/cli/io/csv_columns.h"
#include "client/cli/io/streams.h"
#include "core/base/status.h"

namespace tensorops::cli {
namespace {

using Rows = std::span<const CsvRecord>;

constexpr size_t kSampleBytes = 256 * kKiB;
constexpr size_t kSampleRows = 100;

// Loose enough for 1,5 and $3, whose faults are for the parser to name.
bool LooksNumeric(std::string_view text) { return IsNumber(text) || IsDressedNumber(text); }

size_t CountNumeric(const CsvRecord& row) {
  size_t count = 0;
  for (size_t column = 0; column < row.size(); ++column) count += LooksNumeric(row[column]) ? 1 : 0;
  return count;
}

// The most common width, the wider on a tie, and how many rows have it.
std::pair<size_t, size_t> UsualWidth(Rows rows) {
  std::map<size_t, size_t> counts;
  for (const CsvRecord& row : rows) ++counts[row.size()];
  std::pair<size_t, size_t> usual = {0, 0};
  for (const auto& entry : counts) {
    if (entry.second >= usual.second) usual = entry;
  }
  return usual;
}

// The delimiter that cuts the most rows alike, and of those, into the largest share of numbers.
char ChooseDelimiter(std::string_view sample) {
  char best = ',';
  std::tuple<size_t, double> best_score = {0, 0};
  for (const char delimiter : {'\t', ';', '|', ','}) {
    Input input = Input::FromBytes("", sample);
    CsvRecordReader reader(input, delimiter);
    std::vector<CsvRecord> rows;
    double numeric_share = 0;
    while (rows.size() < kSampleRows) {
      std::optional<CsvRecord> row = reader.Next().value_or(std::nullopt);
      if (!row) break;
      numeric_share += static_cast<double>(CountNumeric(*row)) / static_cast<double>(row->size());
      rows.push_back(*std::move(row));
    }
    const auto [width, rows_alike] = UsualWidth(rows);
    const std::tuple score(width > 1 ? rows_alike : 0, numeric_share);
    if (score > best_score && sample.find(delimiter) != sample.npos) {
      best = delimiter;
      best_score = score;
    }
  }
  return best;
}

struct Preamble {
  int64_t lines = 0;
  std::optional<char> delimiter;
};

// Skips a byte-order mark, Excel's "sep=;" and "# comments". A key such as #tag is not a comment.
absl::StatusOr<Preamble> SkipPreamble(Input& input) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  ASSIGN_OR_RETURN(std::string_view start, input.Peek(kSampleBytes));
  const std::string_view first_line = start.substr(0, start.find_first_of("\r\n"));
  if (first_line.find('\0') != first_line.npos) {
    return InvalidArgument(
        "line 1 is not UTF-8 text; save the table as CSV in UTF-8, or give --input-format");
  }
  std::string_view rest = start;
  if (rest.starts_with(kByteOrderMark)) rest.remove_prefix(kByteOrderMark.size());
  Preamble preamble;
  for (size_t end; (end = rest.find_first_of("\r\n")) != rest.npos; ++preamble.lines) {
    const std::string_view line = rest.substr(0, end);
    if (line.starts_with("sep=") && line.size() == 5) {
      preamble.delimiter = line.back();
    } else if (!line.empty() && line != "#" && !line.starts_with("# ")) {
      break;
    }
    rest.remove_prefix(end + (rest.substr(end).starts_with("\r\n") ? 2 : 1));
  }
  RETURN_IF_ERROR(input.Read(start.size() - rest.size()).status());
  return preamble;
}

// Whether the first of `rows` is a header. It is if it has no number where the rows below do.
absl::StatusOr<bool> StartsWithHeader(Rows rows) {
  const CsvRecord& first = rows.front();
  if (HasTypedNames(first)) return true;
  const Rows below = rows.subspan(1, std::min(rows.size() - 1, kSampleRows));
  size_t numbers = 0;
  size_t names = 0;
  // pandas calls unnamed columns 0, 1, 2 and so on.
  size_t counting = 0;
  bool has_fractions = false;
  for (size_t column = 0; column < first.size(); ++column) {
    size_t filled_below = 0;
    size_t numeric_below = 0;
    for (const CsvRecord& row : below) {
      filled_below += row.has(column) ? 1 : 0;
      numeric_below += LooksNumeric(row[column]) ? 1 : 0;
      has_fractions |= IsNumber(row[column]) && !IsWholeNumber(row[column]);
    }
    if (LooksNumeric(first[column])) {
      counting += first[column] == std::to_string(numbers++) ? 1 : 0;
    } else if (first.has(column) && 2 * numeric_below > filled_below) {
      ++names;
    }
  }
  if (numbers == 0 && names > 0) return true;
  const bool may_be_counting = counting == numbers && numbers > 1 && has_fractions;
  if (numbers > 0 && names == 0 && !may_be_counting) return false;
  return InvalidArgument(
      "line {}, which starts with {}, could be a header or a row; give --header or --no-header",
      first.line, Quoted(first[0]));
}

// The rows of a lone phrase that stand above a wider table's header.
size_t CountTitles(Rows rows) {
  size_t titles = 0;
  while (titles < rows.size() && rows[titles].size() == 1 && !LooksNumeric(rows[titles][0])) {
    ++titles;
  }
  const Rows rest = rows.subspan(titles);
  const bool header_follows =
      titles > 0 && UsualWidth(rest).first > 1 && StartsWithHeader(rest).value_or(false);
  return header_follows ? titles : 0;
}

}  // namespace

absl::StatusOr<CsvTable> CsvTable::Open(Input& input, const ReadOptions& options) {
  ASSIGN_OR_RETURN(const Preamble preamble, SkipPreamble(input));
  ASSIGN_OR_RETURN(const std::string_view sample, input.Peek(kSampleBytes));
  std::optional<char> delimiter = options.delimiter ? options.delimiter : preamble.delimiter;
  const bool is_tsv = options.format == Format::kTsv && sample.find('\t') != sample.npos;
  if (!delimiter) delimiter = is_tsv ? '\t' : ChooseDelimiter(sample);
  // A single column of 1,5 has no delimiter at all.
  if (options.decimal_comma && !options.delimiter && delimiter == ',' &&
      sample.find('"') == sample.npos) {
    delimiter = ';';
  }

  CsvTable table;
  table.records_ = std::make_unique<CsvRecordReader>(input, *delimiter, preamble.lines + 1);
  ASSIGN_OR_RETURN(std::vector<CsvRecord> rows, table.ReadBatch());
  if (rows.empty()) return table;
  if (!options.delimiter && rows.front().size() == 1 && HasSpacedNumbers(rows.front()[0])) {
    return InvalidArgument(
        "line {} has numbers between spaces; give --delimiter ' ', or ',' if it is one string",
        rows.front().line);
  }
  if (options.has_header != false) {
    rows.erase(rows.begin(), rows.begin() + static_cast<ptrdiff_t>(CountTitles(rows)));
  }
  table.width_ = rows.front().size();
  table.first_line_ = rows.front().line;
  ASSIGN_OR_RETURN(const bool has_header,
                   options.has_header ? *options.has_header : StartsWithHeader(rows));
  if (has_header) {
    table.header_ = std::move(rows.front());
    rows.erase(rows.begin());
  }
  table.first_rows_ = std::move(rows);
  return table;
}

absl::StatusOr<std::vector<CsvRecord>> CsvTable::NextRows() {
  std::vector<CsvRecord> rows = std::exchange(first_rows_, {});
  if (rows.empty()) {
    ASSIGN_OR_RETURN(rows, ReadBatch());
  }
  for (const CsvRecord& row : rows) {
    if (row.size() > width_) {
      return InvalidArgument("line {} has {} fields, but line {} has {}", row.line, row.size(),
                             first_line_, width_);
    }
  }
  return rows;
}

absl::StatusOr<std::vector<CsvRecord>> CsvTable::ReadBatch() {
  std::vector<CsvRecord> rows;
  // However wide the rows, the layout needs more than the header to go by.
  for (size_t bytes = 0; bytes < kBatchBytes || rows.size() < 2;) {
    ASSIGN_OR_RETURN(std::optional<CsvRecord> row, records_->Next());
    if (!row) break;
    bytes += row->bytes.size() + row->size() * sizeof(float);
    rows.push_back(*std::move(row));
  }
  return rows;
}

}  // namespace tensorops::cli
