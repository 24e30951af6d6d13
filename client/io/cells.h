#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/tensor/convert.h"
#include "tensorops/tensor.h"

// Elements as text. Tables, JSON and inline values all come through here, so they agree on what a
// number is, and an integer goes from its digits to its dtype with no float in between.
namespace tensorops::cli {

struct Cell {
  std::string_view text;
  // Whether the file says that this is a string, whatever it looks like.
  bool is_string = false;
};

// What the command knows about the type of an input before reading it.
struct TypeChoice {
  // The dtype that the user asked for. Typed files are converted to it.
  std::optional<DType> dtype = {};
  // For a map's keys or values: the shape of one.
  std::optional<Shape> shape = {};
  // What the input's destination holds. It settles text that declares no type of its own.
  std::optional<DType> expected_dtype = {};
  std::optional<Shape> expected_shape = {};
  // Keys are names: 007 is not 7, and a fraction is more likely a damaged id than a key.
  bool is_key = false;
  // The option that sets `dtype`, for messages. Empty if there is none.
  std::string_view option = {};
};

bool IsNumber(std::string_view text);
// Digits, perhaps after a sign.
bool IsWholeNumber(std::string_view text);
// A number as a spreadsheet may format it: 1,234.5 or $12 or 7%.
bool IsFormattedNumber(std::string_view text);
// Whether `text` ends in two numbers with spaces between them, where a delimiter was needed.
bool HasSpacedNumbers(std::string_view text);

// Whether a column with this cell may be one of integers: "7", "7.0" and "7.00e+00" pass.
bool IsIntegral(std::string_view text);

// Adds the numbers of a vector that was written into one cell, as Python, NumPy, R or a database
// prints it: [0.5, 1.5], [0.5 1.5], {0.5,1.5}, c(0.5, 1.5) or 0.5 1.5. Gives its shape, or nothing
// if `text` is not laid out so. The elements point into `text`, and may prove not to be numbers.
std::optional<Shape> SplitVector(std::string_view text, std::vector<Cell>& cells);
// Whether `text` is such a vector, and is unlikely to be a grouped number or a telephone number.
bool IsVector(std::string_view text);

// How the cells of a table differ from those of JSON or the command line.
struct CellDialect {
  bool decimal_comma = false;
  // Among numbers, NA, null and their like mark a missing one.
  bool marks_missing = false;
};

// Turns the cells of one input into tensors of one dtype.
class CellParser {
 public:
  // Describes a cell's location, such as "line 3, column 2".
  using Locate = absl::FunctionRef<std::string(size_t index)>;

  explicit CellParser(TypeChoice choice, std::optional<DType> declared = {});

  // If the dtype is not known, the first cells settle it. `shape` must be valid and fit `cells`.
  absl::StatusOr<Tensor> Parse(std::span<const Cell> cells, Shape shape, Locate locate,
                               CellDialect dialect = {});

  const TypeChoice& choice() const { return choice_; }
  // Absent until the dtype has been given or inferred.
  std::optional<DType> dtype() const { return dtype_; }

 private:
  absl::Status Refuse(std::string_view location, std::string_view text, CellDialect dialect) const;

  TypeChoice choice_;
  std::optional<DType> dtype_;
  bool inferred_ = false;
};

// The shortest text that parses back to the element. A string comes as it is.
std::string ElementText(const Tensor& tensor, size_t index);

// Between any dtypes. Strings, bools and complex numbers are read as their text in a file would be.
absl::StatusOr<Tensor> Convert(const Tensor& tensor, DType dtype, Conversion conversion,
                               CellParser::Locate locate);
// An explicit one, whose INVALID_ARGUMENT counts elements from `first_index`.
absl::StatusOr<Tensor> Convert(const Tensor& tensor, DType dtype, size_t first_index = 0);

}  // namespace tensorops::cli
