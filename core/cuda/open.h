#pragma once

#include <absl/status/statusor.h>

#include <memory>

#include "core/offload/device.h"

namespace tensorops::cuda {

// The first GPU that CUDA_VISIBLE_DEVICES leaves visible. The error says why there is none.
absl::StatusOr<std::shared_ptr<offload::Device>> OpenDevice();

}  // namespace tensorops::cuda
