#include "client/io/literal.h"

#include <absl/strings/str_replace.h>
#include <fmt/ranges.h>
#include <algorithm>
#include <istream>
#include <nlohmann/json.hpp>
#include <optional>
#include <streambuf>
#include <utility>
#include "core/base/bytes.h"
#include "core/base/status.h"
#include "core/tensor/shape.h"

namespace tensorops::cli {
namespace {

using Kind = Literal::Kind;

constexpr std::string_view kSpaces = " \t\r\n";

class InlineParser {
 public:
  explicit InlineParser(std::string_view text) : text_(text) {}

  absl::StatusOr<Literal> Parse() {
    Literal list;
    do {
      ASSIGN_OR_RETURN(list.items.emplace_back(), ParseValue(1));
    } while (Take(','));
    if (at_ != text_.size()) return Expected("a comma or the end");
    return list.items.size() == 1 ? std::move(list.items[0]) : std::move(list);
  }

 private:
  bool Take(char mark) {
    at_ = std::min(text_.find_first_not_of(kSpaces, at_), text_.size());
    if (at_ == text_.size() || text_[at_] != mark) return false;
    ++at_;
    return true;
  }

  absl::Status Expected(std::string_view needed) const {
    return InvalidArgument("{} needs {} at character {}", Quoted(text_), needed, at_ + 1);
  }

  absl::StatusOr<Literal> ParseValue(size_t depth) {
    if (depth > kMaxRank) return Expected("less nesting");
    if (Take('[')) return ParseList(depth);
    if (Take('"')) return ParseJsonString();
    if (Take('\'')) return ParseRawString();
    const size_t end = std::min(text_.find_first_of(",[]{}\"", at_), text_.size());
    if (end == at_) return Expected("a value");
    const std::string_view word = text_.substr(at_, end - at_);
    if (HasSpacedNumbers(word)) return Expected("commas between the numbers");
    at_ = end;
    return Literal{Kind::kWord, std::string(word.substr(0, word.find_last_not_of(kSpaces) + 1))};
  }

  absl::StatusOr<Literal> ParseList(size_t depth) {
    Literal list;
    while (!Take(']')) {
      ASSIGN_OR_RETURN(list.items.emplace_back(), ParseValue(depth + 1));
      if (Take(']')) break;
      if (!Take(',')) return Expected("a comma or ]");
    }
    return list;
  }

  absl::StatusOr<Literal> ParseJsonString() {
    const size_t start = at_ - 1;
    while (at_ < text_.size() && text_[at_] != '"') at_ += text_[at_] == '\\' ? 2 : 1;
    if (at_ >= text_.size()) return Expected("a closing quote");
    ASSIGN_OR_RETURN(std::string text, UnquoteJson(text_.substr(start, ++at_ - start)));
    return Literal{Kind::kString, std::move(text)};
  }

  absl::StatusOr<Literal> ParseRawString() {
    const size_t start = at_;
    at_ = std::min(text_.find('\'', at_), text_.size());
    if (at_ == text_.size()) return Expected("a closing quote");
    return Literal{Kind::kString, std::string(text_.substr(start, at_++ - start))};
  }

  std::string_view text_;
  size_t at_ = 0;
};

std::string Describe(const Literal& literal) {
  if (literal.kind == Kind::kNull) return "null";
  if (literal.kind == Kind::kObject) return "an object";
  if (literal.kind == Kind::kList) return fmt::format("a list of {}", literal.items.size());
  return Quoted(literal.text);
}

std::string LocationOf(const Shape& index) {
  return index.empty() ? "the value" : fmt::format("element [{}]", fmt::join(index, "]["));
}

absl::Status Collect(const Literal& literal, const Shape& shape, Shape& index,
                     std::vector<Cell>& cells) {
  const size_t axis = index.size();
  if (axis == shape.size()) {
    if (literal.kind != Kind::kWord && literal.kind != Kind::kString) {
      return InvalidArgument("{} is {}, but needs to be a number, a bool or a string",
                             LocationOf(index), Describe(literal));
    }
    cells.push_back({literal.text, literal.kind == Kind::kString});
    return absl::OkStatus();
  }
  if (literal.kind != Kind::kList || std::ssize(literal.items) != shape[axis]) {
    return InvalidArgument("{} is {}, but needs to be a list of {} like the first",
                           LocationOf(index), Describe(literal), shape[axis]);
  }
  index.push_back(0);
  for (const Literal& item : literal.items) {
    RETURN_IF_ERROR(Collect(item, shape, index, cells));
    ++index.back();
  }
  index.pop_back();
  return absl::OkStatus();
}

using Json = nlohmann::json;
using Kind = Literal::Kind;
using Visit = absl::FunctionRef<absl::Status(Kind, Literal)>;

class InputBuffer final : public std::streambuf {
 public:
  explicit InputBuffer(Input& input) : input_(input) {}
  const absl::Status& status() const { return status_; }

 private:
  int_type underflow() override {
    const absl::StatusOr<std::string_view> block = input_.Read(64 * kKiB);
    status_.Update(block.status());
    if (!block.ok() || block->empty()) return traits_type::eof();
    char* const start = const_cast<char*>(block->data());
    setg(start, start, start + block->size());
    return traits_type::to_int_type(*start);
  }

  Input& input_;
  absl::Status status_;
};

absl::Status FromException(const Json::exception& error, std::string_view last_token) {
  constexpr size_t kShownBytes = 300;
  // The library's messages start with a code in brackets.
  const std::string_view message = error.what();
  const bool may_be_python = last_token.ends_with('N') || last_token.ends_with('I');
  return InvalidArgument("{}{}", message.substr(message.find(' ') + 1, kShownBytes),
                         may_be_python ? " (JSON needs NaN and Infinity in quotes)" : "");
}

// The events of the library's SAX interface, which alone gives a float's digits as written.
class LiteralBuilder {
 public:
  explicit LiteralBuilder(std::optional<Visit> visit) : visit_(visit) {}

  absl::StatusOr<Literal> Run(Input& input) {
    InputBuffer buffer(input);
    std::istream stream(&buffer);
    absl::StatusOr<Literal> root = Parse(stream);
    RETURN_IF_ERROR(buffer.status());
    return root;
  }

  template <typename Text>
  absl::StatusOr<Literal> Parse(Text& text) {
    Json::sax_parse(text, this, Json::input_format_t::json, /*strict=*/true,
                    /*ignore_comments=*/true);
    RETURN_IF_ERROR(status_);
    return std::move(root_);
  }

  bool null() { return AddScalar(Kind::kNull, ""); }
  bool boolean(bool value) { return AddScalar(Kind::kWord, value ? "true" : "false"); }
  bool number_integer(int64_t value) { return AddScalar(Kind::kWord, std::to_string(value)); }
  bool number_unsigned(uint64_t value) { return AddScalar(Kind::kWord, std::to_string(value)); }
  bool number_float(double, const std::string& text) { return AddScalar(Kind::kWord, text); }
  bool string(std::string& text) {
    // Protobuf's spellings of the floats that JSON lacks.
    const bool is_float = text == "NaN" || text == "Infinity" || text == "-Infinity";
    return AddScalar(is_float ? Kind::kWord : Kind::kString, std::move(text));
  }
  bool binary(Json::binary_t&) { return false; }
  bool key(std::string& name) {
    name_ = std::move(name);
    return true;
  }
  bool start_object(size_t) { return Open(Kind::kObject); }
  bool start_array(size_t) { return Open(Kind::kList); }
  bool end_object() { return Close(); }
  bool end_array() { return Close(); }
  bool parse_error(size_t, const std::string& token, const Json::exception& error) {
    status_ = FromException(error, token);
    return false;
  }

 private:
  bool Open(Kind kind) {
    open_.push_back({.kind = kind, .name = std::exchange(name_, {})});
    if (open_.size() > kMaxRank) status_ = InvalidArgument("it nests over {} deep", kMaxRank);
    return status_.ok();
  }

  bool Close() {
    Literal closed = std::move(open_.back());
    open_.pop_back();
    return Add(std::move(closed));
  }

  bool AddScalar(Kind kind, std::string text) {
    return Add({.kind = kind, .text = std::move(text), .name = std::exchange(name_, {})});
  }

  bool Add(Literal literal) {
    if (open_.empty()) {
      root_ = std::move(literal);
    } else if (open_.size() == 1 && visit_) {
      status_ = (*visit_)(open_.back().kind, std::move(literal));
    } else {
      open_.back().items.push_back(std::move(literal));
    }
    return status_.ok();
  }

  const std::optional<Visit> visit_;
  std::vector<Literal> open_;
  std::string name_;
  Literal root_;
  absl::Status status_;
};

}  // namespace

absl::StatusOr<Literal> ParseInline(std::string_view text) { return InlineParser(text).Parse(); }

Shape ShapeOf(const Literal& literal) {
  Shape shape;
  for (const Literal* list = &literal; list->kind == Kind::kList; list = &list->items.front()) {
    shape.push_back(std::ssize(list->items));
    if (list->items.empty()) break;
  }
  return shape;
}

absl::Status CollectCells(const Literal& literal, const Shape& shape, std::vector<Cell>& cells) {
  Shape index;
  return Collect(literal, shape, index, cells);
}

absl::StatusOr<Tensor> ToTensor(const Literal& literal, const TypeChoice& choice) {
  const Shape shape = ShapeOf(literal);
  std::vector<Cell> cells;
  RETURN_IF_ERROR(CollectCells(literal, shape, cells));
  return CellParser(choice).Parse(cells, shape, [&](size_t flat) {
    Shape index(shape.size());
    for (size_t axis = shape.size(); axis-- > 0; flat /= static_cast<size_t>(shape[axis])) {
      index[axis] = static_cast<int64_t>(flat) % shape[axis];
    }
    return LocationOf(index);
  });
}

absl::StatusOr<Literal> ParseJson(Input& input) { return LiteralBuilder(std::nullopt).Run(input); }

absl::StatusOr<Literal> ParseJsonText(std::string_view text) {
  return LiteralBuilder(std::nullopt).Parse(text);
}

absl::StatusOr<Literal> ParseJsonLine(const Line& line) {
  absl::StatusOr<Literal> literal = ParseJsonText(line.text);
  if (literal.ok()) return literal;
  // The JSON library saw only this line, so its line number is always 1.
  return InvalidArgument(
      "line {}: {}", line.number,
      absl::StrReplaceAll(std::string(MessageOf(literal.status())), {{"at line 1, ", "at "}}));
}

absl::Status ForEachJsonItem(Input& input, Visit visit) {
  ASSIGN_OR_RETURN(const Literal root, LiteralBuilder(visit).Run(input));
  if (root.kind == Kind::kList || root.kind == Kind::kObject) return absl::OkStatus();
  return InvalidArgument("it holds one value, but needs a list or an object");
}

absl::StatusOr<std::string> QuoteJson(std::string_view text) {
  try {
    return Json(text).dump(/*indent=*/-1, ' ', /*ensure_ascii=*/true);
  } catch (const Json::exception&) {
    return InvalidArgument("the string {} is not UTF-8, which JSON needs; use csv or pb",
                           Quoted(text));
  }
}

absl::StatusOr<std::string> UnquoteJson(std::string_view quoted) {
  ASSIGN_OR_RETURN(Literal literal, ParseJsonText(quoted));
  return std::move(literal.text);
}

}  // namespace tensorops::cli
