#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <span>

#include "core/maps/store.h"
#include "core/runtime/context.h"
#include "tensorops/map_types.h"

namespace tensorops {

// The keys of a batch lookup in a typed map, as cells.
struct KeyBatch {
  Shape shape;
  Column keys;
  // The value of an absent key. Without it, the result is good only if no key was absent.
  std::optional<Column> fallback = {};
};

// Gives one DT_FLOAT row for each bag, adding the values where they lie, and sets `found` for each
// key. A key equal to `skip` is left out, and not found. INVALID_ARGUMENT names what does not suit.
absl::StatusOr<Tensor> PoolValues(OpContext& context, const Map& map, const KeyBatch& batch,
                                  const Pooling& pooling, const std::optional<Column>& skip,
                                  std::span<bool> found);

}  // namespace tensorops
