// The device interface on the CUDA runtime, call for call. The runtime gives every thread device 0
// unless told otherwise, so no thread needs setting up.

#include "core/cuda/open.h"

#include <cuda_runtime_api.h>

#include <string>
#include <utility>

#include "core/base/status.h"
#include "core/cuda/enqueue.h"

namespace tensorops::cuda {
namespace {

absl::Status Check(std::string_view step, cudaError_t error) {
  if (error == cudaSuccess) return absl::OkStatus();
  return Error(absl::StatusCode::kInternal, "CUDA failed to {}: {} ({})", step,
               cudaGetErrorString(error), cudaGetErrorName(error));
}

class CudaStream final : public offload::Stream {
 public:
  CudaStream(cudaStream_t stream, int multiprocessors)
      : stream_(stream), multiprocessors_(multiprocessors) {}
  ~CudaStream() override { cudaStreamDestroy(stream_); }

  absl::Status Copy(char* to, const char* from, size_t size) override {
    // With unified addressing, the pointers tell the direction.
    return Check("copy", cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream_));
  }

  absl::Status Run(const Launch& launch) override {
    return Check("launch a kernel", Enqueue(launch, multiprocessors_, stream_));
  }

  absl::StatusOr<bool> IsIdle() override {
    const cudaError_t state = cudaStreamQuery(stream_);
    if (state == cudaErrorNotReady) return false;
    RETURN_IF_ERROR(Check("finish its work", state));
    return true;
  }

 private:
  cudaStream_t stream_;
  const int multiprocessors_;
};

class CudaDevice final : public offload::Device {
 public:
  explicit CudaDevice(const cudaDeviceProp& properties)
      : name_(fmt::format("{} (compute capability {}.{})", +properties.name, properties.major,
                          properties.minor)),
        multiprocessors_(properties.multiProcessorCount) {}

  std::string name() const override { return name_; }

  absl::StatusOr<std::shared_ptr<char>> Allocate(offload::Memory memory, size_t size) override {
    const bool pinned = memory == offload::Memory::kPinned;
    void* data = nullptr;
    RETURN_IF_ERROR(
        Check(fmt::format("allocate {} bytes of {} memory", size, pinned ? "pinned" : "device"),
              pinned ? cudaMallocHost(&data, size) : cudaMalloc(&data, size)));
    return std::shared_ptr<char>(static_cast<char*>(data), pinned ? cudaFreeHost : cudaFree);
  }

  absl::StatusOr<std::unique_ptr<offload::Stream>> NewStream() override {
    cudaStream_t stream = nullptr;
    RETURN_IF_ERROR(
        Check("create a stream", cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking)));
    return std::make_unique<CudaStream>(stream, multiprocessors_);
  }

 private:
  const std::string name_;
  const int multiprocessors_;
};

// The runtime itself reports a missing driver as one that is too old.
absl::Status CheckDriver() {
  int version = 0;
  RETURN_IF_ERROR(Check("find its driver", cudaDriverGetVersion(&version)));
  if (version == 0) return absl::NotFoundError("CUDA found no NVIDIA driver (libcuda.so.1)");
  if (version / 1000 >= CUDART_VERSION / 1000) return absl::OkStatus();
  return Error(absl::StatusCode::kFailedPrecondition,
               "the NVIDIA driver supports CUDA {}.{}, but this program needs {}.0 or later",
               version / 1000, version % 1000 / 10, CUDART_VERSION / 1000);
}

}  // namespace

absl::StatusOr<std::shared_ptr<offload::Device>> OpenDevice() {
  RETURN_IF_ERROR(CheckDriver());
  RETURN_IF_ERROR(Check("open a GPU", cudaSetDevice(0)));
  cudaDeviceProp properties = {};
  RETURN_IF_ERROR(Check("describe the GPU", cudaGetDeviceProperties(&properties, 0)));
  if (properties.unifiedAddressing == 0) {
    return absl::FailedPreconditionError("the CUDA device lacks unified addressing");
  }
  return std::make_shared<CudaDevice>(properties);
}

}  // namespace tensorops::cuda
