// Takes the place of open.cc and the kernels in a build without CUDA.

#include "core/cuda/open.h"

namespace tensorops::cuda {

absl::StatusOr<std::shared_ptr<offload::Device>> OpenDevice() {
  return absl::UnimplementedError(
      "this program was built without CUDA; build it with nvcc on the PATH and "
      "-DTENSOROPS_CUDA=ON");
}

}  // namespace tensorops::cuda
