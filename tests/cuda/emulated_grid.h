#pragma once

#include <vector>

#include "core/cuda/kernels/kernels.h"

namespace tensorops::cuda {

// Runs one block of a grid on the host. Threads go last first, which no kernel may mind, and shared
// memory starts as rubbish and has its exact size, so that a sanitizer sees a stray access.
template <typename Kernel>
void EmulateBlock(const Kernel& kernel, size_t block, size_t blocks) {
  std::vector<int32_t> shared(kernel.shared_words(), -1234567);
  for (uint32_t i = kThreadsPerBlock; i-- > 0;) kernel.Stage({i, block, blocks}, shared.data());
  for (uint32_t i = kThreadsPerBlock; i-- > 0;) kernel.Run({i, block, blocks}, shared.data());
}

}  // namespace tensorops::cuda
