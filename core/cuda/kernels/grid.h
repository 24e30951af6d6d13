#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "core/cuda/kernels/launch.h"

// What lets a kernel be written once, for the GPU and for an emulated grid on the host.
//
// A kernel is a copyable class. Every thread of a block calls Stage(thread, shared), and once all
// have, Run(thread, shared). `shared` has shared_words() words. The work is cut into tiles() tiles,
// which blocks take in turn, so any number of blocks gives the same result.

#ifdef __CUDACC__
#define TENSOROPS_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define TENSOROPS_HOST_DEVICE inline
#endif

// An array stays in registers only if each loop over it is unrolled.
#ifdef __CUDA_ARCH__
#define TENSOROPS_UNROLL _Pragma("unroll")
#else
#define TENSOROPS_UNROLL
#endif

namespace tensorops::cuda {

constexpr uint32_t kThreadsPerBlock = 256;

// What a block can have without asking for more.
constexpr size_t kMostSharedWords = 48 * 1024 / sizeof(int32_t);

struct Thread {
  // Within the block.
  uint32_t index;
  size_t block;
  size_t blocks;
};

// Consecutive elements that one thread moves at once. A warp's packets are consecutive too.
template <typename T, size_t kSize>
struct alignas(kPacketBytes) Packet {
  T elements[kSize];
};

// Stores elements from `first` on, leaving out those from `count` on.
template <typename T, size_t kSize>
TENSOROPS_HOST_DEVICE void StorePacket(const Packet<T, kSize>& packet, T* array, size_t first,
                                       size_t count) {
  if (first + kSize <= count) {
    *reinterpret_cast<Packet<T, kSize>*>(array + first) = packet;
    return;
  }
  TENSOROPS_UNROLL
  for (size_t i = 0; i < kSize; ++i) {
    if (first + i < count) array[first + i] = packet.elements[i];
  }
}

// The inverse. Elements that are left out are zero.
template <size_t kSize, typename T>
TENSOROPS_HOST_DEVICE Packet<T, kSize> LoadPacket(const T* array, size_t first, size_t count) {
  if (first + kSize <= count) return *reinterpret_cast<const Packet<T, kSize>*>(array + first);
  Packet<T, kSize> packet = {};
  TENSOROPS_UNROLL
  for (size_t i = 0; i < kSize; ++i) {
    if (first + i < count) packet.elements[i] = array[first + i];
  }
  return packet;
}

template <typename To, typename From>
TENSOROPS_HOST_DEVICE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <typename T>
TENSOROPS_HOST_DEVICE T Clamp(T value, T least, T most) {
  return value < least ? least : value > most ? most : value;
}

}  // namespace tensorops::cuda
