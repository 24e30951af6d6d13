#include "core/pipeline/value_spec.h"

#include <algorithm>

#include "core/base/status.h"
#include "core/tensor/shape.h"

namespace tensorops {

absl::Status CheckDeclaration(std::string_view field, const TensorSpec& declared) {
  const Shape& shape = declared.shape;
  if (shape.size() <= kMaxRank &&
      std::all_of(shape.begin(), shape.end(), [](int64_t size) { return size >= -1; })) {
    return absl::OkStatus();
  }
  return InvalidArgument("{} has the shape {}, but needs at most {} sizes, each -1 (any) or more",
                         field, ShapeText(shape), kMaxRank);
}

absl::Status CheckFits(const ValueSpec& value, const TensorSpec& declared) {
  const auto agree = [](int64_t left, int64_t right) {
    return left == right || left == -1 || right == -1;
  };
  const DType dtype = value.dtype.value_or(declared.dtype);
  const Shape& shape = value.shape ? *value.shape : declared.shape;
  if (dtype == declared.dtype &&
      std::equal(shape.begin(), shape.end(), declared.shape.begin(), declared.shape.end(), agree)) {
    return absl::OkStatus();
  }
  return InvalidArgument("it is {}, but the pipeline declares {}", TypeText(dtype, shape),
                         TypeText(declared.dtype, declared.shape));
}

}  // namespace tensorops
