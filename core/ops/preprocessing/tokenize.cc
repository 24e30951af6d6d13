#include <absl/strings/ascii.h>

#include <algorithm>
#include <array>
#include <memory>
#include <utility>
#include <vector>

#include "core/base/memory.h"
#include "core/base/status.h"
#include "core/ops/preprocessing/ops.h"
#include "core/tensor/builder.h"
#include "core/tensor/shape.h"

namespace tensorops {
namespace {

constexpr size_t kStringsPerPiece = 4 * 1024;
constexpr size_t kMostNgramWidths = 16;
constexpr int32_t kWidestNgram = 16;
constexpr std::string_view kReplacementCharacter = "\xEF\xBF\xBD";

// A string's tokens with one space after each, so that every n-gram is a substring.
struct SpacedTokens {
  std::string_view text;
  size_t count = 0;
};

struct Character {
  size_t bytes;
  bool is_valid;
};

// The UTF-8 character that `text` starts with, or else the longest start of one, as in ICU.
Character FirstCharacter(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0xC2 || lead > 0xF4) return {1, lead < 0x80};
  const size_t bytes = size_t{2} + (lead >= 0xE0 ? 1 : 0) + (lead >= 0xF0 ? 1 : 0);
  // The second byte rules out overlong forms, surrogates, and what lies past U+10FFFF.
  unsigned char low = 0x80;
  unsigned char high = 0xBF;
  if (lead == 0xE0) low = 0xA0;
  if (lead == 0xF0) low = 0x90;
  if (lead == 0xED) high = 0x9F;
  if (lead == 0xF4) high = 0x8F;
  uint32_t code = lead & (0x7FU >> bytes);
  for (size_t i = 1; i < bytes; ++i) {
    if (i == text.size()) return {i, false};
    const auto next = static_cast<unsigned char>(text[i]);
    if (next < low || next > high) return {i, false};
    code = code << 6U | (next & 0x3FU);
    low = 0x80;
    high = 0xBF;
  }
  const bool is_noncharacter = (code >= 0xFDD0 && code <= 0xFDEF) || (code & 0xFFFEU) == 0xFFFE;
  return {bytes, !is_noncharacter};
}

// The loops over bytes have no branches, since where a word ends cannot be predicted.
class Splitter {
 public:
  explicit Splitter(const TokenizeOptions& options) : split_(options.split) {
    for (size_t i = 0; i < standard_.size(); ++i) {
      const auto byte = static_cast<unsigned char>(i);
      standard_[i] = options.lower ? absl::ascii_tolower(byte) : static_cast<char>(byte);
      if (split_ == TextSplit::kWhitespace && absl::ascii_isspace(byte)) standard_[i] = ' ';
      is_kept_[i] = !(options.strip_punctuation && absl::ascii_ispunct(byte));
    }
  }

  // At worst, each byte becomes a replacement character and a space.
  size_t MostBytes(std::string_view input) const {
    return (input.size() + 1) * (split_ == TextSplit::kCharacter ? 4 : 1);
  }

  // `text` has space for MostBytes(input).
  SpacedTokens WriteTokens(std::string_view input, char* text) const {
    // At the end of that space, where the tokens do not overtake what is yet to be read.
    char* const standard = text + MostBytes(input) - input.size();
    size_t size = 0;
    for (const unsigned char byte : input) {
      standard[size] = standard_[byte];
      size += is_kept_[byte];
    }
    input = {standard, size};
    if (split_ == TextSplit::kWhitespace) return WriteWords(input, text);
    char* end = text;
    size_t count = 0;
    const auto append = [&](std::string_view token) {
      end = std::copy(token.begin(), token.end(), end);
      *end++ = ' ';
      ++count;
    };
    if (split_ == TextSplit::kNone) append(std::exchange(input, {}));
    while (!input.empty()) {
      const Character first = FirstCharacter(input);
      append(first.is_valid ? input.substr(0, first.bytes) : kReplacementCharacter);
      input.remove_prefix(first.bytes);
    }
    return {{text, end}, count};
  }

 private:
  static SpacedTokens WriteWords(std::string_view input, char* text) {
    size_t size = 0;
    size_t count = 0;
    size_t in_word = 0;
    const auto add = [&](char byte) {
      const size_t was_in_word = std::exchange(in_word, byte != ' ');
      text[size] = byte;
      size += in_word | was_in_word;
      count += was_in_word & ~in_word;
    };
    for (const char byte : input) add(byte);
    add(' ');
    return {{text, size}, count};
  }

  const TextSplit split_;
  std::array<char, 256> standard_;
  std::array<bool, 256> is_kept_;
};

size_t NgramCount(size_t tokens, int32_t width) {
  return std::cmp_less(tokens, width) ? 0 : tokens - static_cast<size_t>(width) + 1;
}

// Writes as many of the n-grams as fit, and gives the rest of `output`.
std::span<std::string_view> WriteNgrams(const SpacedTokens& tokens, TextSplit split, int32_t width,
                                        std::span<std::string_view> output) {
  const std::string_view text = tokens.text;
  const auto skip_token = [&](size_t offset) {
    if (split == TextSplit::kNone) return text.size();
    if (split == TextSplit::kWhitespace) return text.find(' ', offset) + 1;
    return offset + FirstCharacter(text.substr(offset)).bytes + 1;
  };
  const size_t count = std::min(NgramCount(tokens.count, width), output.size());
  size_t begin = 0;
  size_t end = 0;
  for (int32_t i = 1; i < width && count != 0; ++i) end = skip_token(end);
  for (std::string_view& ngram : output.first(count)) {
    end = skip_token(end);
    ngram = text.substr(begin, end - begin - 1);
    begin = width == 1 ? end : skip_token(begin);
  }
  return output.subspan(count);
}

}  // namespace

absl::StatusOr<ValueSpec> TokenizeType(const ValueSpec& input, const TokenizeOptions& options) {
  if (input.dtype && input.dtype != DType::kString) {
    return InvalidArgument("input is {}, but must be strings", DTypeName(*input.dtype));
  }
  if (options.length < 0) {
    return InvalidArgument("length is {}, but must be 0 or more", options.length);
  }
  const auto is_bad = [](int32_t width) { return width < 1 || width > kWidestNgram; };
  if (options.ngrams.size() > kMostNgramWidths || std::ranges::any_of(options.ngrams, is_bad)) {
    return InvalidArgument("ngrams may have {} widths, each from 1 to {}", kMostNgramWidths,
                           kWidestNgram);
  }
  ValueSpec output{DType::kString, input.shape};
  if (options.split == TextSplit::kNone) {
    if (options.length == 0 && options.ngrams.empty()) return output;
    return InvalidArgument("length and ngrams need a split");
  }
  if (options.split != TextSplit::kWhitespace && options.split != TextSplit::kCharacter) {
    return InvalidArgument("split is {}, but must be WHITESPACE, CHARACTER or absent",
                           static_cast<int>(options.split));
  }
  if (output.shape) output.shape->push_back(options.length == 0 ? -1 : options.length);
  return output;
}

absl::StatusOr<Tensor> Tokenize(OpContext& context, const Tensor& input,
                                const TokenizeOptions& options) {
  RETURN_IF_ERROR(TokenizeType(ValueSpec::Of(input), options).status());
  Budget& budget = context.budget();
  const Splitter splitter(options);
  const std::span strings = input.values<std::string_view>();
  // Where each piece's text starts, and then where the last one's ends.
  std::vector<size_t> starts(DivideRoundingUp(strings.size(), kStringsPerPiece) + 1);
  for (size_t i = 0, total = 0; i < strings.size(); ++i) {
    starts[i / kStringsPerPiece + 1] = total += splitter.MostBytes(strings[i]);
  }
  RETURN_IF_ERROR(budget.Charge("output", starts.back()));
  RETURN_IF_ERROR(budget.Borrow("input", strings.size() * sizeof(SpacedTokens)));
  const std::shared_ptr<char> text = AllocateBuffer(starts.back());
  std::vector<SpacedTokens> rows(strings.size());
  RETURN_IF_ERROR(context.ForRanges(rows.size(), kStringsPerPiece, [&](size_t begin, size_t end) {
    char* next = text.get() + starts[begin / kStringsPerPiece];
    for (size_t i = begin; i < end; ++i) {
      rows[i] = splitter.WriteTokens(strings[i], next);
      next += rows[i].text.size();
    }
  }));

  const std::vector<int32_t> widths = options.ngrams.empty() ? std::vector{1} : options.ngrams;
  auto length = static_cast<size_t>(options.length);
  if (length == 0 && !rows.empty()) {
    const size_t most_tokens = std::ranges::max(rows, {}, &SpacedTokens::count).count;
    for (const int32_t width : widths) length += NgramCount(most_tokens, width);
  }
  Shape shape = input.shape();
  if (options.split != TextSplit::kNone) shape.push_back(static_cast<int64_t>(length));
  ASSIGN_OR_RETURN(TensorBuilder output,
                   TensorBuilder::Create("output", DType::kString, std::move(shape), budget));
  RETURN_IF_ERROR(context.ForRanges(rows.size(), kStringsPerPiece, [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) {
      std::span rest = output.values<std::string_view>().subspan(i * length, length);
      for (const int32_t width : widths) rest = WriteNgrams(rows[i], options.split, width, rest);
      std::ranges::fill(rest, std::string_view(""));
    }
  }));
  Tensor result = std::move(output).Finish(text);
  // N-grams share their text here, but not in a reply.
  if (!options.ngrams.empty()) RETURN_IF_ERROR(budget.Count("output", TextBytes(result)));
  return result;
}

}  // namespace tensorops
