#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

// Bucketize compares integer keys in place of floats. Keys order as the floats do, and comparing
// them gives TensorFlow's answers, which treat subnormals as zero, whatever the state of the
// calling thread's floating-point unit.
namespace tensorops::cpu {

// Bit patterns of float32.
constexpr int32_t kMagnitudeBits = 0x7fffffff;
constexpr int32_t kInfinityBits = 0x7f800000;
constexpr int32_t kSmallestNormalBits = 0x00800000;

// The key of the most negative subnormal. No value that counts as zero has a lower one.
constexpr int32_t kZeroBoundaryKey = -kSmallestNormalBits;

// A positive float's key is its bits, and a negative one's is the complement of its magnitude. So
// the key of a NaN lies outside [~kInfinityBits, kInfinityBits].
constexpr int32_t BoundaryKey(float boundary) {
  const auto bits = std::bit_cast<int32_t>(boundary);
  const int32_t magnitude = bits & kMagnitudeBits;
  return magnitude < kSmallestNormalBits ? kZeroBoundaryKey : magnitude ^ (bits >> 31);
}

// Writes each boundary's key to `keys`. Gives the position of the first boundary that is NaN, or
// below the one before it once subnormals count as zero, if there is one.
std::optional<size_t> EncodeBoundaries(std::span<const float> boundaries, std::span<int32_t> keys);

}  // namespace tensorops::cpu
