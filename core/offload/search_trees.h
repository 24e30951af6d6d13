#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/cpu/boundary_index.h"
#include "core/cuda/kernels/launch.h"

namespace tensorops::offload {

// Lays out the boundaries of each column as cuda::SearchTrees. It views `columns`.
class TreeLayout {
 public:
  explicit TreeLayout(std::span<const cpu::BoundaryIndex> columns);

  size_t boundaries() const { return boundaries_; }
  size_t words() const { return words_; }
  // The kernels number the words with 31 bits. The methods below need this to hold.
  bool addressable() const { return words_ <= INT32_MAX; }

  void Write(std::span<int32_t> words) const;
  // For a copy of those words on the device.
  cuda::SearchTrees At(const char* words) const;

 private:
  std::span<const cpu::BoundaryIndex> columns_;
  size_t boundaries_ = 0;
  size_t words_ = 0;
  size_t most_leaves_ = 0;
};

}  // namespace tensorops::offload
