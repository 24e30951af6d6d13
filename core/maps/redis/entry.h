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

// The entries of the log, as docs/contributing/formats.md describes them.
namespace tensorops::redis {

// A log sequence number, which names an entry. A failover can make Redis use a number again, but
// never with the same token.
struct Lsn {
  static constexpr size_t kBytes = 16;

  // Zero, which is before every entry, from anything but kBytes.
  static Lsn From(std::string_view bytes);
  std::string bytes() const;

  friend bool operator==(const Lsn&, const Lsn&) = default;

  uint64_t number = 0;
  uint64_t token = 0;
};

// The id in the log's stream of the entry with that number.
inline std::string StreamId(uint64_t number) { return std::to_string(number) + "-0"; }

// For each shard of a map, an entry that wrote to it.
using ShardLsns = std::array<Lsn, kShardCount>;

// One map's part of an entry, in stored cells. Any column may be empty.
struct MapWrites {
  // The shards that hold the keys. Without keys it is the first shard, so that the entry still
  // counts as a write.
  ShardSet Shards() const;

  uint64_t map_id = 0;
  // Erases are applied before inserts.
  Column erases = {};
  Rows inserts = {};
  // For those shards, the entry that wrote to each last before this one.
  ShardLsns before = {};
};

struct Entry {
  // The numbers are stored.
  enum class Kind : uint8_t { kCatalog = 0, kWrite = 1, kChanges = 2, kRestart = 3 };

  // From an element of the reply to XRANGE.
  static absl::StatusOr<Entry> From(const redisReply& element);

  // All that the writer knows of it, which is all but the LSNs.
  std::string Body() const;
  // The length of that.
  size_t bytes() const;
  // Sets each map's `before` from the LSNs of its shards, one after another. False if their
  // number is wrong.
  bool SetBefore(std::string_view lsns);
  // A large insert or erase is several entries, which are appended in one step and have consecutive
  // tokens. This says whether the entry is one of those, other than the first.
  bool continues_batch() const { return kind == Kind::kWrite && lsn.token == after.token + 1; }

  Lsn lsn = {};
  // The entry before it in the log.
  Lsn after = {};
  // kWrite is an insert or an erase, and kChanges an ApplyChanges. kRestart voids every copy, and
  // followers see it only as ABORTED.
  Kind kind = Kind::kCatalog;
  // The new position of each of its maps, or zero to leave them.
  uint64_t position = 0;
  std::vector<MapWrites> maps = {};
};

// Makes one entry of those of each large batch. It has the LSN of the last of them.
std::vector<Entry> JoinBatches(std::vector<Entry> entries);

}  // namespace tensorops::redis
