#pragma once

#include <array>
#include <atomic>

#include "core/maps/mirror/mirror.h"
#include "core/maps/reader.h"

namespace tensorops {

// Reads a call's maps from the mirror if each of them has a fresh copy there, and otherwise all of
// them from Redis, which may be at another moment. Thread-safe.
class MirrorReader final : public MapReader {
 public:
  // Both must outlive it.
  MirrorReader(const Mirror& mirror, const MapReader& redis) : mirror_(mirror), redis_(redis) {}

  std::unique_ptr<MapReading> ReadNames(std::span<const std::string> names) const override;
  absl::StatusOr<std::unique_ptr<MapReading>> ReadVersion(std::string_view name,
                                                          int64_t number) const override;

  // How many readings of mirrored maps went to Redis for this cause.
  size_t fallbacks(size_t state) const { return fallbacks_.at(state); }

 private:
  class Reading;

  const Mirror& mirror_;
  const MapReader& redis_;
  mutable std::array<std::atomic<size_t>, MirrorHealth::kStates> fallbacks_ = {};
};

}  // namespace tensorops
