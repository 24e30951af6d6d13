#pragma once

#include <memory>
#include <optional>

#include "client/native/interpreter.h"
#include "tensorops/tensor.h"

// NumPy's arrays as tensors, and back. All of it needs the GIL.
namespace tensorops::native {

// Call it first, with the NumPy dtype of each DataType's number.
void SetDTypes(const nb::dict& by_number);

// Numbers stay where they are, and `lender` keeps them alive. They are copied if it is null.
// Strings are an array of `str` or `bytes`, and are always copied.
Tensor ToTensor(nb::handle array, const std::shared_ptr<Borrowed>& lender);

// A read-only array. Numbers stay where they are, and strings become `bytes`.
nb::object ToArray(const Tensor& tensor);

// _native.pyi documents these three. ToTensor takes a Text as it is.
struct Text {
  Tensor strings;
};
std::optional<Text> PackText(nb::handle objects);
Text ViewText(nb::handle offsets, nb::handle bytes, const std::vector<int64_t>& shape);

}  // namespace tensorops::native
