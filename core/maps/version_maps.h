#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/maps/writer.h"

// Decides which maps a new version shares with others, and gives it its own copies of the rest.
namespace tensorops {

// What a publisher says about one map name in its pipeline.
struct MapSource {
  std::string alias;
  // None to share the map that is called `alias` now, or to follow that name if it is a column's.
  std::optional<uint64_t> id = {};
  // The digest of the table that the version is to have for itself, or empty to share the map. With
  // none, a map that is staged or is a version's own counts as the table of its present digest.
  std::optional<std::string> digest = {};
  // In place of those two: the name to follow.
  std::optional<std::string> followed = {};
};

// Gives a binding to each source as it is now, with no copies. MAP_ABSENT if one is gone.
absl::StatusOr<std::vector<MapBinding>> FindBindings(const OpContext& context, MapWriter& store,
                                                     std::span<const MapSource> sources);

// Gives a binding for each source, as AddVersion takes them. A table is bound to its source if that
// is staged and has no other use here, and otherwise to a staged copy. The ids of the copies are
// added to `copies`, even after a failure. MAP_ABSENT if a source is gone or lacks its digest.
absl::StatusOr<std::vector<MapBinding>> PrepareBindings(const OpContext& context, MapWriter& store,
                                                        std::span<const MapSource> sources,
                                                        std::vector<uint64_t>& copies);

}  // namespace tensorops
