#pragma once

#include <absl/status/statusor.h>

#include <span>
#include <vector>

#include "core/runtime/context.h"
#include "tensorops/op_types.h"

namespace tensorops {

// Cuts the two vectors into the tuple that `tuple_mask` describes. The elements are views of them.
absl::StatusOr<std::vector<Tensor>> MergeDedupData(OpContext& context, const DedupVectors& vectors,
                                                   const Tensor& tuple_mask,
                                                   const DedupOptions& options);

// INVALID_ARGUMENT unless the two vectors can have these dtypes.
absl::Status CheckDedupDTypes(std::optional<DType> integers, std::optional<DType> floats);

// Undoes MergeDedupData.
absl::StatusOr<DedupVectors> SplitDedupData(OpContext& context, std::span<const Tensor> input,
                                            const Tensor& tuple_mask, const DedupOptions& options);

}  // namespace tensorops
