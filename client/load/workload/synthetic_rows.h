#pragma once

#include <algorithm>
#include <array>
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

// A whole number that a float holds exactly.
constexpr float SyntheticElement(int64_t key, int32_t column) {
  return static_cast<float>(static_cast<int32_t>(key >> 41) + column);
}

// One row of `width` floats for each of `keys`.
inline Tensor SyntheticValues(std::span<const int64_t> keys, int64_t width) {
  TensorBuilder values(DType::kFloat, {std::ssize(keys), width},
                       keys.size() * static_cast<size_t>(width));
  float* next = values.values<float>().data();
  for (const int64_t key : keys) {
    for (int32_t column = 0; column < width; ++column) *next++ = SyntheticElement(key, column);
  }
  return std::move(values).Finish();
}

// One row for each row of the matrix `bags`. Sums do round, so it adds as the server must: in
// float, in the order of the keys.
inline Tensor PooledSyntheticValues(const Tensor& bags, int64_t width, Combiner combiner) {
  // A fixed count, which the compiler vectorises: a slow check would delay the replies behind it.
  constexpr int32_t kColumnsAtOnce = 16;
  const int64_t count = bags.shape()[0];
  const auto bag_size = static_cast<size_t>(bags.shape()[1]);
  const float divisor = combiner == Combiner::kMean ? static_cast<float>(bag_size) : 1;
  TensorBuilder values(DType::kFloat, {count, width}, static_cast<size_t>(count * width));
  float* next = values.values<float>().data();
  for (auto keys = bags.values<int64_t>(); !keys.empty(); keys = keys.subspan(bag_size)) {
    for (int32_t first = 0; first < width; first += kColumnsAtOnce) {
      std::array<float, kColumnsAtOnce> sums = {};
      for (const int64_t key : keys.first(bag_size)) {
        for (int32_t i = 0; i < kColumnsAtOnce; ++i) sums[i] += SyntheticElement(key, first + i);
      }
      for (float& sum : sums) sum /= divisor;
      next = std::copy_n(sums.begin(), std::min<int64_t>(kColumnsAtOnce, width - first), next);
    }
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
