#pragma once

#include <absl/status/statusor.h>

#include "core/runtime/context.h"
#include "tensorops/op_types.h"

namespace tensorops {

// Permutes the rows of `value`, as TensorFlow does for the same options. INVALID_ARGUMENT names the
// option that is wrong.
absl::StatusOr<ShuffleResult> StatelessShuffle(OpContext& context, const Tensor& value,
                                               const ShuffleOptions& options);

}  // namespace tensorops
