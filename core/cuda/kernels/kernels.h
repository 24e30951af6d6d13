#pragma once

#include "core/cuda/kernels/bucketize_kernel.h"
#include "core/cuda/kernels/gather_kernel.h"

namespace tensorops::cuda {

template <typename T, typename Visitor>
auto VisitKernel(const BucketizeLaunch<T>& launch, const Visitor& visitor) {
  const bool shared = launch.trees.size <= kMostSharedWords;
  if (launch.trees.columns == 1) {
    return shared ? visitor(BucketizeKernel<T, false, true>{launch})
                  : visitor(BucketizeKernel<T, false, false>{launch});
  }
  return shared ? visitor(BucketizeKernel<T, true, true>{launch})
                : visitor(BucketizeKernel<T, true, false>{launch});
}

template <typename Visitor>
auto VisitKernel(const GatherLaunch& launch, const Visitor& visitor) {
  if (launch.row_bytes % 16 == 0) return visitor(GatherKernel<Packet<uint32_t, 4>>{launch});
  if (launch.row_bytes % 8 == 0) return visitor(GatherKernel<uint64_t>{launch});
  if (launch.row_bytes % 4 == 0) return visitor(GatherKernel<uint32_t>{launch});
  if (launch.row_bytes % 2 == 0) return visitor(GatherKernel<uint16_t>{launch});
  return visitor(GatherKernel<uint8_t>{launch});
}

// Calls `visitor` with the kernel that suits `launch`.
template <typename Visitor>
auto VisitKernel(const Launch& launch, const Visitor& visitor) {
  return std::visit([&](const auto& typed) { return VisitKernel(typed, visitor); }, launch);
}

}  // namespace tensorops::cuda
