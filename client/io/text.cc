#include "client/io/text.h"
#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <iconv.h>
#include <algorithm>
#include <array>
#include <cstdint>
#include "core/base/status.h"
#include "core/tensor/shape.h"

namespace tensorops::cli {
namespace {

// The length of the control character that starts some UTF-8, or zero.
size_t ControlLength(std::string_view text) {
  const auto starts_within = [&](std::string_view first, std::string_view last) {
    const std::string_view start = text.substr(0, first.size());
    return first <= start && start <= last;
  };
  if (static_cast<uint8_t>(text[0]) < ' ' || text[0] == '\x7f') return 1;
  if (starts_within("\xc2\x80", "\xc2\x9f")) return 2;
  // Line separators, and the marks that reverse the direction of what follows.
  // NOLINTBEGIN(misc-misleading-bidirectional)
  const bool reorders = starts_within("\xe2\x80\xa8", "\xe2\x80\xae") ||
                        starts_within("\xe2\x81\xa6", "\xe2\x81\xa9");
  // NOLINTEND(misc-misleading-bidirectional)
  return reorders ? 3 : 0;
}

bool IsAscii(char byte) { return static_cast<uint8_t>(byte) < 0x80; }

constexpr std::array<std::pair<DType, std::string_view>, 16> kNames = {{
    {DType::kFloat, "float32"},
    {DType::kDouble, "float64"},
    {DType::kHalf, "float16"},
    {DType::kBfloat16, "bfloat16"},
    {DType::kInt8, "int8"},
    {DType::kInt16, "int16"},
    {DType::kInt32, "int32"},
    {DType::kInt64, "int64"},
    {DType::kUint8, "uint8"},
    {DType::kUint16, "uint16"},
    {DType::kUint32, "uint32"},
    {DType::kUint64, "uint64"},
    {DType::kBool, "bool"},
    {DType::kComplex64, "complex64"},
    {DType::kComplex128, "complex128"},
    {DType::kString, "string"},
}};

template <typename T>
using NamedChoice = std::pair<T, std::string_view>;

constexpr NamedChoice<Combiner> kCombiners[] = {{Combiner::kSum, "sum"},
                                                {Combiner::kMean, "mean"},
                                                {Combiner::kSqrtn, "sqrtn"},
                                                {Combiner::kMax, "max"}};
constexpr NamedChoice<Arithmetic> kArithmetics[] = {{Arithmetic::kDefault, "default"},
                                                    {Arithmetic::kPyTorch, "pytorch"}};
constexpr NamedChoice<RowEncoding> kRowEncodings[] = {{RowEncoding::kHalf, "half"},
                                                      {RowEncoding::kBfloat16, "bfloat16"},
                                                      {RowEncoding::kInt8, "int8"},
                                                      {RowEncoding::kInt4, "int4"},
                                                      {RowEncoding::kNone, "none"}};

template <typename T>
absl::StatusOr<T> Choose(std::string_view field, std::string_view name,
                         std::span<const NamedChoice<T>> choices) {
  std::string known;
  for (const NamedChoice<T>& choice : choices) {
    if (choice.second == name) return choice.first;
    known += known.empty() ? "" : &choice == &choices.back() ? " or " : ", ";
    known += choice.second;
  }
  return InvalidArgument("{} is {}, but needs to be {}", field, Quoted(name), known);
}

}  // namespace

std::optional<std::string> ToUtf8(const char* encoding, std::string_view bytes) {
  iconv_t converter = iconv_open("UTF-8", encoding);
  if (reinterpret_cast<intptr_t>(converter) == -1) return std::nullopt;
  constexpr size_t kLongestCharacter = 4;
  std::string text(bytes.size() * kLongestCharacter, '\0');
  char* in = const_cast<char*>(bytes.data());
  char* out = text.data();
  size_t in_left = bytes.size();
  size_t out_left = text.size();
  iconv(converter, &in, &in_left, &out, &out_left);
  iconv_close(converter);
  if (in_left != 0) return std::nullopt;
  text.resize(text.size() - out_left);
  return text;
}

bool IsUtf8(std::string_view bytes) {
  return std::all_of(bytes.begin(), bytes.end(), IsAscii) || ToUtf8("UTF-8", bytes).has_value();
}

std::string Printable(std::string_view text, std::string_view kept) {
  const bool is_utf8 = IsUtf8(text);
  std::string printable;
  size_t bytes_to_escape = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    if (bytes_to_escape == 0 && kept.find(text[i]) == kept.npos) {
      bytes_to_escape = is_utf8 || IsAscii(text[i]) ? ControlLength(text.substr(i)) : 1;
    }
    if (bytes_to_escape == 0) {
      printable += text[i];
    } else {
      printable += fmt::format("\\x{:02x}", static_cast<uint8_t>(text[i]));
      --bytes_to_escape;
    }
  }
  return printable;
}

std::string Counted(size_t count, std::string_view one, std::string_view many) {
  return fmt::format("{} {}", count, count == 1 ? one : many);
}

std::string_view NameOf(DType dtype) {
  for (const auto& [candidate, name] : kNames) {
    if (candidate == dtype) return name;
  }
  return DTypeName(dtype);
}

std::string NameOf(const TensorSpec& spec) {
  if (spec.shape.empty()) return std::string(NameOf(spec.dtype));
  return fmt::format("{}[{}]", NameOf(spec.dtype), fmt::join(spec.shape, ","));
}

absl::StatusOr<DType> ParseDType(std::string_view name) {
  std::vector<std::string_view> known;
  for (const auto& [dtype, candidate] : kNames) {
    if (name == candidate || name == DTypeName(dtype)) return dtype;
    known.push_back(candidate);
  }
  return InvalidArgument("the dtype is {}, but needs to be one of {}", Quoted(name),
                         fmt::format("{}", fmt::join(known, ", ")));
}

absl::StatusOr<WrittenType> ParseType(std::string_view text) {
  const size_t open = text.ends_with(']') ? text.find('[') : text.npos;
  WrittenType type;
  ASSIGN_OR_RETURN(type.dtype, ParseDType(text.substr(0, open)));
  if (open != text.npos) {
    ASSIGN_OR_RETURN(type.shape, ParseSizes(text.substr(open + 1, text.size() - open - 2)));
  }
  return type;
}

absl::StatusOr<Shape> ParseSizes(std::string_view text) {
  std::vector<std::string> sizes = SplitList(text);
  if (sizes.back().empty()) sizes.pop_back();
  Shape shape;
  for (const std::string& size : sizes) {
    if (!absl::SimpleAtoi(size, &shape.emplace_back())) {
      return InvalidArgument("the shape has the size {}, but needs whole numbers", Quoted(size));
    }
  }
  RETURN_IF_ERROR(CountElements(shape).status());
  return shape;
}

absl::StatusOr<Combiner> ParseCombiner(std::string_view field, std::string_view name) {
  return Choose<Combiner>(field, name, kCombiners);
}

absl::StatusOr<Arithmetic> ParseArithmetic(std::string_view field, std::string_view name) {
  return Choose<Arithmetic>(field, name, kArithmetics);
}

absl::StatusOr<RowEncoding> ParseEncoding(std::string_view field, std::string_view name) {
  return Choose<RowEncoding>(field, name, kRowEncodings);
}

std::string_view NameOf(RowEncoding encoding) {
  for (const auto& [candidate, name] : kRowEncodings) {
    if (candidate == encoding) return name;
  }
  return "unknown";
}

std::vector<std::string> SplitList(std::string_view text, char separator) {
  std::vector<std::string> parts = absl::StrSplit(std::string(text), separator);
  for (std::string& part : parts) absl::StripAsciiWhitespace(&part);
  return parts;
}

}  // namespace tensorops::cli
