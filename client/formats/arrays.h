#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "client/formats/format.h"

// What the binary formats share: packed elements, and the choice among an archive's arrays.
namespace tensorops::cli {

// The shape, times `item_bytes`, must not overflow.
struct ArrayLayout {
  DType dtype = DType::kFloat;
  size_t item_bytes = 0;
  // The unit that has a byte order: a number, half of a complex one, or a character.
  size_t word_bytes = 0;
  bool big_endian = false;
  bool fortran_order = false;
  Shape shape = {};
};

// Leaves the input at the first element. Pickled objects are refused.
absl::StatusOr<ArrayLayout> ReadNpyHeader(Input& input);

// The elements must be all that is left of the input. An array in Fortran order has each row spread
// over the file, so it is read whole unless the input can seek.
StatusOrPtr<TensorReader> MakeArrayReader(Input& input, ArrayLayout layout);
StatusOrPtr<TensorReader> MakeArrayReader(std::shared_ptr<Input> input, ArrayLayout layout);
std::unique_ptr<TensorWriter> MakeArrayWriter(Output& output);

// Refuses an archive that comes through a pipe or gzip.
absl::Status CheckSeekable(const Input& input, std::string_view format);

struct MapArrays {
  // Absent if the keys are the row numbers.
  std::optional<size_t> keys;
  size_t values = 0;
};

// These give indices into members(). If the choice is ambiguous, the error lists the arrays and
// names the option that decides.
absl::StatusOr<size_t> ChooseArray(const Archive& archive, const Selection& selection);
absl::StatusOr<MapArrays> ChooseMapArrays(const Archive& archive, const MapSelection& selection);

}  // namespace tensorops::cli
