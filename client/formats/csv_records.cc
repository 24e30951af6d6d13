#include "client/formats/csv_records.h"
#include <csv.h>
#include <algorithm>
#include <deque>
#include <utility>
#include "core/base/bytes.h"
#include "core/base/status.h"

namespace tensorops::cli {
namespace {

constexpr size_t kBlockBytes = 64 * kKiB;
// Without a limit, one unclosed quote would draw all of a huge file into memory.
constexpr size_t kLongestField = 256 * kMiB;

}  // namespace

struct CsvRecordReader::State {
  State(Input& input, char delimiter, int64_t first_line)
      : input(input), delimiter(delimiter), line(first_line) {
    current.line = first_line;
  }

  bool IsNext(char byte) const { return cursor < raw.size() && raw[cursor] == byte; }

  size_t SkipSpaces() {
    const size_t start = cursor;
    while (trims_spaces && (IsNext(' ') || IsNext('\t')) && !IsNext(delimiter)) ++cursor;
    return cursor - start;
  }

  // libcsv does not report the quotes and spaces that it removes, so this finds them in `raw`.
  void SkipField(std::string_view text, CsvRecord::Field& field) {
    field.spaces_before = SkipSpaces();
    field.is_quoted = parses_quotes && IsNext('"');
    cursor += text.size();
    if (field.is_quoted) {
      cursor += 2 + static_cast<size_t>(std::ranges::count(text, '"'));
      line += std::ranges::count(text, '\n');
    }
    field.spaces_after = SkipSpaces();
    if (IsNext(delimiter)) ++cursor;
  }

  static void OnField(void* bytes, size_t size, void* self) {
    State& state = *static_cast<State*>(self);
    const std::string_view text(static_cast<const char*>(bytes), size);
    state.SkipField(text, state.current.fields.emplace_back(state.current.bytes.size(), size,
                                                            bytes == nullptr));
    state.current.bytes += text;
  }

  // Called for each CR and each LF outside quotes, and with -1 for a last line that has neither.
  static void OnLineEnd(int mark, void* self) {
    State& state = *static_cast<State*>(self);
    std::vector<CsvRecord::Field>& fields = state.current.fields;
    const bool completes_crlf = mark == '\n' && state.last_mark == '\r' && fields.empty();
    if (!completes_crlf) ++state.line;
    state.last_mark = mark;
    state.SkipSpaces();
    ++state.cursor;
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
    raw.erase(0, std::exchange(cursor, 0));
    raw += block;
    const bool parsed = ended ? csv_fini(&parser, OnField, OnLineEnd, this) == 0
                              : csv_parse(&parser, block.data(), block.size(), OnField, OnLineEnd,
                                          this) == block.size();
    if (parsed && raw.size() <= kLongestField) return absl::OkStatus();
    return InvalidArgument(
        "line {}, column {} has a stray or unclosed quote; a field with a quote in it needs quotes "
        "around it, and its own doubled, or else give --verbatim",
        line, current.size() + 1);
  }

  Input& input;
  const char delimiter;
  bool parses_quotes = true;
  bool trims_spaces = true;
  csv_parser parser = {};
  // The bytes given to libcsv. Those from `cursor` on have not come back as fields yet.
  std::string raw;
  size_t cursor = 0;
  int64_t line;
  int last_mark = 0;
  CsvRecord current;
  std::deque<CsvRecord> ready;
  bool ended = false;
  absl::Status status;
};

CsvRecordReader::CsvRecordReader(Input& input, char delimiter, const ReadOptions& options,
                                 int64_t first_line)
    : state_(std::make_unique<State>(input, delimiter, first_line)) {
  state_->parses_quotes = !options.is_verbatim.value_or(false);
  state_->trims_spaces = state_->parses_quotes && !options.keeps_spaces;
  csv_init(&state_->parser, CSV_STRICT | CSV_STRICT_FINI | CSV_REPALL_NL | CSV_EMPTY_IS_NULL);
  csv_set_delim(&state_->parser, static_cast<unsigned char>(delimiter));
  if (!state_->parses_quotes) csv_set_quote(&state_->parser, '\0');
  if (!state_->trims_spaces) csv_set_space_func(&state_->parser, [](unsigned char) { return 0; });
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

bool CsvRecordReader::lacks_last_line_ending() const { return state_->last_mark == -1; }

std::string QuoteCsv(std::string_view text) {
  std::string field(2 * text.size() + 2, '\0');
  field.resize(csv_write(field.data(), field.size(), text.empty() ? "" : text.data(), text.size()));
  return field;
}

}  // namespace tensorops::cli
