#pragma once

#include <cuda_runtime_api.h>

#include "core/cuda/kernels/launch.h"

namespace tensorops::cuda {

// Queues the kernel, with as many blocks as `multiprocessors` can run at once.
cudaError_t Enqueue(const Launch& launch, int multiprocessors, cudaStream_t stream);

}  // namespace tensorops::cuda
