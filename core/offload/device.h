#pragma once

#include <absl/status/statusor.h>

#include <cstddef>
#include <memory>
#include <string>

#include "core/cuda/kernels/launch.h"

// All that the rest of the core knows of a GPU. The failures of a device and its streams are
// INTERNAL.
namespace tensorops::offload {

enum class Memory {
  kDevice,
  // Host memory that the device can copy from and to while the host goes on.
  kPinned,
};

constexpr size_t kDeviceAlignment = 256;

// A queue of work that the device does in order, some time later, and in no order with that of
// other streams. Its memory must be left alone until IsIdle has said true, even after a failure.
// No method waits for the work. Any thread may use it, one at a time.
class Stream {
 public:
  virtual ~Stream() = default;
  // Both ranges lie in memory from Device::Allocate.
  virtual absl::Status Copy(char* to, const char* from, size_t size) = 0;
  virtual absl::Status Run(const cuda::Launch& launch) = 0;
  // Whether all the work has been done. Fails if some of it did.
  virtual absl::StatusOr<bool> IsIdle() = 0;
};

// Must outlive its memory and its streams. Thread-safe.
class Device {
 public:
  virtual ~Device() = default;
  virtual std::string name() const = 0;
  // Aligned to kDeviceAlignment. Both this and freeing can wait for all the device's work.
  virtual absl::StatusOr<std::shared_ptr<char>> Allocate(Memory memory, size_t size) = 0;
  virtual absl::StatusOr<std::unique_ptr<Stream>> NewStream() = 0;
};

}  // namespace tensorops::offload
