#pragma once

#include <algorithm>
#include <array>
#include <cmath>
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

// The elements of one row. They are whole numbers that the encoding holds exactly, so the answers
// need none of the server's own code.
class SyntheticRow {
 public:
  SyntheticRow(int64_t key, RowEncoding encoding)
      : start_(static_cast<int32_t>(key >> 41)),
        step_(encoding == RowEncoding::kNone ? 1 : static_cast<int32_t>(key & 0xfe) + 1),
        top_(encoding == RowEncoding::kNone   ? -1
             : encoding == RowEncoding::kInt4 ? 15
                                              : 255) {}

  // Writes columns from `first` on.
  void Fill(int32_t first, std::span<float> elements) const {
    int32_t next = start_ + first * step_;
    for (float& element : elements) {
      element = static_cast<float>(next & top_);
      next += step_;
    }
    if (top_ == -1 || first != 0) return;
    // A quantised row that has the lowest and the highest code has a scale of 1 and no bias.
    elements[0] = static_cast<float>(start_ & 256 ? top_ : 0);
    if (elements.size() > 1) elements[1] = static_cast<float>(top_) - elements[0];
  }

 private:
  int32_t start_;
  int32_t step_;
  // The greatest code, or all ones.
  int32_t top_;
};

// One row of `width` floats for each of `keys`.
inline Tensor SyntheticValues(std::span<const int64_t> keys, int64_t width,
                              RowEncoding encoding = RowEncoding::kNone) {
  const auto size = static_cast<size_t>(width);
  TensorBuilder values(DType::kFloat, {std::ssize(keys), width}, keys.size() * size);
  for (size_t i = 0; i < keys.size(); ++i) {
    SyntheticRow(keys[i], encoding).Fill(0, values.values<float>().subspan(i * size, size));
  }
  return std::move(values).Finish();
}

// One row for each row of the matrix `bags`. Sums do round, so it adds as the server must: in
// float, in the order of the keys. Weights must be powers of two, whose products are exact, so that
// every arithmetic has this answer.
inline Tensor PooledSyntheticValues(const Tensor& bags, int64_t width, RowEncoding encoding,
                                    const Pooling& pooling) {
  // A fixed count, which the compiler vectorises: a slow check would delay the replies behind it.
  constexpr int32_t kColumnsAtOnce = 16;
  const int64_t count = bags.shape()[0];
  const auto bag_size = static_cast<size_t>(bags.shape()[1]);
  const std::span<const int64_t> keys = bags.values<int64_t>();
  const auto weight_of = [&](size_t i) {
    return pooling.weights ? pooling.weights->values<float>()[i] : 1;
  };
  TensorBuilder values(DType::kFloat, {count, width}, static_cast<size_t>(count * width));
  float* next = values.values<float>().data();
  for (size_t start = 0; start < keys.size(); start += bag_size) {
    float total = 0;
    float squares = 0;
    for (size_t i = start; i < start + bag_size; ++i) {
      total += weight_of(i);
      squares += weight_of(i) * weight_of(i);
    }
    const float divisor = pooling.combiner == Combiner::kMean    ? total
                          : pooling.combiner == Combiner::kSqrtn ? std::sqrt(squares)
                                                                 : 1;
    for (int32_t first = 0; first < width; first += kColumnsAtOnce) {
      std::array<float, kColumnsAtOnce> pooled;
      pooled.fill(pooling.combiner == Combiner::kMax ? -INFINITY : 0);
      for (size_t i = start; i < start + bag_size; ++i) {
        std::array<float, kColumnsAtOnce> row;
        SyntheticRow(keys[i], encoding).Fill(first, row);
        const float weight = weight_of(i);
        if (pooling.combiner == Combiner::kMax) {
          for (size_t j = 0; j < row.size(); ++j) pooled[j] = std::max(pooled[j], row[j]);
        } else {
          for (size_t j = 0; j < row.size(); ++j) pooled[j] += weight * row[j];
        }
      }
      for (float& element : pooled) element /= divisor;
      next = std::copy_n(pooled.begin(), std::min<int64_t>(kColumnsAtOnce, width - first), next);
    }
  }
  return std::move(values).Finish();
}

inline MapEntries SyntheticRows(int64_t first, int64_t count, int64_t width,
                                RowEncoding encoding = RowEncoding::kNone) {
  TensorBuilder builder(DType::kInt64, {count}, static_cast<size_t>(count));
  for (int64_t& key : builder.values<int64_t>()) key = SyntheticKey(static_cast<uint64_t>(first++));
  const Tensor keys = std::move(builder).Finish();
  return {keys, SyntheticValues(keys.values<int64_t>(), width, encoding)};
}

}  // namespace tensorops::load
