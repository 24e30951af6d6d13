// Files of tokens, in which nothing is quoted, escaped or a comment.
//
//   vocab     A token on each line.
//   GloVe     A token and then its numbers on each line, between spaces.
//   word2vec  The same below a line with the count and the width. In the binary form, each token
//             and its space are followed by packed float32 elements, and perhaps by a newline.

#include <absl/strings/numbers.h>

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "client/formats/files.h"
#include "client/formats/word2vec_spaces.h"
#include "client/io/lines.h"
#include "client/io/text.h"
#include "core/base/status.h"
#include "core/tensor/builder.h"

namespace tensorops::cli {
namespace {

constexpr std::string_view kTableDelimiters = ",;|\t";

bool IsSpaceOrTab(char c) { return c == ' ' || c == '\t'; }

std::string_view WithoutTrailingSpaces(std::string_view text) {
  while (!text.empty() && IsSpaceOrTab(text.back())) text.remove_suffix(1);
  return text;
}

std::string_view LastWord(std::string_view text) {
  size_t start = text.size();
  while (start > 0 && !IsSpaceOrTab(text[start - 1])) --start;
  return text.substr(start);
}

// The numbers that end a line, but never its first word.
size_t CountTrailingNumbers(std::string_view line) {
  for (size_t count = 0;; ++count) {
    line = WithoutTrailingSpaces(line);
    const std::string_view word = LastWord(line);
    if (word.size() == line.size() || !IsNumber(word)) return count;
    line.remove_suffix(word.size());
  }
}

// Fills `cells` from the end of the line, since a token may have spaces in it, and gives the token.
// Nothing if the line has too few words or too many numbers.
std::optional<std::string_view> SplitEntry(std::string_view line, std::span<Cell> cells) {
  bool is_padded = false;
  line = WithoutTrailingSpaces(line);
  for (size_t i = cells.size(); i-- > 0;) {
    const std::string_view word = cells[i].text = LastWord(line);
    if (word.size() == line.size()) return std::nullopt;
    line.remove_suffix(word.size() + 1);
    for (; i > 0 && !line.empty() && IsSpaceOrTab(line.back()); line.remove_suffix(1))
      is_padded = true;
  }
  if (is_padded) line = WithoutTrailingSpaces(line);
  return CountTrailingNumbers(line) == 0 ? std::optional(line) : std::nullopt;
}

// Tokens are strings, unless the user or the map that is replaced says otherwise.
class TokenParser {
 public:
  explicit TokenParser(const TypeChoice& type)
      : parser_(type, type.expected_dtype.value_or(DType::kString)) {}

  absl::StatusOr<Tensor> Parse(std::span<const Cell> tokens, CellParser::Locate locate) {
    if (!parser_.choice().dtype) RETURN_IF_ERROR(CheckUtf8(tokens, locate));
    return parser_.Parse(tokens, {std::ssize(tokens)}, locate);
  }

 private:
  static absl::Status CheckUtf8(std::span<const Cell> tokens, CellParser::Locate locate) {
    std::string joined;
    for (const Cell& token : tokens) joined.append(token.text).push_back('\n');
    if (IsUtf8(joined)) return absl::OkStatus();
    size_t index = 0;
    while (IsUtf8(tokens[index].text)) ++index;
    return InvalidArgument("{} is {}, which is not UTF-8; give --key-type string to keep its bytes",
                           locate(index), Quoted(tokens[index].text));
  }

  CellParser parser_;
};

class VocabularyReader final : public TensorReader {
 public:
  VocabularyReader(Input& input, const TypeChoice& type, bool was_guessed)
      : lines_(input), parser_(type), was_guessed_(was_guessed) {}

  // An empty line is the empty token, as Keras writes its mask, unless only empty lines follow it.
  absl::StatusOr<std::optional<Tensor>> Next() override {
    ASSIGN_OR_RETURN(const std::vector<Line> lines, lines_.Next());
    if (lines.empty() && was_guessed_ && ends_in_spaces_) {
      return InvalidArgument(
          "line {}, its last, has only spaces; remove it, or give --input-format vocab to keep it "
          "as a token",
          tokens_read_);
    }
    if (std::exchange(started_, true) && lines.empty()) return std::optional<Tensor>();
    const int64_t first_line = tokens_read_ + 1;
    const auto is_padded = [](const Line& line) {
      return line.text.empty() || line.text.ends_with(' ');
    };
    if (was_guessed_ && first_line == 1 && !lines.empty() &&
        std::all_of(lines.begin(), lines.end(), is_padded)) {
      return InvalidArgument(
          "its lines all end in a space; remove those, or give --input-format vocab to keep them");
    }
    std::vector<Cell> tokens;
    for (const Line& line : lines) {
      if (line.text.empty()) continue;
      while (++tokens_read_ < line.number) {
        if (std::exchange(has_empty_token_, true)) {
          return InvalidArgument(
              "line {} is a second empty line, but each line needs its own token", tokens_read_);
        }
        tokens.emplace_back();
      }
      tokens.push_back({line.text});
      ends_in_spaces_ = line.is_blank();
    }
    ASSIGN_OR_RETURN(Tensor batch, parser_.Parse(tokens, [&](size_t index) {
      return fmt::format("line {}", first_line + static_cast<int64_t>(index));
    }));
    return std::optional(std::move(batch));
  }

  std::string origin() const override { return "the lines"; }

 private:
  LineReader lines_;
  TokenParser parser_;
  const bool was_guessed_;
  int64_t tokens_read_ = 0;
  bool has_empty_token_ = false;
  // Whether the latest token is only spaces.
  bool ends_in_spaces_ = false;
  bool started_ = false;
};

struct Word2vecHeader {
  uint64_t count = 0;
  size_t width = 0;
};

std::optional<Word2vecHeader> ParseWord2vecHeader(std::string_view line) {
  std::vector<std::string> words = SplitList(line.substr(0, 100), ' ');
  std::erase(words, "");
  Word2vecHeader header;
  const bool is_valid = words.size() == 2 && absl::SimpleAtoi(words[0], &header.count) &&
                        absl::SimpleAtoi(words[1], &header.width) && header.width > 0;
  return is_valid ? std::optional(header) : std::nullopt;
}

// Whether a word2vec file is binary. All but the tiniest have bytes that text does not.
bool HoldsPackedFloats(std::string_view start, const std::vector<std::string_view>& lines,
                       size_t width) {
  if (lines.size() > 1 && CountTrailingNumbers(lines[1]) == width) return false;
  start = start.substr(0, 4 * kKiB);
  if (start.size() == 4 * kKiB) start = start.substr(0, start.rfind(' '));
  return !IsUtf8(start) || std::any_of(start.begin(), start.end(), [](char c) {
    return c >= '\0' && c < ' ' && c != '\t' && c != '\r' && c != '\n';
  });
}

// Reads the entries of a GloVe or word2vec file.
class WordVectorReader {
 public:
  WordVectorReader(Input& input, const MapSelection& selection, MapSink& sink)
      : input_(input),
        selection_(selection),
        sink_(sink),
        feeder_(selection, sink),
        tokens_(selection.keys.type) {}

  absl::Status ReadGlove() {
    ASSIGN_OR_RETURN(const Sample sample, Peek());
    if (sample.lines.empty()) return absl::OkStatus();
    const size_t width = CountTrailingNumbers(sample.lines[0]);
    if (width == 0) return InvalidArgument("its first line needs a token and then numbers");
    sink_.TakeSummary(
        {"glove", "the token of each line", width == 1 ? "its number" : "its numbers"});
    return ReadText(width == 1 ? Shape() : Shape{static_cast<int64_t>(width)});
  }

  absl::Status ReadWord2vec() {
    ASSIGN_OR_RETURN(const Sample sample, Peek());
    if (sample.lines.empty()) return absl::OkStatus();
    header_ = ParseWord2vecHeader(sample.lines[0]);
    if (!header_)
      return InvalidArgument(
          "its first line needs a count and a width; without them, give --input-format glove");
    constexpr size_t kWidest = kMiB;
    if (header_->width > kWidest) {
      return InvalidArgument("its first line claims a width of {}, but it may be up to {}",
                             header_->width, kWidest);
    }
    const bool is_binary = HoldsPackedFloats(sample.bytes, sample.lines, header_->width);
    const uint64_t least_bytes = 1 + header_->width * (is_binary ? sizeof(float) : 2);
    if (input_.size() && header_->count > *input_.size() / least_bytes) {
      return InvalidArgument(
          "its first line claims {} entries of width {}, but it is cut short after {} bytes",
          header_->count, header_->width, *input_.size());
    }
    sink_.TakeSummary({is_binary ? "binary word2vec" : "word2vec text", "the token of each entry",
                       "its numbers"});
    RETURN_IF_ERROR(is_binary ? ReadBinary() : ReadText({static_cast<int64_t>(header_->width)}));
    return entries_ == header_->count ? absl::OkStatus() : WrongCount(std::to_string(entries_));
  }

 private:
  absl::StatusOr<Sample> Peek() {
    ASSIGN_OR_RETURN(const std::string_view start, input_.Peek(kBatchBytes));
    return Sample{start, SampleLines(start, start.size() < kBatchBytes)};
  }

  absl::Status WrongCount(std::string_view found) const {
    return InvalidArgument(
        "its first line claims {} entries, but it has {}; if that line is an entry, give "
        "--input-format glove",
        header_->count, found);
  }

  // Of the entries with one token, only the first is passed on, as in gensim.
  absl::Status Feed(const Tensor& keys, const Tensor& values) {
    entries_ += CountRows(keys);
    if (header_ && entries_ > header_->count) return WrongCount("more");
    size_t first = 0;
    const auto feed_up_to = [&](size_t end) {
      return feeder_.Feed(keys.Rows(first, end - first), values.Rows(first, end - first));
    };
    for (size_t row = 0; row < CountRows(keys); ++row) {
      if (seen_tokens_.insert(ElementText(keys, row)).second) continue;
      if (row > first) RETURN_IF_ERROR(feed_up_to(row));
      sink_.SkipRepeatedKey();
      first = row + 1;
    }
    return feed_up_to(CountRows(keys));
  }

  absl::Status ReadText(const Shape& shape) {
    const size_t width = shape.empty() ? 1 : static_cast<size_t>(shape[0]);
    TypeChoice type = selection_.values.type;
    // A lone number may be a token's id or count.
    if (!type.expected_dtype && !shape.empty()) type.expected_dtype = DType::kFloat;
    CellParser numbers(type);
    std::vector<Cell> tokens;
    std::vector<Cell> cells;
    bool skips_line = header_.has_value();
    for (LineReader reader(input_);;) {
      ASSIGN_OR_RETURN(std::vector<Line> lines, reader.Next());
      if (lines.empty()) return absl::OkStatus();
      std::erase_if(lines, [&](const Line& line) {
        return line.is_blank() || std::exchange(skips_line, false);
      });
      if (lines.empty() && !header_) continue;
      tokens.clear();
      for (const Line& line : lines) {
        cells.resize(std::max(cells.size(), (tokens.size() + 1) * width));
        const std::optional<std::string_view> token =
            SplitEntry(line.text, std::span(cells).subspan(tokens.size() * width, width));
        if (!token) {
          return InvalidArgument("line {} ends in {}, but needs a token and {}", line.number,
                                 Counted(CountTrailingNumbers(line.text), "number", "numbers"),
                                 width);
        }
        tokens.push_back({*token});
      }
      ASSIGN_OR_RETURN(const Tensor keys, tokens_.Parse(tokens, [&](size_t index) {
        return fmt::format("line {}'s token", lines[index].number);
      }));
      ASSIGN_OR_RETURN(const Tensor values,
                       numbers.Parse(std::span(cells).first(tokens.size() * width),
                                     BatchShape(tokens.size(), {.shape = shape}),
                                     [&](size_t index) {
                                       return fmt::format("line {}, number {} of {}",
                                                          lines[index / width].number,
                                                          index % width + 1, width);
                                     },
                                     {.marks_missing = true}));
      RETURN_IF_ERROR(Feed(keys, values));
    }
  }

  // Adds the tokens of about kBatchBytes of whole entries, and gives how many bytes those take.
  absl::StatusOr<size_t> SplitBinaryEntries(std::string_view block,
                                            std::vector<Cell>& tokens) const {
    const size_t row_bytes = header_->width * sizeof(float);
    size_t used = 0;
    while (used < kBatchBytes) {
      const size_t token = used + (block.substr(used).starts_with('\n') ? 1 : 0);
      const size_t space = block.find(' ', token);
      if (space == block.npos || block.size() - space - 1 < row_bytes) break;
      if (const size_t rest = CountRestOfToken(block.substr(space + 1), row_bytes); rest > 0) {
        return InvalidArgument(
            "entry {}'s token {} has a space, which ends a token in binary word2vec; replace the "
            "space, or save the vectors as text",
            entries_ + tokens.size() + 1, Quoted(block.substr(token, space + rest - token)));
      }
      tokens.push_back({block.substr(token, space - token)});
      used = space + 1 + row_bytes;
    }
    return used;
  }

  absl::Status ReadBinary() {
    constexpr size_t kLongestToken = 64 * kKiB;
    const size_t row_bytes = header_->width * sizeof(float);
    ASSIGN_OR_RETURN(const std::string_view start, input_.Peek(kKiB));
    RETURN_IF_ERROR(input_.Read(start.find('\n') + 1).status());
    std::vector<Cell> tokens;
    for (const size_t wanted = kBatchBytes + 2 * kLongestToken + row_bytes;; tokens.clear()) {
      ASSIGN_OR_RETURN(const std::string_view block, input_.Peek(wanted));
      ASSIGN_OR_RETURN(const size_t used, SplitBinaryEntries(block, tokens));
      if (tokens.empty()) {
        if (block.find_first_not_of("\r\n") == block.npos && block.size() < wanted)
          return absl::OkStatus();
        return InvalidArgument("entry {} is cut short or damaged", entries_ + 1);
      }

      TensorBuilder rows(DType::kFloat, {std::ssize(tokens), static_cast<int64_t>(header_->width)},
                         tokens.size() * header_->width);
      char* next = rows.data();
      for (const Cell& token : tokens)
        next = std::copy_n(token.text.data() + token.text.size() + 1, row_bytes, next);
      ASSIGN_OR_RETURN(const Tensor keys, tokens_.Parse(tokens, [&](size_t index) {
        return fmt::format("entry {}'s token", entries_ + index + 1);
      }));
      ASSIGN_OR_RETURN(
          const Tensor values,
          Convert(std::move(rows).Finish(), selection_.values.type.dtype.value_or(DType::kFloat),
                  entries_ * header_->width));
      RETURN_IF_ERROR(Feed(keys, values));
      RETURN_IF_ERROR(input_.Read(used).status());
    }
  }

  Input& input_;
  const MapSelection& selection_;
  MapSink& sink_;
  BatchFeeder feeder_;
  TokenParser tokens_;
  std::optional<Word2vecHeader> header_;
  uint64_t entries_ = 0;
  std::unordered_set<std::string> seen_tokens_;
};

template <typename Matches>
size_t CountLines(const Sample& sample, Matches matches) {
  return static_cast<size_t>(std::count_if(sample.lines.begin(), sample.lines.end(), matches));
}

// Whether the line has a table's delimiter with text on both sides.
bool IsDelimited(std::string_view line) {
  const size_t at = line.find_first_of(kTableDelimiters, 1);
  return at != line.npos && at + 1 < line.size() &&
         line.find_first_not_of(kTableDelimiters) != line.npos;
}

bool StartsWithWord(std::string_view line) {
  return !IsNumber(line.substr(0, line.find(' '))) && !line.starts_with(' ');
}

// Rows of two numbers, the first two whole, are more likely a table.
bool StartsAsWord2vec(const Sample& sample) {
  const auto header = sample.lines.empty() ? std::nullopt : ParseWord2vecHeader(sample.lines[0]);
  if (!header) return false;
  if (sample.lines.size() == 1) return header->count == 0;
  return StartsWithWord(sample.lines[1]) || CountTrailingNumbers(sample.lines[1]) > 1 ||
         HoldsPackedFloats(sample.bytes, sample.lines, header->width);
}

// Numbers alone could be a matrix, and "7, 0.5" is a table's row.
bool StartsAsGlove(const Sample& sample) {
  const size_t width = sample.lines.empty() ? 0 : CountTrailingNumbers(sample.lines[0]);
  const auto is_entry = [&](std::string_view line) { return CountTrailingNumbers(line) == width; };
  const auto is_plain = [&](std::string_view line) { return is_entry(line) && !IsDelimited(line); };
  const auto has_word = [&](std::string_view line) {
    return is_entry(line) && StartsWithWord(line);
  };
  // A table's title may end in a number, but then its rows would all be delimited.
  return width > 0 && 2 * CountLines(sample, is_plain) > sample.lines.size() &&
         CountLines(sample, has_word) > 0 &&
         (is_entry(sample.lines.back()) || !IsDelimited(sample.lines.back()));
}

// A vocabulary's lines are mostly single words. A few such lines above a table are its titles.
bool StartsAsVocabulary(const Sample& sample) {
  const auto is_word = [](std::string_view line) {
    const std::string_view word = LastWord(WithoutTrailingSpaces(line));
    return !IsDelimited(line) && !IsNumber(word) && !IsFormattedNumber(word) && !IsVector(line) &&
           !line.starts_with("# ");
  };
  const std::vector<std::string_view>& lines = sample.lines;
  if (lines.empty() || !is_word(lines[0]) || lines[0].starts_with("value:") ||
      lines[0].starts_with("key:") || lines[0].starts_with("value[") ||
      sample.bytes.substr(0, kKiB).find('\0') != sample.bytes.npos) {
    return false;
  }
  constexpr ptrdiff_t kMostTitles = 4;
  const auto table = std::find_if(lines.begin(), lines.end(), IsDelimited);
  const bool is_titled_table = table != lines.end() && table - lines.begin() <= kMostTitles &&
                               std::none_of(table, lines.end(), is_word);
  // One word above numbers is a column's name.
  return !is_titled_table &&
         (lines[0].starts_with('[') || 2 * (CountLines(sample, is_word) - 1) >= lines.size() - 1);
}

}  // namespace

const Format kWord2vec = {
    .name = "word2vec",
    .recognises = StartsAsWord2vec,
    .read_map = [](Input& input, const ReadOptions&, const MapSelection& selection, MapSink& sink) {
      return WordVectorReader(input, selection, sink).ReadWord2vec();
    }};

const Format kGlove = {
    .name = "glove",
    .recognises = StartsAsGlove,
    .read_map = [](Input& input, const ReadOptions&, const MapSelection& selection, MapSink& sink) {
      return WordVectorReader(input, selection, sink).ReadGlove();
    }};

const Format kVocabulary = {
    .name = "vocab",
    .recognises = StartsAsVocabulary,
    .read_tensor = [](Input& input, const ReadOptions& options, const Selection& selection) {
      return StatusOrPtr<TensorReader>(
          std::make_unique<VocabularyReader>(input, selection.type, options.format == nullptr));
    }};

}  // namespace tensorops::cli
