#pragma once

#include <absl/status/status.h>

#include <optional>
#include <string_view>

#include "tensorops/map_types.h"

namespace tensorops {

// What is known of a tensor before a pipeline runs. A size of -1 is unknown.
struct ValueSpec {
  static ValueSpec Of(const TensorSpec& spec) { return {spec.dtype, spec.shape}; }
  static ValueSpec Of(const Tensor& tensor) { return {tensor.dtype(), tensor.shape()}; }

  std::optional<DType> dtype = {};
  std::optional<Shape> shape = {};
};

// INVALID_ARGUMENT, naming `field`, for too many axes or a size below -1.
absl::Status CheckDeclaration(std::string_view field, const TensorSpec& declared);

// INVALID_ARGUMENT if what is known of a value contradicts its declaration.
absl::Status CheckFits(const ValueSpec& value, const TensorSpec& declared);

}  // namespace tensorops
