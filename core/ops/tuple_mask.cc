#include "core/ops/tuple_mask.h"

#include "core/base/status.h"
#include "core/tensor/shape.h"

namespace tensorops {
namespace {

// With this many rows, neither the sum of the spans nor rows times cores can overflow.
constexpr int64_t kMostMaskRows = int64_t{1} << 31;

bool HasMaskShape(const Shape& shape) {
  return shape == Shape{0} || (shape.size() == 2 && shape[0] <= kMostMaskRows && shape[1] == 2);
}

}  // namespace

absl::StatusOr<TupleMask> TupleMask::Create(const Tensor& mask, std::optional<int32_t> spmd_cores) {
  if (mask.dtype() != DType::kInt32 || !HasMaskShape(mask.shape())) {
    return InvalidArgument(
        "tuple_mask is {}, but must be a DT_INT32 matrix of at most 2^31 rows [kind, span]",
        TypeText(mask));
  }
  const int32_t cores = spmd_cores.value_or(1);
  if (cores < 1) {
    return InvalidArgument(
        "config.spmd_sharding.num_cores_per_replica is {}, but must be 1 or more", cores);
  }
  TupleMask checked(mask.values<int32_t>(), cores);
  for (size_t row = 0; row < checked.rows(); ++row) {
    const int32_t kind = checked.entries_[2 * row];
    const int32_t span = checked.entries_[2 * row + 1];
    if (kind != kInteger && kind != kFloat) {
      return InvalidArgument("tuple_mask[{}] has the kind {}, but needs 0 (integer) or 1 (float)",
                             row, kind);
    }
    if (span < 0) {
      return InvalidArgument("tuple_mask[{}] has the span {}, but needs 0 or more", row, span);
    }
    if (span % cores != 0) {
      return InvalidArgument(
          "tuple_mask[{}] has the span {}, but needs a multiple of num_cores_per_replica, {}", row,
          span, cores);
    }
    checked.totals_[kind] += span;
  }
  return checked;
}

}  // namespace tensorops
