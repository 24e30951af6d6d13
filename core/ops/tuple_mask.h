#pragma once

#include <absl/status/statusor.h>

#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "tensorops/tensor.h"

namespace tensorops {

// A checked `tuple_mask`, with the sharding that it is read under. It describes a tuple: all the
// rows for the first core, then all for the second, and so on. It views the tensor it came from.
class TupleMask {
 public:
  // The vector that an element belongs to. Numbers match the mask's, and serve as indices.
  enum Kind : uint8_t { kInteger = 0, kFloat = 1 };

  struct Element {
    Kind kind;
    size_t length;
  };

  // INVALID_ARGUMENT names the row or the option that is wrong.
  static absl::StatusOr<TupleMask> Create(const Tensor& mask, std::optional<int32_t> spmd_cores);

  size_t rows() const { return entries_.size() / 2; }
  size_t cores() const { return cores_; }
  size_t tuple_size() const { return rows() * cores_; }

  // The sum of the spans of this kind, which is the length of its vector.
  size_t total(Kind kind) const { return totals_[kind]; }

  // Each core's shard follows the last one's, so the elements of a kind, in the tuple's order, are
  // consecutive pieces of its vector.
  Element operator[](size_t position) const {
    const size_t row = cores_ == 1 ? position : position % rows();
    return {static_cast<Kind>(entries_[2 * row]),
            static_cast<uint32_t>(entries_[2 * row + 1]) / cores_};
  }

 private:
  TupleMask(std::span<const int32_t> entries, uint32_t cores) : entries_(entries), cores_(cores) {}

  std::span<const int32_t> entries_;
  uint32_t cores_;
  std::array<size_t, 2> totals_ = {};
};

}  // namespace tensorops
