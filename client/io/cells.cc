#include "client/io/cells.h"

#include <absl/strings/ascii.h>
#include <absl/strings/charconv.h>
#include <absl/strings/match.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <vector>

#include "client/io/text.h"
#include "core/base/status.h"
#include "core/tensor/builder.h"
#include "core/tensor/convert.h"
#include "core/tensor/shape.h"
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
  // "nan(text)" would be read as NaN.
  if (text.empty() || text.ends_with(')')) return std::nullopt;
  T value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (end != text.data() + text.size()) return std::nullopt;
  if (error == std::errc::result_out_of_range) {
    // std::from_chars is faster than absl::from_chars, but does not tell too large from too small.
    absl::from_chars(text.data(), end, value);
    overflow = std::abs(value) > 1;
  }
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

// Whether what follows a first digit, such as ".0100e+02", spells out a whole number down to its
// units, as numpy.savetxt does. A spreadsheet's 1.23457E+11 has lost digits.
bool HasAllIntegerDigits(std::string_view rest) {
  const size_t mark = rest.find_first_of("eE");
  if (!rest.starts_with('.') || mark == rest.npos) return false;
  const std::string_view fraction = rest.substr(1, mark - 1);
  const std::string_view exponent = WithoutPlus(rest.substr(mark + 1));
  size_t shift = 0;
  return std::from_chars(exponent.data(), exponent.data() + exponent.size(), shift).ec ==
             std::errc() &&
         shift <= fraction.size() && fraction.find_first_not_of('0', shift) == fraction.npos;
}

template <typename T>
std::optional<T> ParseInteger(std::string_view text) {
  text = WithoutPlus(text);
  T value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc()) return std::nullopt;
  const std::string_view rest = text.substr(static_cast<size_t>(end - text.data()));
  if (rest.empty()) return value;
  if (HasAllIntegerDigits(rest)) {
    const std::optional<double> real = ParseFloat<double>(text);
    return real ? ConvertNumber<T>(*real) : std::nullopt;
  }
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

// For decimal commas. Points become commas, so that 1.234, which may mean thousands, is refused.
std::string_view SwapPointsAndCommas(std::string_view text, std::string& storage) {
  storage = text;
  for (char& c : storage) c = c == ',' ? '.' : c == '.' ? ',' : c;
  return storage;
}

bool HasLeadingZero(std::string_view text) { return text.size() > 1 && text[0] == '0'; }

// What R, pandas, databases and spreadsheets write in place of a number.
bool MarksMissing(std::string_view text) {
  constexpr std::array kMarks = {"NA", "N/A", "#N/A", "<NA>",    "null",    "None",  "\\N",
                                 "?",  "-",   ".",    "#DIV/0!", "#VALUE!", "#NUM!", "#REF!"};
  return std::any_of(kMarks.begin(), kMarks.end(),
                     [&](const char* mark) { return EqualsWord(text, mark); });
}

// The majority decides between numbers and strings, so that one bad cell is an error that can be
// pointed at, not a silent switch to strings.
DType InferDType(std::span<const Cell> cells, bool is_key, CellDialect dialect) {
  size_t missing = 0;
  size_t numbers = 0;
  size_t bools = 0;
  bool has_fraction = false;
  bool needs_unsigned = false;
  bool has_string_of_digits = false;
  for (const auto& [text, is_string] : cells) {
    if (is_string) continue;
    if (IsWholeNumber(text)) {
      ++numbers;
      const bool is_signed = ParseInteger<int64_t>(text).has_value();
      const bool is_unsigned = ParseInteger<uint64_t>(text).has_value();
      needs_unsigned |= is_unsigned && !is_signed;
      has_string_of_digits |= HasLeadingZero(text) || text[0] == '+' || !(is_signed || is_unsigned);
    } else if (IsNumber(text) || IsFormattedNumber(text)) {
      ++numbers;
      has_fraction = true;
    } else if (ParseElement<bool>(text)) {
      ++bools;
    } else if (dialect.marks_missing && MarksMissing(text)) {
      ++missing;
    }
  }
  if (cells.empty()) return is_key ? DType::kInt64 : DType::kFloat;
  if (bools == cells.size() || (!is_key && bools > 0 && bools + missing == cells.size())) {
    return DType::kBool;
  }
  // NA, null and the like count as strings in a column with other words, or of keys with no
  // numbers.
  const bool has_missing_numbers = numbers + missing == cells.size() && (numbers > 0 || !is_key);
  if ((2 * numbers < cells.size() && !has_missing_numbers) || (is_key && has_string_of_digits))
    return DType::kString;
  if (has_fraction && !is_key) return DType::kFloat;
  return needs_unsigned ? DType::kUint64 : DType::kInt64;
}

// Whether `text` is an integer, such as an id, that rounding to `value` has changed.
bool LosesDigits(std::string_view text, float value) {
  if (std::abs(value) < 0x1p24 || !IsWholeNumber(text)) return false;
  return fmt::format("{:.0f}", value) != WithoutPlus(text);
}

bool SeparatesElements(char c) {
  return c == ' ' || c == ',' || c == ';' || c == '|' || c == '\n' || c == '\r' || c == '\t';
}
bool OpensList(char c) { return c == '[' || c == '{' || c == '('; }
bool ClosesList(char c) { return c == ']' || c == '}' || c == ')'; }

// The list in "array([1, 2], dtype=float32)", "tensor([1, 2])" or "c(1, 2)".
std::string_view WithoutConstructor(std::string_view text) {
  if (text.starts_with("c(")) return text.substr(1);
  if (!text.starts_with("array([") && !text.starts_with("tensor([")) return text;
  return text.substr(0, text.rfind(']') + 1).substr(std::min(text.find('['), text.rfind(']') + 1));
}

// Takes one element off the front of `text`. A list of NumPy's scalars shows np.float32(0.5).
std::string_view TakeElement(std::string_view& text) {
  const size_t open = text.starts_with("np.") ? text.find('(') : text.npos;
  if (const size_t close = open == text.npos ? open : text.find(')', open); close != text.npos) {
    return std::exchange(text, text.substr(close + 1)).substr(open + 1, close - open - 1);
  }
  size_t end = 1;
  while (end < text.size() && !SeparatesElements(text[end]) && !ClosesList(text[end])) ++end;
  return std::exchange(text, text.substr(end)).substr(0, end);
}

}  // namespace

bool IsIntegral(std::string_view text) {
  return IsWholeNumber(text) || ParseInteger<int64_t>(text).has_value();
}

std::optional<Shape> SplitVector(std::string_view text, std::vector<Cell>& cells) {
  text = WithoutConstructor(text);
  const size_t first = cells.size();
  const bool is_bare = text.empty() || !OpensList(text[0]);
  // The items so far of each list that is open, and of the lists at each depth that have closed.
  Shape open(is_bare ? 1 : 0, 0);
  Shape shape;
  const auto close = [&] {
    if (shape.size() < open.size()) shape.resize(open.size(), -1);
    int64_t& size = shape[open.size() - 1];
    if (size < 0) size = open.back();
    const bool is_even = size == open.back();
    open.pop_back();
    return is_even;
  };
  for (bool started = is_bare; !text.empty(); started = true) {
    if (started && open.empty()) return std::nullopt;
    if (!SeparatesElements(text[0]) && !OpensList(text[0]) && !ClosesList(text[0])) {
      ++open.back();
      cells.push_back({TakeElement(text)});
      continue;
    }
    if (OpensList(text[0])) {
      if (is_bare || open.size() == kMaxRank - 1) return std::nullopt;
      if (started) ++open.back();
      open.push_back(0);
    } else if (ClosesList(text[0]) && (is_bare || !close())) {
      return std::nullopt;
    }
    text.remove_prefix(1);
  }
  if (is_bare) close();
  if (!open.empty() || CountElements(shape).value_or(SIZE_MAX) != cells.size() - first) {
    return std::nullopt;
  }
  return shape;
}

bool IsVector(std::string_view text) {
  std::vector<Cell> cells;
  if (!SplitVector(text, cells) || cells.empty()) return false;
  const auto count = [&](auto matches) {
    return static_cast<size_t>(std::count_if(cells.begin(), cells.end(),
                                             [&](const Cell& cell) { return matches(cell.text); }));
  };
  // NumPy prints "..." for the middle of a long vector. CellParser refuses that with its own
  // message.
  if (count([](std::string_view each) { return IsNumber(each) || each == "..."; }) < cells.size()) {
    return false;
  }
  // A tuple, but not an accountant's (1,234).
  if (text[0] == '(') return text.find(", ") != text.npos || text.ends_with(",)");
  if (OpensList(WithoutConstructor(text)[0])) return IsNumber(cells[0].text);
  if (cells.size() < 2) return false;
  if (count(IsWholeNumber) + 1 < cells.size()) return true;
  // Not 1,234.5, nor 1 234 567, nor +44 20 7946 0958.
  const auto is_group = [](std::string_view each) {
    return each.substr(0, each.find('.')).size() == 3;
  };
  const auto is_phone_number = [](std::string_view each) {
    return each[0] == '+' || (HasLeadingZero(each) && IsWholeNumber(each));
  };
  const bool is_grouped = count(is_group) - (is_group(cells[0].text) ? 1 : 0) == cells.size() - 1 &&
                          IsWholeNumber(cells[0].text);
  return text.find_first_of(",;|") == text.npos && !is_grouped && count(is_phone_number) == 0;
}

bool IsNumber(std::string_view text) {
  bool overflow = false;
  return ParseReal<double>(text, overflow).has_value();
}

bool IsWholeNumber(std::string_view text) {
  if (text.starts_with('-') || text.starts_with('+')) text.remove_prefix(1);
  return !text.empty() && text.find_first_not_of(kDigits) == text.npos;
}

bool IsFormattedNumber(std::string_view text) {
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
                                         CellDialect dialect) {
  if (!dtype_) {
    dtype_ = InferDType(cells, choice_.is_key, dialect);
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
          dialect.decimal_comma ? ParseElement<T>(SwapPointsAndCommas(cells[i].text, swapped))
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
  if (parsed != cells.size()) return Refuse(locate(parsed), cells[parsed].text, dialect);
  return std::move(builder).Finish();
}

absl::Status CellParser::Refuse(std::string_view location, std::string_view text,
                                CellDialect dialect) const {
  const bool decimal_comma = dialect.decimal_comma;
  std::string message = fmt::format("{} is {}, which ", location, Quoted(text));
  if (decimal_comma && text.find('.') != text.npos) {
    return InvalidArgument("{}has a point, but --decimal-comma needs plain numbers like 1234,5",
                           message);
  }
  if (IsNumber(text)) {
    message += fmt::format("{} cannot hold", NameOf(*dtype_));
    const bool was_float = text.find_first_of("eE") != text.npos || text.ends_with(".0");
    if (choice_.is_key && was_float) message += " (a spreadsheet may have rounded it)";
  } else if (IsFormattedNumber(text)) {
    message += "needs to be a plain number, without grouping or units";
    if (!decimal_comma && text.find(',') != text.npos)
      message += " (for a table's 1,5 give --decimal-comma)";
    return InvalidArgument("{}", message);
  } else if (text == "...") {
    return InvalidArgument("{}stands for elements that were not written; save array.tolist()",
                           message);
  } else if (dialect.marks_missing && MarksMissing(text)) {
    message += fmt::format("marks a missing value, and is not of dtype {}", NameOf(*dtype_));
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
  return Convert(tensor, dtype, Conversion::kExplicit,
                 [&](size_t index) { return fmt::format("element {}", first_index + index); });
}

absl::StatusOr<Tensor> Convert(const Tensor& tensor, DType dtype, Conversion conversion,
                               CellParser::Locate locate) {
  if (tensor.dtype() == dtype) return tensor;
  if (IsReal(tensor.dtype()) && IsReal(dtype)) {
    TensorBuilder builder(dtype, tensor.shape(), tensor.size());
    const std::optional<size_t> refused = ConvertElements(tensor, dtype, builder, conversion);
    if (!refused) return std::move(builder).Finish();
    return InvalidArgument("{} is {}, which {} cannot hold", locate(*refused),
                           ElementText(tensor, *refused), NameOf(dtype));
  }

  std::vector<std::string> texts(tensor.size());
  std::vector<Cell> cells(tensor.size());
  for (size_t i = 0; i < tensor.size(); ++i) cells[i].text = texts[i] = ElementText(tensor, i);
  return CellParser({.dtype = dtype}).Parse(cells, tensor.shape(), locate);
}

}  // namespace tensorops::cli
