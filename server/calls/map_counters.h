#pragma once

#include <atomic>
#include <map>
#include <span>
#include <string>
#include <string_view>

#include "core/base/mutex.h"
#include "core/maps/map_ops.h"

namespace tensorops::server {

// Hits and misses by map name. They stay with the name when its contents are replaced or swapped,
// so that a rate over them has no jump. Thread-safe.
class MapCounters {
 public:
  void Add(std::string_view name, LookupCounts counts);
  LookupCounts Get(std::string_view name) const;
  // Forgets all but these maps, which are sorted by name.
  void Retain(std::span<const MapInfo> maps);

 private:
  struct Counters {
    std::atomic<size_t> hits = 0;
    std::atomic<size_t> misses = 0;
    std::atomic<size_t> refusals = 0;
  };

  mutable SharedMutex mutex_;
  std::map<std::string, Counters, std::less<>> by_name_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorops::server
