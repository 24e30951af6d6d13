#pragma once

#include <absl/status/status.h>

#include <optional>
#include <span>
#include <string_view>

#include "core/runtime/work.h"
#include "tensorops/map_types.h"

namespace tensorops {

// What is known of a tensor before a pipeline runs. A size of -1 is unknown.
struct ValueSpec {
  static ValueSpec Of(const TensorSpec& spec) { return {spec.dtype, spec.shape}; }
  static ValueSpec Of(const Tensor& tensor) { return {tensor.dtype(), tensor.shape()}; }

  std::optional<DType> dtype = {};
  std::optional<Shape> shape = {};
  // Whether it is context whose row is not repeated for each item.
  bool is_shared = false;
};

// INVALID_ARGUMENT, naming `field`, for too many axes or a size below -1.
absl::Status CheckDeclaration(std::string_view field, const TensorSpec& declared);

// INVALID_ARGUMENT if what is known of a value contradicts its declaration.
absl::Status CheckFits(const ValueSpec& value, const TensorSpec& declared);

// The shape that a pipeline takes an input of the shape `given` to have. As in Keras, a last axis
// of 1 may be left out, or added where none is declared. An empty list, which cannot show the shape
// of its rows, has the declared ones. Any other shape stays as it is.
Shape AsDeclared(Shape given, const Shape& declared);

// Gives `sizes` what `other` knows, where -1 is unknown. False if they differ.
inline bool MergeSizes(std::span<int64_t> sizes, std::span<const int64_t> other) {
  if (sizes.size() != other.size()) return false;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] == -1) sizes[i] = other[i];
    if (other[i] != -1 && sizes[i] != other[i]) return false;
  }
  return true;
}

// For estimates of work. An empty axis counts as 1, since a loop over the others still takes time.
// Both are Work::kUnbounded if the shape is not known.
double MostElements(const ValueSpec& value);
double MostBytes(const ValueSpec& value);
// What it takes to read or write the value once, if its strings average `string_bytes`.
Work WorkToCopy(const ValueSpec& value, double string_bytes);

}  // namespace tensorops
