#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <cstdint>
#include <span>

#include "core/cpu/boundary_index.h"
#include "core/runtime/context.h"

// The ops' kernels on the context's device. Each gives true if it has filled its output, and false
// if the CPU is to, having perhaps written anything there. It fails only as Offload::TryRun does.
//
// They charge no Budget, so that the device never decides whether a call is too large. The host
// memory that they take is a copy of what the device holds, and so within its cap.
namespace tensorops::offload {

// `values` is not empty, and is rows of one value for each of `columns`. T is float, double,
// int32_t or int64_t.
template <typename T>
absl::StatusOr<bool> TryBucketize(const OpContext& context, std::span<const T> values,
                                  std::span<const cpu::BoundaryIndex> columns,
                                  std::span<int32_t> buckets);

// Makes row i of `output` a copy of row order[i] of `table`, which is not empty. `fill_order` runs
// only once the device has been chosen, and may fail only if the call is unwanted.
absl::StatusOr<bool> TryGather(const OpContext& context, std::span<const char> table,
                               size_t row_bytes,
                               absl::FunctionRef<absl::Status(std::span<uint32_t>)> fill_order,
                               std::span<char> output);

}  // namespace tensorops::offload
