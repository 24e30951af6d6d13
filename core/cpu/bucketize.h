#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/cpu/boundary_index.h"

namespace tensorops::cpu {

// Sets buckets[i] to the bucket of values[i], for every i that is a multiple of `stride`. The spans
// have the same size. T is float, double, int32_t or int64_t.
template <typename T>
void Bucketize(const BoundaryIndex& index, std::span<const T> values, size_t stride,
               std::span<int32_t> buckets);

}  // namespace tensorops::cpu
