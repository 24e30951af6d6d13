#pragma once

#include <absl/status/statusor.h>

#include "core/cpu/random.h"
#include "tensorops/op_types.h"

namespace tensorops {

// The stream that TensorFlow draws from for this seed, or this key and counter. INVALID_ARGUMENT
// names the option that is wrong.
absl::StatusOr<cpu::RandomStream> StreamFor(const ShuffleOptions& options);

}  // namespace tensorops
