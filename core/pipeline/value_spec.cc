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

Shape AsDeclared(Shape given, const Shape& declared) {
  if (given.size() < declared.size() && given == Shape{0}) {
    for (size_t axis = 1; axis < declared.size(); ++axis) {
      given.push_back(std::max<int64_t>(declared[axis], 0));
    }
  } else if (given.size() + 1 == declared.size() && declared.back() == 1) {
    given.push_back(1);
  } else if (given.size() == declared.size() + 1 && given.back() == 1) {
    given.pop_back();
  }
  return given;
}

double MostElements(const ValueSpec& value) {
  if (!value.shape) return Work::kUnbounded;
  double elements = 1;
  for (const int64_t size : *value.shape) {
    if (size < 0) return Work::kUnbounded;
    elements *= static_cast<double>(std::max<int64_t>(size, 1));
  }
  return elements;
}

double MostBytes(const ValueSpec& value) {
  return MostElements(value) *
         static_cast<double>(ElementBytes(value.dtype.value_or(DType::kComplex128)));
}

Work WorkToCopy(const ValueSpec& value, double string_bytes) {
  constexpr double kPerTensor = 50;
  constexpr double kPerByte = 0.1;
  constexpr double kPerString = 30;
  if (value.dtype != DType::kString) return {kPerTensor + kPerByte * MostBytes(value)};
  return {kPerTensor + MostElements(value) * (kPerString + kPerByte * string_bytes)};
}

}  // namespace tensorops
