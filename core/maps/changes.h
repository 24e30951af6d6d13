#pragma once

#include <absl/status/status.h>

#include <span>
#include <string_view>

#include "core/base/bytes.h"
#include "core/maps/writer.h"

// ApplyChanges in terms of tensors, and those of its rules that are the same in every store.
namespace tensorops {

// Of one call. Readers of its maps wait while it is made visible, so these bound that wait.
constexpr size_t kMostChangedMaps = 1024;
constexpr size_t kMostChangedKeys = size_t{1} << 18;
// Of keys and values as they are stored.
constexpr size_t kMostChangedBytes = 64 * kMiB;

// That of a store which has taken a change, or holds a map with a position.
constexpr int kStoredVersionOfChanges = 2;

absl::Status CheckChangedMaps(size_t count);

absl::Status ApplyChanges(OpContext& context, MapWriter& store, std::span<const MapChange> changes,
                          const StreamPlace& place);

// POSITION_MISMATCH unless a call at `place` may change a map that is at `position`.
absl::Status CheckPlace(std::string_view name, uint64_t position, const StreamPlace& place);

}  // namespace tensorops
