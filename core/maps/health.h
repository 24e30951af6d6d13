#pragma once

#include <array>
#include <chrono>
#include <cstddef>

// What a store reports for metrics and health checks.
namespace tensorops {

// How a store's own disk is doing. The sizes are about a second old, unless the disk has stalled.
struct DiskHealth {
  // The age of the oldest disk operation in progress, in the background or not. Zero for none.
  std::chrono::duration<double> oldest_operation = {};
  size_t free_bytes = 0;
  // What the store's files take.
  size_t used_bytes = 0;
  // What `used_bytes + free_bytes` must come to for today's maps to take overwrites without end.
  size_t needed_bytes = 0;
};

// Where the lookups of a mirrored map go: to its copy, or for one of the other reasons to Redis.
// The first four are states of a map. kBehind holds for all at once, and kPartly for one pipeline.
enum class MirrorState { kServing, kLoading, kTooLarge, kFailed, kBehind, kPartly };

struct MirrorHealth {
  static constexpr size_t kStatesOfAMap = 4;
  static constexpr size_t kStates = 6;

  // The most by which an answer from a copy would now be out of date.
  std::chrono::duration<double> lag = {};
  // These two are by MirrorState.
  std::array<size_t, kStatesOfAMap> maps = {};
  std::array<size_t, kStates> fallbacks = {};
  // Copies that were dropped although their maps are still mirrored.
  size_t reloads = 0;
};

}  // namespace tensorops
