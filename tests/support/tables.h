#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "tensorops/map_types.h"
#include "tests/support/matchers.h"

// Embedding tables for tests: consecutive int64 keys, and rows of equal floats.
namespace tensorops {

inline MapSpec FloatRows(int64_t width) { return {{DType::kInt64}, {DType::kFloat, {width}}}; }

inline Tensor KeyRange(int64_t first, int64_t count) {
  std::vector<int64_t> keys(static_cast<size_t>(count));
  std::iota(keys.begin(), keys.end(), first);
  return Vec(keys);
}

inline MapEntries Filled(int64_t first, int64_t count, int64_t width, float value) {
  return {KeyRange(first, count),
          Shaped({count, width}, std::vector<float>(static_cast<size_t>(count * width), value))};
}

inline bool IsUniform(const Tensor& floats) {
  const std::span<const float> values = floats.values<float>();
  return std::all_of(values.begin(), values.end(), [&](float value) { return value == values[0]; });
}

}  // namespace tensorops
