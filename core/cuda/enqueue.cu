// The only file that nvcc compiles.

#include "core/cuda/enqueue.h"

#include "core/cuda/kernels/kernels.h"

namespace tensorops::cuda {
namespace {

template <typename Kernel>
__global__ void __launch_bounds__(kThreadsPerBlock) RunKernel(const Kernel kernel) {
  extern __shared__ int32_t shared[];
  const Thread thread = {threadIdx.x, blockIdx.x, gridDim.x};
  kernel.Stage(thread, shared);
  __syncthreads();
  kernel.Run(thread, shared);
}

struct Enqueuer {
  template <typename Kernel>
  cudaError_t operator()(Kernel kernel) const {
    void (*const entry)(Kernel) = RunKernel<Kernel>;
    const size_t shared_bytes = kernel.shared_words() * sizeof(int32_t);
    // A block that has filled its shared memory stays for many tiles. Otherwise the GPU's own
    // scheduler shares them out more evenly.
    size_t wanted = INT32_MAX;
    if (shared_bytes != 0) {
      int blocks_each = 0;
      const cudaError_t error = cudaOccupancyMaxActiveBlocksPerMultiprocessor(
          &blocks_each, entry, kThreadsPerBlock, shared_bytes);
      if (error != cudaSuccess) return error;
      wanted = blocks_each * multiprocessors;
    }
    const size_t blocks = Clamp<size_t>(wanted, 1, kernel.tiles());
    // Unlike <<<>>>, this returns the launch's own error. It copies the argument before it returns.
    void* arguments[] = {&kernel};
    return cudaLaunchKernel(entry, dim3(static_cast<unsigned>(blocks)), dim3(kThreadsPerBlock),
                            arguments, shared_bytes, stream);
  }

  int multiprocessors;
  cudaStream_t stream;
};

}  // namespace

cudaError_t Enqueue(const Launch& launch, int multiprocessors, cudaStream_t stream) {
  return VisitKernel(launch, Enqueuer{multiprocessors, stream});
}

}  // namespace tensorops::cuda
