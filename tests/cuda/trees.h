#pragma once

#include <string_view>
#include <vector>

#include "core/cpu/float_keys.h"
#include "core/offload/search_trees.h"

namespace tensorops::offload {

// Boundaries as the kernels take them.
class Trees {
 public:
  explicit Trees(const std::vector<std::vector<float>>& lists) : keys_(lists.size()) {
    for (size_t i = 0; i < lists.size(); ++i) {
      for (const float boundary : lists[i]) keys_[i].push_back(cpu::BoundaryKey(boundary));
      columns_.push_back({.keys = keys_[i]});
    }
    words_.resize(TreeLayout(columns_).words());
    TreeLayout(columns_).Write(words_);
  }

  std::string_view bytes() const {
    return {reinterpret_cast<const char*>(words_.data()), words_.size() * sizeof(int32_t)};
  }
  cuda::SearchTrees At(const char* copy) const { return TreeLayout(columns_).At(copy); }

 private:
  std::vector<std::vector<int32_t>> keys_;
  std::vector<cpu::BoundaryIndex> columns_;
  std::vector<int32_t> words_;
};

}  // namespace tensorops::offload
