#pragma once

#include <cstdlib>

#include "core/cuda/open.h"
#include "core/offload/offload.h"
#include "tests/cuda/emulated_device.h"
#include "tests/support/matchers.h"

namespace tensorops::offload {

// This machine's GPU, or why it has none. scripts/gpu-check makes that a failure.
inline absl::StatusOr<std::shared_ptr<Device>> RealGpu() {
  static const absl::StatusOr<std::shared_ptr<Device>> gpu = cuda::OpenDevice();
  if (std::getenv("REQUIRE_GPU") != nullptr) {
    EXPECT_OK(gpu);
  }
  return gpu;
}

// One that sends every op to `device`.
inline std::unique_ptr<Offload> OffloadTo(std::shared_ptr<Device> device, size_t device_bytes,
                                          size_t lanes = 1) {
  return Must(Offload::Create(std::move(device), {.device_bytes = device_bytes, .lanes = lanes}));
}

inline OpContext ContextOn(Offload& offload, ThreadPool* pool = nullptr,
                           const Cancellation* cancellation = nullptr) {
  OpContext context(pool, Budget(), cancellation);
  context.set_offload(&offload);
  return context;
}

}  // namespace tensorops::offload
