#include "client/formats/csv_table.h"
#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <csv.h>
#include <algorithm>
#include <deque>
#include <map>
#include <span>
#include <tuple>
#include <utility>
#include "client/formats/format.h"
#include "client/io/cells.h"
#include "client/io/text.h"
#include "core/base/bytes.h"
#include "core/base/status.h"
#include "core/tensor/shape.h"

namespace tensorops::cli {
namespace {

constexpr size_t kBlockBytes = 64 * kKiB;
// Without a limit, one unclosed quote would draw all of a huge file into memory.
constexpr size_t kLongestField = 256 * kMiB;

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

struct TypedName {
  std::string_view group;
  Shape index;
  DType dtype;
};

std::optional<TypedName> ParseTypedName(std::string_view name) {
  const size_t colon = name.rfind(':');
  if (colon == name.npos) return std::nullopt;
  const size_t open = std::min(name.find('['), colon);
  const absl::StatusOr<DType> dtype = ParseDType(name.substr(colon + 1));
  const absl::StatusOr<Shape> index = ParseSizes(
      absl::StrReplaceAll(std::string(name.substr(open, colon - open)), {{"[", ""}, {"]", ","}}));
  if (!dtype.ok() || !index.ok()) return std::nullopt;
  return TypedName{name.substr(0, open), *index, *dtype};
}

std::vector<size_t> FindByName(std::string_view name, const CsvRecord& header) {
  std::vector<size_t> columns;
  for (size_t column = 0; column < header.size(); ++column) {
    const std::optional<TypedName> typed = ParseTypedName(header[column]);
    if (header[column] == name || (typed && typed->group == name)) columns.push_back(column);
  }
  return columns;
}

std::vector<size_t> FindByNumber(std::string_view range, size_t width) {
  const std::vector<std::string> ends = SplitList(range, '-');
  size_t first = 0;
  size_t last = 0;
  std::vector<size_t> columns;
  if (ends.size() <= 2 && absl::SimpleAtoi(ends.front(), &first) &&
      absl::SimpleAtoi(ends.back(), &last) && first >= 1 && last <= width) {
    for (size_t number = first; number <= last; ++number) columns.push_back(number - 1);
  }
  return columns;
}

std::string ListNames(const CsvRecord& header) {
  constexpr size_t kShown = 12;
  std::string names;
  for (size_t column = 0; column < std::min(header.size(), kShown); ++column) {
    names += (column == 0 ? "" : ", ") + Quoted(header[column]);
  }
  return header.size() > kShown ? names + ", ..." : names;
}

}  // namespace

struct CsvRecordReader::State {
  State(Input& input, int64_t first_line) : input(input), line(first_line) {
    current.line = first_line;
  }

  static void OnField(void* bytes, size_t size, void* self) {
    State& state = *static_cast<State*>(self);
    const std::string_view text(static_cast<const char*>(bytes), size);
    state.current.fields.push_back({state.current.bytes.size(), size, bytes == nullptr});
    state.current.bytes += text;
    state.line += std::count(text.begin(), text.end(), '\n');
  }

  // Called for each CR and each LF outside quotes.
  static void OnLineEnd(int mark, void* self) {
    State& state = *static_cast<State*>(self);
    std::vector<CsvRecord::Field>& fields = state.current.fields;
    const bool completes_crlf = mark == '\n' && state.last_mark == '\r' && fields.empty();
    if (!completes_crlf) ++state.line;
    state.last_mark = mark;
    while (!fields.empty() && fields.back().is_missing) fields.pop_back();
    // A copy, which is sized once, while `current` keeps its capacity.
    if (!fields.empty()) state.ready.push_back(state.current);
    fields.clear();
    state.current.bytes.clear();
    state.current.line = state.line;
  }

  absl::Status ParseBlock() {
    ASSIGN_OR_RETURN(const std::string_view block, input.Read(kBlockBytes));
    ended = block.empty();
    const bool parsed = ended ? csv_fini(&parser, OnField, OnLineEnd, this) == 0
                              : csv_parse(&parser, block.data(), block.size(), OnField, OnLineEnd,
                                          this) == block.size();
    if (parsed && csv_get_buffer_size(&parser) <= kLongestField) return absl::OkStatus();
    return InvalidArgument(
        "line {}, column {} has a stray or unclosed quote; a field with a quote in it needs quotes "
        "around it, and its own doubled",
        line, current.size() + 1);
  }

  Input& input;
  csv_parser parser = {};
  int64_t line;
  int last_mark = 0;
  CsvRecord current;
  std::deque<CsvRecord> ready;
  bool ended = false;
  absl::Status status;
};

CsvRecordReader::CsvRecordReader(Input& input, char delimiter, int64_t first_line)
    : state_(std::make_unique<State>(input, first_line)) {
  csv_init(&state_->parser, CSV_STRICT | CSV_STRICT_FINI | CSV_REPALL_NL | CSV_EMPTY_IS_NULL);
  csv_set_delim(&state_->parser, static_cast<unsigned char>(delimiter));
  csv_set_blk_size(&state_->parser, kBlockBytes);
}

CsvRecordReader::~CsvRecordReader() { csv_free(&state_->parser); }

absl::StatusOr<std::optional<CsvRecord>> CsvRecordReader::Next() {
  State& state = *state_;
  while (state.ready.empty()) {
    RETURN_IF_ERROR(state.status);
    if (state.ended) return std::optional<CsvRecord>();
    state.status = state.ParseBlock();
  }
  std::optional<CsvRecord> record = std::move(state.ready.front());
  state.ready.pop_front();
  return record;
}

std::string QuoteCsv(std::string_view text) {
  std::string field(2 * text.size() + 2, '\0');
  field.resize(csv_write(field.data(), field.size(), text.empty() ? "" : text.data(), text.size()));
  return field;
}

absl::StatusOr<CsvTable> CsvTable::Open(Input& input, const ReadOptions& options,
                                        char usual_delimiter) {
  ASSIGN_OR_RETURN(const Preamble preamble, SkipPreamble(input));
  ASSIGN_OR_RETURN(const std::string_view sample, input.Peek(kSampleBytes));
  std::optional<char> delimiter = options.delimiter ? options.delimiter : preamble.delimiter;
  const bool is_tsv = usual_delimiter == '\t' && sample.find('\t') != sample.npos;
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

std::vector<std::string> TypedNames(std::string_view group, const TensorSpec& spec) {
  std::vector<std::string> names = {std::string(group)};
  for (const int64_t size : spec.shape) {
    std::vector<std::string> longer;
    for (const std::string& name : names) {
      for (int64_t i = 0; i < size; ++i) longer.push_back(fmt::format("{}[{}]", name, i));
    }
    names = std::move(longer);
  }
  for (std::string& name : names) name += fmt::format(":{}", NameOf(spec.dtype));
  return names;
}

bool HasTypedNames(const CsvRecord& header) {
  for (size_t column = 0; column < header.size(); ++column) {
    if (!ParseTypedName(header[column])) return false;
  }
  return true;
}

absl::StatusOr<std::vector<size_t>> FindColumns(const std::vector<std::string>& wanted,
                                                const std::optional<CsvRecord>& header,
                                                size_t width) {
  std::vector<size_t> columns;
  for (const std::string& name : wanted) {
    // Numbers come first, so that they mean the same whatever the header says.
    std::vector<size_t> found = FindByNumber(name, width);
    if (found.empty() && header) {
      found = FindByName(name, *header);
      if (found.size() > 1 && !ParseTypedName((*header)[found[0]])) {
        return InvalidArgument("line {} has {} twice, as columns {} and {}; choose by number",
                               header->line, Quoted(name), found[0] + 1, found[1] + 1);
      }
    }
    if (found.empty()) {
      return InvalidArgument("there is no column {}: they are 1 to {}, {}", Quoted(name), width,
                             header ? "named " + ListNames(*header) : "without a header");
    }
    columns.insert(columns.end(), found.begin(), found.end());
  }
  return columns;
}

std::optional<TensorSpec> DeclaredSpec(const CsvRecord& header,
                                       const std::vector<size_t>& columns) {
  const std::optional<TypedName> last = ParseTypedName(header[columns.back()]);
  if (!last) return std::nullopt;
  TensorSpec spec = {last->dtype, last->index};
  for (int64_t& size : spec.shape) size = std::min<int64_t>(size, std::ssize(columns)) + 1;
  if (CountElements(spec.shape).value_or(0) != columns.size()) return std::nullopt;
  const std::vector<std::string> names = TypedNames(last->group, spec);
  for (size_t i = 0; i < columns.size(); ++i) {
    if (header[columns[i]] != names[i]) return std::nullopt;
  }
  return spec;
}

}  // namespace tensorops::cli
