#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <span>
#include <vector>

#include "core/cpu/boundary_index.h"
#include "core/runtime/context.h"
#include "tensorops/tensor.h"

namespace tensorops {

// What a subnormal element or boundary counts as: zero as in TensorFlow, or itself as in PyTorch.
// Only DT_FLOAT input can keep them.
enum class Subnormals { kZero, kKept };

// Replaces each element x with the number of boundaries b for which x < b is false, as DT_INT32.
// INVALID_ARGUMENT unless `input` is DT_INT32, DT_INT64, DT_FLOAT or DT_DOUBLE and the boundaries
// ascend and hold no NaN.
absl::StatusOr<Tensor> Bucketize(OpContext& context, const Tensor& input,
                                 std::span<const float> boundaries,
                                 Subnormals subnormals = Subnormals::kZero);

// As Bucketize, with one list of boundaries for each index of the input's last axis.
absl::StatusOr<Tensor> BucketizeColumns(OpContext& context, const Tensor& input,
                                        std::span<const std::span<const float>> column_boundaries,
                                        Subnormals subnormals = Subnormals::kZero);

// Boundaries that are checked and laid out once, for any number of inputs. Thread-safe.
class PreparedBoundaries {
 public:
  static absl::StatusOr<PreparedBoundaries> Flat(std::span<const float> boundaries, Budget& budget,
                                                 Subnormals subnormals = Subnormals::kZero);
  static absl::StatusOr<PreparedBoundaries> PerColumn(
      std::span<const std::span<const float>> column_boundaries, Budget& budget,
      Subnormals subnormals = Subnormals::kZero);

  // The same as Bucketize or BucketizeColumns with those boundaries.
  absl::StatusOr<Tensor> Bucketize(OpContext& context, const Tensor& input) const;

 private:
  static absl::StatusOr<PreparedBoundaries> Create(std::span<const std::span<const float>> lists,
                                                   bool per_column, Subnormals subnormals,
                                                   Budget& budget);

  bool per_column_ = false;
  Subnormals subnormals_ = Subnormals::kZero;
  std::shared_ptr<std::vector<int32_t>> storage_;
  // One for each list. They view the storage.
  std::vector<cpu::BoundaryIndex> indexes_;
};

}  // namespace tensorops
