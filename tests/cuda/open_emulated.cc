// Linked in place of core/cuda's, this gives a program an emulated GPU.

#include <cstdlib>
#include <string>

#include "core/cuda/open.h"
#include "tests/cuda/emulated_device.h"

namespace tensorops::cuda {

// EMULATED_GPU_FAULT may be "wrong", or a number of stream calls after which all fail.
absl::StatusOr<std::shared_ptr<offload::Device>> OpenDevice() {
  using offload::EmulatedDevice;
  const auto device = std::make_shared<EmulatedDevice>();
  const char* const fault = std::getenv("EMULATED_GPU_FAULT");
  if (fault == nullptr) return device;
  if (std::string_view(fault) == "wrong") {
    device->SetFaults({.kernels_before_wrong_bit = 0});
  } else {
    device->SetFaults(
        {.calls_before_failure = std::stoul(fault), .failures = EmulatedDevice::kNever});
  }
  return device;
}

}  // namespace tensorops::cuda
