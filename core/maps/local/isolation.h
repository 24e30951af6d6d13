#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <span>

#include "core/base/mutex.h"

// Lets readers of maps in memory see each write whole or not at all. A write is stored and prepared
// first, and then made visible in a short window. LocalReading is the readers' side.
namespace tensorops {

inline uint64_t NewRevision() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

// What readers need to know of the writes to one map.
struct Visibility {
  // Held exclusively through a window. Several are taken in the order of their addresses.
  SharedMutex mutex;
  // Rises as a window opens and as it closes, so it is odd in between.
  std::atomic<uint64_t> epoch = 0;
  std::atomic<uint64_t> position = 0;
  // As Map::revision.
  std::atomic<uint64_t> revision = NewRevision();
};

// Open for as long as it lasts.
class ChangeWindow {
 public:
  // `maps` must be in the order of their addresses, and outlive the window.
  explicit ChangeWindow(std::span<Visibility* const> maps) : maps_(maps) {
    for (Visibility* const map : maps_) locks_.emplace_back(map->mutex);
    for (Visibility* const map : maps_) ++map->epoch;
  }
  ~ChangeWindow() {
    for (Visibility* const map : maps_) map->revision = NewRevision();
    for (Visibility* const map : maps_) ++map->epoch;
  }

 private:
  const std::span<Visibility* const> maps_;
  std::deque<Lock<SharedMutex>> locks_;
};

}  // namespace tensorops
