#include "client/io/cells.h"

#include <absl/strings/charconv.h>
#include <absl/strings/match.h>
#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <vector>

#include "client/io/text.h"
#include "core/base/status.h"
#include "core/tensor/builder.h"
#include "core/tensor/convert.h"
#include "core/tensor/visit.h"

namespace tensorops::cli {
namespace {

constexpr std::string_view kDigits = "0123456789";

std::string_view WithoutPlus(std::string_view text) {
  return text.starts_with('+') && !text.starts_with("+-") ? text.substr(1) : text;
}

bool EqualsWord(std::string_view text, const char* word) {
  return absl::EqualsIgnoreCase({text.data(), text.size()}, word);
}

// A number too large for T gives an infinity and sets `overflow`. One too small gives zero.
template <typename T>
std::optional<T> ParseReal(std::string_view text, bool& overflow) {
  text = WithoutPlus(text);
  // Abseil would read a hash such as 0x1f as a float, and "nan(text)" as NaN.
  if (text.empty() || text.ends_with(')') ||
      std::any_of(text.begin(), text.end(), [](char c) { return c == 'x' || c == 'X'; })) {
    return std::nullopt;
  }
  T value = 0;
  const auto [end, error] = absl::from_chars(text.data(), text.data() + text.size(), value);
  if (end != text.data() + text.size()) return std::nullopt;
  overflow = error == std::errc::result_out_of_range && std::abs(value) > 1;
  return value;
}

template <typename T>
std::optional<T> ParseFloat(std::string_view text) {
  bool overflow = false;
  const auto value =
      ParseReal<std::conditional_t<std::is_same_v<T, float>, float, double>>(text, overflow);
  if (!value || overflow) return std::nullopt;
  return ConvertNumber<T>(*value);
}

template <typename T>
std::optional<T> ParseInteger(std::string_view text) {
  text = WithoutPlus(text);
  T value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc()) return std::nullopt;
  const std::string_view rest = text.substr(static_cast<size_t>(end - text.data()));
  if (rest.empty()) return value;
  // "7.0" has been through a double, which keeps an integer intact only below 2^53.
  const bool is_intact = rest[0] == '.' && rest.find_first_not_of('0', 1) == rest.npos &&
                         std::abs(static_cast<double>(value)) < 0x1p53;
  return is_intact ? std::optional(value) : std::nullopt;
}

// "1.5", "2j" or "1.5-2j".
template <typename T>
std::optional<T> ParseComplex(std::string_view text) {
  using Part = typename T::value_type;
  if (!text.ends_with('j')) return ParseFloat<Part>(text);
  text.remove_suffix(1);
  size_t sign = text.find_last_of("+-");
  if (sign != text.npos && sign > 1 && (text[sign - 1] == 'e' || text[sign - 1] == 'E')) {
    sign = text.find_last_of("+-", sign - 1);
  }
  if (sign == text.npos) sign = 0;
  const std::optional<Part> real = ParseFloat<Part>(sign == 0 ? "0" : text.substr(0, sign));
  const std::optional<Part> imaginary = ParseFloat<Part>(text.substr(sign));
  if (!real || !imaginary) return std::nullopt;
  return T(*real, *imaginary);
}

template <typename T>
std::optional<T> ParseElement(std::string_view text) {
  if constexpr (std::is_same_v<T, std::string_view>) {
    return text;
  } else if constexpr (std::is_same_v<T, bool>) {
    if (text == "1" || EqualsWord(text, "true")) return true;
    if (text == "0" || EqualsWord(text, "false")) return false;
    return std::nullopt;
  } else if constexpr (kIsInteger<T>) {
    return ParseInteger<T>(text);
  } else if constexpr (kIsFloat<T>) {
    return ParseFloat<T>(text);
  } else {
    return ParseComplex<T>(text);
  }
}

template <typename T>
std::string FloatText(T element) {
  std::string text;
  if constexpr (std::is_floating_point_v<T>) {
    text = fmt::format("{}", element);
  } else {
    // No 16-bit float needs more than five digits.
    double rounded = Widen(element);
    for (int digits = 5; digits > 0; --digits) {
      const auto shorter = ParseFloat<double>(fmt::format("{:.{}g}", Widen(element), digits));
      if (shorter && Narrow<T>(*shorter).bits == element.bits) rounded = *shorter;
    }
    text = fmt::format("{}", rounded);
  }
  return IsWholeNumber(text) ? text + ".0" : text;
}

// A swap, so that the point in 1.234, which may then mean thousands, makes it no number.
std::string_view SwapPointsAndCommas(std::string_view text, std::string& storage) {
  storage = text;
  for (char& c : storage) c = c == ',' ? '.' : c == '.' ? ',' : c;
  return storage;
}

bool HasLeadingZero(std::string_view text) { return text.size() > 1 && text[0] == '0'; }

// The majority decides between numbers and strings, so that one bad cell is an error that can be
// pointed at, not a silent switch to strings.
DType InferDType(std::span<const Cell> cells, bool is_key) {
  size_t numbers = 0;
  size_t bools = 0;
  bool has_fraction = false;
  bool needs_unsigned = false;
  bool has_digit_name = false;
  for (const auto& [text, is_string] : cells) {
    if (is_string) continue;
    if (IsWholeNumber(text)) {
      ++numbers;
      const bool is_signed = ParseInteger<int64_t>(text).has_value();
      const bool is_unsigned = ParseInteger<uint64_t>(text).has_value();
      needs_unsigned |= is_unsigned && !is_signed;
      has_digit_name |= HasLeadingZero(text) || text[0] == '+' || !(is_signed || is_unsigned);
    } else if (IsNumber(text) || IsDressedNumber(text)) {
      ++numbers;
      has_fraction = true;
    } else if (ParseElement<bool>(text)) {
      ++bools;
    }
  }
  if (cells.empty()) return is_key ? DType::kInt64 : DType::kFloat;
  if (bools == cells.size()) return DType::kBool;
  if (2 * numbers < cells.size() || (is_key && has_digit_name)) return DType::kString;
  if (has_fraction && !is_key) return DType::kFloat;
  return needs_unsigned ? DType::kUint64 : DType::kInt64;
}

// Whether `text` is an integer, such as an id, that rounding to `value` has changed.
bool LosesDigits(std::string_view text, float value) {
  if (std::abs(value) < 0x1p24 || !IsWholeNumber(text)) return false;
  return fmt::format("{:.0f}", value) != WithoutPlus(text);
}

}  // namespace

bool IsNumber(std::string_view text) {
  bool overflow = false;
  return ParseReal<double>(text, overflow).has_value();
}

bool IsWholeNumber(std::string_view text) {
  if (text.starts_with('-') || text.starts_with('+')) text.remove_prefix(1);
  return !text.empty() && text.find_first_not_of(kDigits) == text.npos;
}

bool IsDressedNumber(std::string_view text) {
  return text.find_first_of(kDigits) != text.npos && text.find_first_of(",$%") != text.npos &&
         text.find_first_not_of("0123456789.,$%+- ") == text.npos;
}

bool HasSpacedNumbers(std::string_view text) {
  std::vector<std::string> words = SplitList(text, ' ');
  std::erase(words, "");
  return words.size() > 1 && IsNumber(words.back()) && IsNumber(words[words.size() - 2]);
}

CellParser::CellParser(TypeChoice choice, std::optional<DType> declared)
    : choice_(std::move(choice)),
      dtype_(choice_.dtype ? choice_.dtype
             : declared    ? declared
                           : choice_.expected_dtype) {}

absl::StatusOr<Tensor> CellParser::Parse(std::span<const Cell> cells, Shape shape, Locate locate,
                                         bool decimal_comma) {
  if (!dtype_) {
    dtype_ = InferDType(cells, choice_.is_key);
    inferred_ = true;
  }
  if (dtype_ == DType::kString) {
    std::vector<std::string_view> strings;
    strings.reserve(cells.size());
    for (const Cell& cell : cells) strings.push_back(cell.text);
    return Tensor::Vector<std::string_view>(strings).Reshape(std::move(shape));
  }

  TensorBuilder builder(*dtype_, std::move(shape), cells.size());
  std::string swapped;
  const size_t parsed = VisitDType(*dtype_, [&]<typename T>(T) {
    const std::span<T> elements = builder.values<T>();
    for (size_t i = 0; i < cells.size(); ++i) {
      const std::optional<T> element =
          decimal_comma ? ParseElement<T>(SwapPointsAndCommas(cells[i].text, swapped))
                        : ParseElement<T>(cells[i].text);
      if (!element) return i;
      // A guessed dtype must not change what was written, even long after the cells that set it.
      if constexpr (std::is_same_v<T, float>) {
        if (inferred_ && LosesDigits(cells[i].text, *element)) return i;
      } else if constexpr (kIsInteger<T>) {
        if (inferred_ && choice_.is_key && HasLeadingZero(cells[i].text) && *element != 0) return i;
      }
      elements[i] = *element;
    }
    return cells.size();
  });
  if (parsed != cells.size()) return Refuse(locate(parsed), cells[parsed].text, decimal_comma);
  return std::move(builder).Finish();
}

absl::Status CellParser::Refuse(std::string_view place, std::string_view text,
                                bool decimal_comma) const {
  std::string message = fmt::format("{} is {}, which ", place, Quoted(text));
  if (decimal_comma && text.find('.') != text.npos) {
    return InvalidArgument("{}has a point, but --decimal-comma needs plain numbers like 1234,5",
                           message);
  }
  if (IsNumber(text)) {
    message += fmt::format("{} cannot hold", NameOf(*dtype_));
    const bool was_float = text.find_first_of("eE") != text.npos || text.ends_with(".0");
    if (choice_.is_key && was_float) message += " (a spreadsheet may have rounded it)";
  } else if (IsDressedNumber(text)) {
    message += "needs to be a plain number, without grouping or units";
    if (!decimal_comma && text.find(',') != text.npos)
      message += " (for a table's 1,5 give --decimal-comma)";
    return InvalidArgument("{}", message);
  } else {
    message += fmt::format("is not of dtype {}", NameOf(*dtype_));
  }
  if (inferred_ && !choice_.option.empty()) {
    message += fmt::format("; that dtype was inferred, and {} sets another", choice_.option);
  }
  return InvalidArgument("{}", message);
}

std::string ElementText(const Tensor& tensor, size_t index) {
  return VisitDType(tensor.dtype(), [&]<typename T>(T) -> std::string {
    const T element = tensor.values<T>()[index];
    if constexpr (kIsFloat<T>) {
      return FloatText(element);
    } else if constexpr (requires { element.imag(); }) {
      return fmt::format("{}{:+}j", element.real(), element.imag());
    } else {
      return fmt::format("{}", element);
    }
  });
}

absl::StatusOr<Tensor> Convert(const Tensor& tensor, DType dtype, size_t first_index) {
  if (tensor.dtype() == dtype) return tensor;
  const auto locate = [&](size_t index) { return fmt::format("element {}", first_index + index); };
  if (IsReal(tensor.dtype()) && IsReal(dtype)) {
    TensorBuilder builder(dtype, tensor.shape(), tensor.size());
    const std::optional<size_t> refused =
        ConvertElements(tensor, dtype, builder, Conversion::kExplicit);
    if (!refused) return std::move(builder).Finish();
    return InvalidArgument("{} is {}, which {} cannot hold", locate(*refused),
                           ElementText(tensor, *refused), NameOf(dtype));
  }

  // Strings, bools and complex numbers go by way of text, and so are read as a file would be.
  std::vector<std::string> texts(tensor.size());
  std::vector<Cell> cells(tensor.size());
  for (size_t i = 0; i < tensor.size(); ++i) cells[i].text = texts[i] = ElementText(tensor, i);
  return CellParser({.dtype = dtype}).Parse(cells, tensor.shape(), locate);
}

}  // namespace tensorops::cli
