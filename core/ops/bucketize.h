#pragma once

#include <absl/status/statusor.h>

#include <span>

#include "core/runtime/context.h"
#include "tensorops/tensor.h"

namespace tensorops {

// Replaces each element x with the number of boundaries b for which x < b is false, as DT_INT32.
// INVALID_ARGUMENT unless `input` is DT_INT32, DT_INT64, DT_FLOAT or DT_DOUBLE and the boundaries
// ascend and hold no NaN.
absl::StatusOr<Tensor> Bucketize(OpContext& context, const Tensor& input,
                                 std::span<const float> boundaries);

// The same, with one list of boundaries for each index of the input's last axis.
absl::StatusOr<Tensor> BucketizeColumns(OpContext& context, const Tensor& input,
                                        std::span<const std::span<const float>> column_boundaries);

}  // namespace tensorops
