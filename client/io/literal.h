#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>
#include <string>
#include <string_view>
#include <vector>
#include "client/io/cells.h"
#include "client/io/file.h"
#include "client/io/lines.h"

namespace tensorops::cli {

// A value from JSON or the command line. Numbers are kept as written, until their dtype is known.
struct Literal {
  enum class Kind { kWord, kString, kNull, kList, kObject };

  Kind kind = Kind::kList;
  // Of a word, such as a number, or of a string.
  std::string text = {};
  // Of a list or an object.
  std::vector<Literal> items = {};
  // As a member of an object.
  std::string name = {};
};

// JSON lists and strings, loosened for typing: words need no quotes, and the outermost list no
// brackets. So 7, apple, 0,10,100 and [[nan, 1], [2, 3]] are all values.
absl::StatusOr<Literal> ParseInline(std::string_view text);

// The shape that the first item at each depth implies.
Shape ShapeOf(const Literal& literal);

// Adds the elements, which point into `literal`. INVALID_ARGUMENT unless it has exactly `shape`.
absl::Status CollectCells(const Literal& literal, const Shape& shape, std::vector<Cell>& cells);

absl::StatusOr<Tensor> ToTensor(const Literal& literal, const TypeChoice& choice);

absl::StatusOr<Literal> ParseJson(Input& input);
absl::StatusOr<Literal> ParseJsonText(std::string_view text);
absl::StatusOr<Literal> ParseJsonLine(const Line& line);

// Gives `visit` each item of the outermost list or object as soon as it has been read, with the
// kind of that container, and keeps none.
absl::Status ForEachJsonItem(Input& input,
                             absl::FunctionRef<absl::Status(Literal::Kind, Literal)> visit);

// INVALID_ARGUMENT unless `text` is UTF-8.
absl::StatusOr<std::string> QuoteJson(std::string_view text);
absl::StatusOr<std::string> UnquoteJson(std::string_view quoted);

}  // namespace tensorops::cli
