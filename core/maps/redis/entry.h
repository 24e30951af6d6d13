#pragma once

#include <absl/status/statusor.h>

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/maps/redis/layout.h"
#include "core/maps/rows/rows.h"
#include "core/redis/protocol.h"

// The entries of the log, as docs/redis.md describes them.
namespace tensorops::redis {

// Names an entry. A failover can make Redis use a number again, but never with the same token.
struct Place {
  static constexpr size_t kBytes = 16;

  // Zero, which is before every entry, from anything but kBytes.
  static Place From(std::string_view bytes);
  std::string bytes() const;

  friend bool operator==(const Place&, const Place&) = default;

  uint64_t number = 0;
  uint64_t token = 0;
};

// For each shard of a map, an entry that wrote to it.
using ShardPlaces = std::array<Place, kShardCount>;

// One map's part of an entry, in stored cells. Any column may be empty.
struct MapWrites {
  // Those that it writes to. Without keys that is the first, so that it still counts as a write.
  ShardSet Shards() const;

  uint64_t map_id = 0;
  // These go first.
  Column erases = {};
  Rows inserts = {};
  // For those shards, the entry that wrote to each last before this one.
  ShardPlaces before = {};
};

struct Entry {
  // The numbers are stored.
  enum class Kind : uint8_t { kCatalog = 0, kWrite = 1, kChanges = 2, kRestart = 3 };

  // From an element of the reply to XRANGE.
  static absl::StatusOr<Entry> From(const redisReply& element);

  // All that the writer knows of it, which is all but the places.
  std::string Body() const;
  // The length of that.
  size_t bytes() const;
  // Sets each map's `before` from the places of its shards, one after another. False if their
  // number is wrong.
  bool SetBefore(std::string_view places);

  Place place = {};
  // The entry before it in the log.
  Place after = {};
  // kWrite is an insert or an erase, and kChanges an ApplyChanges. kRestart voids every copy, and
  // followers see it only as ABORTED.
  Kind kind = Kind::kCatalog;
  // The new position of each of its maps, or zero to leave them.
  uint64_t position = 0;
  std::vector<MapWrites> maps = {};
};

}  // namespace tensorops::redis
