#include "client/formats/csv_table.h"
#include <absl/strings/ascii.h>
#include <algorithm>
#include <array>
#include <functional>
#include <future>
#include <map>
#include <span>
#include <tuple>
#include <utility>
#include "client/formats/csv_columns.h"
#include "client/formats/format.h"
#include "client/io/cells.h"
#include "client/io/lines.h"
#include "client/io/text.h"
#include "core/base/bytes.h"
#include "core/base/status.h"

namespace tensorops::cli {
namespace {

using Rows = std::span<const CsvRecord>;

constexpr size_t kSampleBytes = 256 * kKiB;
constexpr size_t kSampleRows = 100;

// Accepts 1,5 and $3 too, so that CellParser gets to explain what is wrong with them.
bool LooksNumeric(std::string_view text) {
  return IsNumber(text) || IsFormattedNumber(text) || IsVector(text);
}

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

// Whether the delimiter has cut a vector apart, or has left a tab where a row was to be cut.
bool IsSplitWrongly(const CsvRecord& row) {
  for (size_t column = 0; column < row.size(); ++column) {
    const std::string_view field = row[column];
    const size_t mark = field.find_last_of("\t[{");
    if (mark != field.npos && IsNumber(field.substr(mark + 1))) return true;
  }
  return false;
}

// The delimiter that cuts the most rows alike, and of those, into the largest share of numbers.
char ChooseDelimiter(std::string_view sample, const ReadOptions& options) {
  char best = ',';
  std::tuple<size_t, double> best_score = {0, 0};
  for (const char delimiter : {'\t', ';', '|', ','}) {
    Input input = Input::FromBytes("", sample);
    CsvRecordReader reader(input, delimiter, options);
    std::vector<CsvRecord> rows;
    double numeric_share = 0;
    while (rows.size() < kSampleRows) {
      std::optional<CsvRecord> row = reader.Next().value_or(std::nullopt);
      if (!row) break;
      if (!IsSplitWrongly(*row))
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
  // The skipped comments, by line number.
  std::map<int64_t, std::string> comments;
};

// Skips a byte-order mark, Excel's "sep=;" and "# comments". A key such as #tag is not a comment.
absl::StatusOr<Preamble> SkipPreamble(Input& input, bool is_verbatim) {
  ASSIGN_OR_RETURN(std::string_view start, input.Peek(kSampleBytes));
  const std::string_view first_line = start.substr(0, start.find_first_of("\r\n"));
  if (first_line.find('\0') != first_line.npos) {
    return InvalidArgument(
        "line 1 is not UTF-8 text; save the table as CSV in UTF-8, or give --input-format");
  }
  std::string_view rest = WithoutByteOrderMark(start);
  Preamble preamble;
  for (size_t end; (end = rest.find_first_of("\r\n")) != rest.npos; ++preamble.lines) {
    const std::string_view line = rest.substr(0, end);
    if (line.starts_with("sep=") && line.size() == 5) {
      preamble.delimiter = line.back();
    } else if (!is_verbatim && (line == "#" || line.starts_with("# "))) {
      preamble.comments[preamble.lines + 1] = line;
    } else if (!line.empty()) {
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
  // An index's name is left empty, and no row of data starts so.
  if (!first.has(0) && numbers > 0 && counting == numbers) return true;
  const bool may_be_counting = counting == numbers && numbers > 1 && has_fractions;
  if (numbers > 0 && names == 0 && !may_be_counting) return false;
  return InvalidArgument(
      "line {}, which starts with {}, could be a header or a row; give --header or --no-header",
      first.line, Quoted(first[0]));
}

bool IsUsualKeyName(const std::string& name) {
  constexpr std::array kKeyNames = {"id", "key", "index", "name", "token", "word"};
  return name.ends_with("_id") || std::count(kKeyNames.begin(), kKeyNames.end(), name) != 0;
}

// Whether a first row that was taken for data could be pandas's column names 0, 1, 2... pandas
// writes each float with a point, so a whole number above only floats or only words is likely a
// name.
HeaderLikelihood RateFirstRowAsHeader(Rows rows) {
  const CsvRecord& first = rows.front();
  const Rows below = rows.subspan(1, std::min(rows.size() - 1, kSampleRows));
  size_t counted = 0;
  bool looks_like_name = IsUsualKeyName(absl::AsciiStrToLower(std::string(first[0])));
  for (size_t column = 0; column < first.size(); ++column) {
    if (!LooksNumeric(first[column])) continue;
    if (first[column] != std::to_string(counted++)) return HeaderLikelihood::kNone;
    looks_like_name |= std::none_of(below.begin(), below.end(), [&](const CsvRecord& row) {
      return IsWholeNumber(row[column]);
    });
  }
  if (counted == 0 || below.empty()) return HeaderLikelihood::kNone;
  return looks_like_name ? HeaderLikelihood::kLikely : HeaderLikelihood::kPossible;
}

absl::Status CouldBeVerbatim(int64_t line, std::string_view cause) {
  return InvalidArgument("line {} {}; give --verbatim to keep it, or else --no-verbatim", line,
                         cause);
}

// In a vocabulary without a header, # is a token like any other.
absl::Status CheckComments(const Preamble& preamble, const CsvRecord& row, char delimiter) {
  for (const auto& comment : preamble.comments) {
    const std::vector<std::string> fields = SplitList(comment.second, delimiter);
    if (fields.size() == row.size() && !LooksNumeric(row[0]) &&
        (fields.size() > 1 || comment.second == "#") &&
        std::all_of(fields.begin() + 1, fields.end(), IsNumber)) {
      return CouldBeVerbatim(comment.first, "starts with #, which could be a key or a comment");
    }
  }
  return absl::OkStatus();
}

// Whether a field has spaces around it that cannot be data, since it is a number or is quoted.
bool HasPadding(const CsvRecord& row) {
  for (size_t column = 0; column < row.size(); ++column) {
    const CsvRecord::Field& field = row.fields[column];
    if (field.has_spaces() && (field.is_quoted || LooksNumeric(row[column]))) return true;
  }
  return false;
}

// Counts the title rows: those with a single field of text, above a wider table's header.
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

absl::StatusOr<CsvTable> CsvTable::Open(Input& input, const ReadOptions& options,
                                        char usual_delimiter) {
  const bool is_verbatim = options.is_verbatim.value_or(false);
  ASSIGN_OR_RETURN(const Preamble preamble, SkipPreamble(input, is_verbatim));
  ASSIGN_OR_RETURN(const std::string_view sample, input.Peek(kSampleBytes));
  std::optional<char> delimiter = options.delimiter ? options.delimiter : preamble.delimiter;
  const bool is_tsv = usual_delimiter == '\t' && sample.find('\t') != sample.npos;
  if (!delimiter) delimiter = is_tsv ? '\t' : ChooseDelimiter(sample, options);
  // A single column of 1,5 has no delimiter at all.
  if (options.decimal_comma && !options.delimiter && delimiter == ',' &&
      sample.find('"') == sample.npos) {
    delimiter = ';';
  }

  CsvTable table;
  table.delimiter_ = *delimiter;
  table.records_ =
      std::make_unique<CsvRecordReader>(input, *delimiter, options, preamble.lines + 1);
  ASSIGN_OR_RETURN(std::vector<CsvRecord> rows, table.ReadBatch());
  if (rows.empty()) return table;
  if (!options.delimiter && rows.front().size() == 1 && HasSpacedNumbers(rows.front()[0])) {
    return InvalidArgument(
        "line {} has numbers between spaces; give --delimiter ' ', or ',' if it is one string, or "
        "--input-format glove or word2vec",
        rows.front().line);
  }
  if (options.has_header != false) {
    rows.erase(rows.begin(), rows.begin() + static_cast<ptrdiff_t>(CountTitles(rows)));
  }
  table.width_ = rows.front().size();
  table.first_line_ = rows.front().line;
  ASSIGN_OR_RETURN(const bool has_header,
                   options.has_header ? *options.has_header : StartsWithHeader(rows));
  table.quotes_may_be_data_ = !options.is_verbatim && !HasTypedNames(rows.front());
  if (!has_header && !options.has_header) table.header_likelihood_ = RateFirstRowAsHeader(rows);
  if (!has_header && !options.is_verbatim) {
    RETURN_IF_ERROR(CheckComments(preamble, rows.front(), *delimiter));
  }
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
  if (records_->lacks_last_line_ending() && header_ && HasTypedNames(*header_)) {
    return InvalidArgument(
        "it is cut short: an export, as its typed column names show it to be, ends with a line "
        "ending; add one if the file is complete");
  }
  for (const CsvRecord& row : rows) {
    if (row.size() > width_) {
      return InvalidArgument("line {} has {} fields, but line {} has {}", row.line, row.size(),
                             first_line_, width_);
    }
    if (quotes_may_be_data_ && row.bytes.find('\n') != row.bytes.npos)
      RETURN_IF_ERROR(CheckQuotes(row));
  }
  return rows;
}

absl::StatusOr<CsvRecord> CsvTable::ForEachBatch(
    std::vector<CsvRecord> rows,
    absl::FunctionRef<absl::Status(const std::vector<CsvRecord>&)> convert,
    absl::FunctionRef<absl::Status()> deliver) {
  while (true) {
    std::future<absl::Status> converted = std::async(std::launch::async, convert, std::cref(rows));
    absl::StatusOr<std::vector<CsvRecord>> next = NextRows();
    RETURN_IF_ERROR(converted.get());
    RETURN_IF_ERROR(deliver());
    RETURN_IF_ERROR(next.status());
    if (next->empty()) return rows.empty() ? CsvRecord() : std::move(rows.back());
    rows = *std::move(next);
  }
}

// Refuses a quoted field whose lines look like rows. Two unquoted tokens that each contain a quote
// would otherwise swallow all the rows between them.
absl::Status CsvTable::CheckQuotes(const CsvRecord& row) const {
  const auto ends_as_row = [&](const std::string& line) {
    const size_t cut = line.rfind(delimiter_);
    return cut != line.npos && IsNumber(std::string_view(line).substr(cut + 1));
  };
  const auto starts_as_row = [&](const std::string& line) {
    const size_t cut = line.find(delimiter_);
    return cut != line.npos && IsWholeNumber(std::string_view(line).substr(0, cut));
  };
  for (size_t column = 0; column < row.size(); ++column) {
    const std::vector<std::string> lines = SplitList(row[column], '\n');
    if (lines.size() < 2 || IsVector(row[column])) continue;
    if (std::all_of(lines.begin(), lines.end() - 1, ends_as_row) ||
        std::all_of(lines.begin() + 1, lines.end(), starts_as_row)) {
      return CouldBeVerbatim(
          row.line,
          fmt::format("has a quote in column {}, which could be data, or open a field of {} lines",
                      column + 1, lines.size()));
    }
  }
  return absl::OkStatus();
}

std::string CsvTable::layout() const {
  const std::map<char, std::string> names = {
      {',', "commas"}, {'\t', "tabs"}, {';', "semicolons"}, {' ', "spaces"}};
  const auto name = names.find(delimiter_);
  return fmt::format("a table with {} and {} header",
                     name != names.end() ? name->second : Quoted({&delimiter_, 1}),
                     header_ ? "a" : "no");
}

std::span<const CsvRecord> CsvTable::sample() const {
  return {first_rows_.data(), std::min(first_rows_.size(), kSampleRows)};
}

bool CsvTable::is_padded() const {
  const Rows rows = sample();
  if (header_ && std::any_of(header_->fields.begin(), header_->fields.end(),
                             std::mem_fn(&CsvRecord::Field::has_spaces))) {
    return true;
  }
  return 2 * std::count_if(rows.begin(), rows.end(), HasPadding) >= std::ssize(rows);
}

size_t CsvTable::CountIndexColumns() const {
  size_t count = 0;
  // pandas gives that name to an index that it once wrote, when it reads the file again.
  while (header_ && count + 1 < width_ &&
         ((*header_)[count].empty() || (*header_)[count].starts_with("Unnamed: 0"))) {
    ++count;
  }
  return count;
}

absl::StatusOr<std::vector<CsvRecord>> CsvTable::ReadBatch() {
  std::vector<CsvRecord> rows;
  // Detecting the header needs at least two rows, however wide they are.
  for (size_t bytes = 0; bytes < kBatchBytes || rows.size() < 2;) {
    ASSIGN_OR_RETURN(std::optional<CsvRecord> row, records_->Next());
    if (!row) break;
    bytes += row->bytes.size() + row->size() * sizeof(float);
    rows.push_back(*std::move(row));
  }
  return rows;
}

}  // namespace tensorops::cli
