#include "client/cli/io/literal.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "client/cli/io/json.h"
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

std::string PlaceOf(const Shape& index) {
  return index.empty() ? "the value" : fmt::format("element [{}]", fmt::join(index, "]["));
}

absl::Status Collect(const Literal& literal, const Shape& shape, Shape& index,
                     std::vector<Cell>& cells) {
  const size_t axis = index.size();
  if (axis == shape.size()) {
    if (literal.kind != Kind::kWord && literal.kind != Kind::kString) {
      return InvalidArgument("{} is {}, but needs to be a number, a bool or a string",
                             PlaceOf(index), Describe(literal));
    }
    cells.push_back({literal.text, literal.kind == Kind::kString});
    return absl::OkStatus();
  }
  if (literal.kind != Kind::kList || std::ssize(literal.items) != shape[axis]) {
    return InvalidArgument("{} is {}, but needs to be a list of {} like the first", PlaceOf(index),
                           Describe(literal), shape[axis]);
  }
  index.push_back(0);
  for (const Literal& item : literal.items) {
    RETURN_IF_ERROR(Collect(item, shape, index, cells));
    ++index.back();
  }
  index.pop_back();
  return absl::OkStatus();
}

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
    return PlaceOf(index);
  });
}

}  // namespace tensorops::cli
