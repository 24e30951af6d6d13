#pragma once

#include <cstdint>
#include <span>
#include <utility>

#include "core/tensor/builder.h"
#include "tensorops/map_types.h"

// An embedding table that is a function of its size, so any row can be checked without keeping it.
namespace tensorops::load {

// Distinct for each row, and spread over all 64 bits as hashed ids are.
constexpr int64_t SyntheticKey(uint64_t row) {
  const uint64_t product = (row + 1) * 0x9E3779B97F4A7C15;
  return static_cast<int64_t>(product ^ (product >> 32));
}

// One row of `width` floats for each of `keys`. Each is a whole number that a float holds exactly.
inline Tensor SyntheticValues(std::span<const int64_t> keys, int64_t width) {
  TensorBuilder values(DType::kFloat, {std::ssize(keys), width},
                       keys.size() * static_cast<size_t>(width));
  float* next = values.values<float>().data();
  for (const int64_t key : keys) {
    const auto first = static_cast<int32_t>(key >> 41);
    for (int32_t column = 0; column < width; ++column) *next++ = static_cast<float>(first + column);
  }
  return std::move(values).Finish();
}

inline MapEntries SyntheticRows(int64_t first, int64_t count, int64_t width) {
  TensorBuilder builder(DType::kInt64, {count}, static_cast<size_t>(count));
  for (int64_t& key : builder.values<int64_t>()) key = SyntheticKey(static_cast<uint64_t>(first++));
  const Tensor keys = std::move(builder).Finish();
  return {keys, SyntheticValues(keys.values<int64_t>(), width)};
}

}  // namespace tensorops::load
