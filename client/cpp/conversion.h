#pragma once

#include <absl/status/statusor.h>

#include "tensorops/tensor.h"

namespace tensorops::client_internal {

// Converts between integer and real floating-point dtypes. A float is rounded to a narrower float.
// Any other change of value is INVALID_ARGUMENT, as is making an integer of a float so large that
// it may be a rounded id. A tensor that has `dtype` is returned as it is.
absl::StatusOr<Tensor> ConvertNumbers(const Tensor& tensor, DType dtype);

}  // namespace tensorops::client_internal
