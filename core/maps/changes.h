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

// The format version of a store that has taken an ApplyChanges, or holds a map with a position.
constexpr int kStoredVersionOfChanges = 2;

absl::Status CheckChangedMaps(size_t count);

absl::Status ApplyChanges(OpContext& context, MapWriter& store, std::span<const MapChange> changes,
                          const StreamPlace& stream);

// KEY_ABSENT unless `map`, which is that of the changes, has the keys that they require.
absl::Status CheckRequiredKeys(const OpContext& context, const RowChanges& changes, const Map& map);

// POSITION_MISMATCH unless a call at `stream` may change a map that is at `position`.
absl::Status CheckPosition(std::string_view name, uint64_t position, const StreamPlace& stream);

}  // namespace tensorops
