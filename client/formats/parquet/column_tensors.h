#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <string>

#include "client/formats/parquet/row_reader.h"

// Gives a column's rows the dtype and the shape in which they are loaded.
namespace tensorops::cli::parquet {

struct WantedColumn {
  const Column* column = nullptr;
  DType dtype = DType::kFloat;
  // Whether the user or the destination set `dtype`. If so, the parts may differ in theirs.
  bool is_typed = false;
  // Of a row. Unless there is a fill, the first row sets it.
  std::optional<Shape> shape = {};
  // Pads each list to `shape`.
  std::optional<std::string> fill = {};
};

// Floats are rounded, and any other value that would change is refused. `column` is the one of the
// part that is being read, and `first_row` counts from that part's start.
absl::StatusOr<Tensor> ToTensor(const Rows& rows, const Column& column, int64_t first_row,
                                WantedColumn& wanted);

// Whether `text` is an int64 as that would be printed.
bool IsPlainInteger(std::string_view text);

}  // namespace tensorops::cli::parquet
