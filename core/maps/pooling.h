#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <span>

#include "core/maps/map.h"
#include "core/runtime/context.h"
#include "tensorops/map_types.h"

namespace tensorops {

// The keys of a batch lookup in a typed map, as cells.
struct KeyBatch {
  // What stands in for a key that is absent, given a fallback.
  std::string_view FallbackFor(size_t key) const {
    return (*fallback)[fallback->size() == 1 ? 0 : key];
  }

  Shape shape;
  Column keys;
  // One value for all absent keys, or one for each key. Without it, the result is good only if no
  // key was absent.
  std::optional<Column> fallback = {};
};

// INVALID_ARGUMENT if these do not go together.
absl::Status CheckPoolingRule(Combiner combiner, Arithmetic arithmetic, bool has_weights);

// PyTorch's offsets into `keys`, with the end that row_splits have.
absl::StatusOr<Tensor> SplitsOfOffsets(const Tensor& offsets, const Tensor& keys, Budget& budget);

// Gives one DT_FLOAT row for each bag, adding the values where they lie, and sets `found` for each
// key. A key equal to `skip` is left out, and not found. INVALID_ARGUMENT names what does not suit.
absl::StatusOr<Tensor> PoolValues(OpContext& context, const Map& map, const KeyBatch& batch,
                                  const Pooling& pooling, const std::optional<Column>& skip,
                                  std::span<bool> found);

}  // namespace tensorops
