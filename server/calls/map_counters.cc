#include "server/calls/map_counters.h"

#include <algorithm>

namespace tensorops::server {

void MapCounters::Add(std::string_view name, LookupCounts counts) {
  // So a name that stands for no map takes no memory here.
  if (counts.hits + counts.misses == 0) return;
  const auto add = [&](Counters& counters) {
    counters.hits.fetch_add(counts.hits, std::memory_order_relaxed);
    counters.misses.fetch_add(counts.misses, std::memory_order_relaxed);
    if (counts.refusals != 0) counters.refusals += counts.refusals;
  };
  {
    ReaderLock lock(mutex_);
    const auto entry = by_name_.find(name);
    if (entry != by_name_.end()) return add(entry->second);
  }
  Lock lock(mutex_);
  add(by_name_[std::string(name)]);
}

LookupCounts MapCounters::Get(std::string_view name) const {
  ReaderLock lock(mutex_);
  const auto entry = by_name_.find(name);
  if (entry == by_name_.end()) return {};
  return {entry->second.hits, entry->second.misses, entry->second.refusals};
}

void MapCounters::Retain(std::span<const MapInfo> maps) {
  const auto by_name = [](const MapInfo& a, const MapInfo& b) { return a.name < b.name; };
  Lock lock(mutex_);
  std::erase_if(by_name_, [&](const auto& entry) {
    return !std::binary_search(maps.begin(), maps.end(), MapInfo{entry.first}, by_name);
  });
}

}  // namespace tensorops::server
