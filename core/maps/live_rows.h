#pragma once

#include <absl/time/time.h>

#include <memory>

#include "core/maps/map.h"

namespace tensorops {

inline bool Expires(const Map& map) { return map.record().options.time_to_live.has_value(); }

// For a map that Expires, and that must outlive the result: its rows that are live at `now`, as a
// map without a time to live. It serves only lookups.
std::unique_ptr<Map> LiveRows(const Map& map, absl::Time now);

}  // namespace tensorops
