#include "core/offload/search_trees.h"

#include <algorithm>
#include <bit>

#include "core/cpu/float_keys.h"
#include "core/cuda/kernels/bucketize_kernel.h"

namespace tensorops::offload {
namespace {

static_assert(cuda::kInfinityBits == cpu::kInfinityBits &&
              cuda::kSmallestNormalBits == cpu::kSmallestNormalBits);

constexpr size_t kHeaderWords = cuda::SearchTrees::kHeaderWords;
// Fills out a tree. It exceeds every value's key, so no search passes it.
constexpr int32_t kPaddingKey = INT32_MAX;

// A tree takes one word for each leaf, since node 0 is unused.
size_t LeavesFor(const cpu::BoundaryIndex& column) { return std::bit_ceil(column.keys.size() + 1); }

void WriteTree(std::span<const int32_t> keys, std::span<int32_t> nodes) {
  nodes[0] = kPaddingKey;
  for (size_t level = 1; level < nodes.size(); level *= 2) {
    const size_t spacing = nodes.size() / level;
    for (size_t i = 0; i < level; ++i) {
      const size_t position = i * spacing + spacing / 2 - 1;
      nodes[level + i] = position < keys.size() ? keys[position] : kPaddingKey;
    }
  }
}

}  // namespace

TreeLayout::TreeLayout(std::span<const cpu::BoundaryIndex> columns) : columns_(columns) {
  for (const cpu::BoundaryIndex& column : columns) {
    boundaries_ += column.keys.size();
    words_ += kHeaderWords + LeavesFor(column);
    most_leaves_ = std::max(most_leaves_, LeavesFor(column));
  }
}

void TreeLayout::Write(std::span<int32_t> words) const {
  size_t next = kHeaderWords * columns_.size();
  for (size_t column = 0; column < columns_.size(); ++column) {
    const size_t leaves = LeavesFor(columns_[column]);
    words[kHeaderWords * column] = static_cast<int32_t>(next);
    words[kHeaderWords * column + 1] = static_cast<int32_t>(leaves);
    WriteTree(columns_[column].keys, words.subspan(next, leaves));
    next += leaves;
  }
}

cuda::SearchTrees TreeLayout::At(const char* words) const {
  return {reinterpret_cast<const int32_t*>(words), static_cast<uint32_t>(words_),
          static_cast<uint32_t>(columns_.size()), static_cast<uint32_t>(most_leaves_)};
}

}  // namespace tensorops::offload
