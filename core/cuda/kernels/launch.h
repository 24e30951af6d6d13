#pragma once

#include <cstddef>
#include <cstdint>
#include <variant>

// What a kernel is asked to do. Every pointer is to device memory, and aligned to kPacketBytes.
// nvcc reads this directory's headers, but for open.h, as C++17.
namespace tensorops::cuda {

// The widest load or store that a thread can make.
constexpr size_t kPacketBytes = 16;

// Each column's boundaries as a perfect binary tree of keys (see core/cpu/float_keys.h), in level
// order: the root is node 1, and the children of node n are 2n and 2n + 1. That keeps a level's
// nodes together, where the midpoints of a sorted list would all fall in one shared-memory bank.
struct SearchTrees {
  static constexpr uint32_t kHeaderWords = 2;

  // For each column, the position of its node 0 and its number of leaves; then the trees.
  const int32_t* words;
  uint32_t size;
  uint32_t columns;
  uint32_t most_leaves;
};

template <typename T>
struct BucketizeLaunch {
  SearchTrees trees;
  const T* values;
  int32_t* buckets;
  size_t count;
  // The column of values[0].
  uint32_t first_column;
};

// Fills `output` with `size` bytes, from `first` on, of the table whose row i is row order[i] of
// `table`. `first` is a multiple of kPacketBytes, and so is `size` unless the range ends the table.
struct GatherLaunch {
  const char* table;
  const uint32_t* order;
  size_t rows;
  size_t row_bytes;
  char* output;
  size_t first;
  size_t size;
};

// None may be empty.
using Launch = std::variant<BucketizeLaunch<float>, BucketizeLaunch<double>,
                            BucketizeLaunch<int32_t>, BucketizeLaunch<int64_t>, GatherLaunch>;

}  // namespace tensorops::cuda
