#include <absl/strings/ascii.h>

#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "core/base/status.h"
#include "core/ops/preprocessing/ops.h"
#include "core/tensor/builder.h"
#include "core/tensor/shape.h"

namespace tensorops {
namespace {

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

void Standardize(std::string_view input, const TokenizeOptions& options, std::string& result) {
  result.assign(input);
  if (options.lower) absl::AsciiStrToLower(&result);
  if (options.strip_punctuation) {
    std::erase_if(result, [](unsigned char byte) { return absl::ascii_ispunct(byte); });
  }
}

// `text` has the capacity for what is added, so views of it stay valid.
SpacedTokens AppendTokens(std::string_view input, TextSplit split, std::string& text) {
  const size_t start = text.size();
  size_t count = 0;
  const auto append = [&](std::string_view token) {
    text.append(token).push_back(' ');
    ++count;
  };
  if (split == TextSplit::kNone) {
    append(input);
  } else if (split == TextSplit::kWhitespace) {
    const auto is_space = [](unsigned char byte) { return absl::ascii_isspace(byte); };
    for (const char* end = input.begin();;) {
      const char* const begin = std::find_if_not(end, input.end(), is_space);
      if (begin == input.end()) break;
      end = std::find_if(begin, input.end(), is_space);
      append({begin, end});
    }
  } else {
    while (!input.empty()) {
      const Character first = FirstCharacter(input);
      append(first.is_valid ? input.substr(0, first.bytes) : kReplacementCharacter);
      input.remove_prefix(first.bytes);
    }
  }
  return {std::string_view(text).substr(start), count};
}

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
    begin = skip_token(begin);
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
  // At worst, each byte becomes a replacement character and a space.
  const size_t growth = options.split == TextSplit::kCharacter ? 4 : 1;
  const size_t bytes = TextBytes(input) + input.size();
  RETURN_IF_ERROR(budget.Charge("output", bytes, growth));
  RETURN_IF_ERROR(budget.Borrow("input", bytes + input.size() * sizeof(SpacedTokens)));
  const auto text = std::make_shared<std::string>();
  text->reserve(bytes * growth);

  const std::vector<int32_t> widths = options.ngrams.empty() ? std::vector{1} : options.ngrams;
  std::vector<SpacedTokens> rows;
  rows.reserve(input.size());
  std::string standardized;
  size_t longest = 0;
  for (const std::string_view element : input.values<std::string_view>()) {
    Standardize(element, options, standardized);
    rows.push_back(AppendTokens(standardized, options.split, *text));
    size_t ngrams = 0;
    for (const int32_t width : widths) ngrams += NgramCount(rows.back().count, width);
    longest = std::max(longest, ngrams);
  }

  const size_t length = options.length == 0 ? longest : static_cast<size_t>(options.length);
  Shape shape = input.shape();
  if (options.split != TextSplit::kNone) shape.push_back(static_cast<int64_t>(length));
  ASSIGN_OR_RETURN(TensorBuilder output,
                   TensorBuilder::Create("output", DType::kString, std::move(shape), budget));
  for (size_t i = 0; i < rows.size(); ++i) {
    std::span<std::string_view> rest =
        output.values<std::string_view>().subspan(i * length, length);
    for (const int32_t width : widths) rest = WriteNgrams(rows[i], options.split, width, rest);
    std::ranges::fill(rest, std::string_view(""));
  }
  Tensor result = std::move(output).Finish(text);
  // N-grams share their text here, but not in a reply.
  if (!options.ngrams.empty()) RETURN_IF_ERROR(budget.Count("output", TextBytes(result)));
  return result;
}

}  // namespace tensorops
