#pragma once

#include <memory>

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

}  // namespace tensorops::native
