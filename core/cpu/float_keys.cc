#include "core/cpu/float_keys.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/float_keys.cc"
#include <hwy/foreach_target.h>  // Must come before highway.h.

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace tensorops::cpu::HWY_NAMESPACE {
namespace {

// Neither loop has an early exit, so the compiler vectorises both for each instruction set.
bool EncodeAscending(const float* HWY_RESTRICT boundaries, size_t count,
                     int32_t* HWY_RESTRICT keys) {
  for (size_t i = 0; i < count; ++i) keys[i] = BoundaryKey(boundaries[i]);
  int32_t descents = 0;
  for (size_t i = 1; i < count; ++i) descents |= keys[i] < keys[i - 1] ? -1 : 0;
  return descents == 0;
}

}  // namespace
}  // namespace tensorops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensorops::cpu {

HWY_EXPORT(EncodeAscending);

std::optional<size_t> EncodeBoundaries(std::span<const float> boundaries, std::span<int32_t> keys) {
  if (boundaries.empty()) return std::nullopt;
  const auto is_nan = [&](size_t i) { return keys[i] > kInfinityBits || keys[i] < ~kInfinityBits; };
  const bool ascending =
      HWY_DYNAMIC_DISPATCH(EncodeAscending)(boundaries.data(), boundaries.size(), keys.data());
  // Among ascending keys, a NaN can only be at an end.
  if (ascending && !is_nan(0) && !is_nan(boundaries.size() - 1)) return std::nullopt;

  size_t position = 0;
  while (!is_nan(position) && (position == 0 || keys[position - 1] <= keys[position])) ++position;
  return position;
}

}  // namespace tensorops::cpu
#endif
