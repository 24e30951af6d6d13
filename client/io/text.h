#pragma once

#include <absl/status/statusor.h>
#include <optional>
#include <string>
#include <string_view>
#include <vector>
#include "tensorops/map_types.h"

// Text as the command shows and takes it: encodings, lists, and the names of types.
namespace tensorops::cli {

// Nothing if `bytes` are not valid in `encoding`, which is a name that iconv knows.
std::optional<std::string> ToUtf8(const char* encoding, std::string_view bytes);

bool IsUtf8(std::string_view bytes);

// `text` with \xNN in place of whatever could steer a terminal, except the bytes in `kept`.
std::string Printable(std::string_view text, std::string_view kept = "");

// "1 row", "2 rows".
std::string Counted(size_t count, std::string_view one, std::string_view many);

// Types as the command spells them: NumPy's dtype names, then any shape, as in "float32[64]".

struct WrittenType {
  DType dtype = DType::kFloat;
  // Absent if there were no brackets.
  std::optional<Shape> shape = {};

  TensorSpec spec() const { return {dtype, shape.value_or(Shape())}; }
};

std::string_view NameOf(DType dtype);
// A scalar has no brackets.
std::string NameOf(const TensorSpec& spec);

// Also takes the names that the server's messages use, such as "DT_FLOAT".
absl::StatusOr<DType> ParseDType(std::string_view name);
absl::StatusOr<WrittenType> ParseType(std::string_view text);
// Sizes between commas, without their brackets. One more comma may follow the last.
absl::StatusOr<Shape> ParseSizes(std::string_view text);

// Each failure names `field`, and lists the choices.
absl::StatusOr<Combiner> ParseCombiner(std::string_view field, std::string_view name);
absl::StatusOr<Arithmetic> ParseArithmetic(std::string_view field, std::string_view name);
absl::StatusOr<RowEncoding> ParseEncoding(std::string_view field, std::string_view name);
std::string_view NameOf(RowEncoding encoding);

// The parts of `text` between separators, without the spaces around them.
std::vector<std::string> SplitList(std::string_view text, char separator = ',');

}  // namespace tensorops::cli
