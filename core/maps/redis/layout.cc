#include "core/maps/redis/layout.h"

#include "core/base/status.h"

namespace tensorops::redis {
namespace {

// Of any key that has this between its first braces: CRC-16/XMODEM, as Redis Cluster specifies.
uint16_t SlotOfTag(std::string_view tag) {
  uint32_t crc = 0;
  for (const char byte : tag) {
    crc ^= static_cast<uint32_t>(static_cast<uint8_t>(byte)) << 8;
    for (int bit = 0; bit < 8; ++bit) crc = (crc << 1) ^ ((crc & 0x8000) != 0 ? 0x1021 : 0);
  }
  return crc % kSlotCount;
}

// For each slot, the least positive number that hashes to it when written in decimal.
std::vector<uint32_t> FindTags() {
  std::vector<uint32_t> tags(kSlotCount);
  for (uint32_t tag = 1, found = 0; found < kSlotCount; ++tag) {
    uint32_t& least = tags[SlotOfTag(std::to_string(tag))];
    if (least != 0) continue;
    least = tag;
    ++found;
  }
  return tags;
}

}  // namespace

std::vector<size_t> Members(ShardSet shards) {
  std::vector<size_t> members;
  members.reserve(shards.count());
  for (size_t shard = 0; shard < kShardCount; ++shard) {
    if (shards[shard]) members.push_back(shard);
  }
  return members;
}

const Key& CatalogKey() {
  static const Key key{"tensorops:{catalog}", SlotOfTag("catalog")};
  return key;
}

const Key& LogKey() {
  static const Key key{CatalogKey().name + ":log", CatalogKey().slot};
  return key;
}

Key OldShardKey(uint64_t map_id, size_t shard) {
  static const std::vector<uint32_t> tags = FindTags();
  const auto slot =
      static_cast<uint16_t>((map_id + shard * (kSlotCount / kShardCount)) % kSlotCount);
  return {fmt::format("tensorops:{{{}}}:{}:{}", tags[slot], map_id, shard), slot};
}

Key ShardKey(uint64_t map_id, size_t shard) {
  Key key = OldShardKey(map_id, shard);
  key.name += ":logged";
  return key;
}

std::vector<Command> ForShards(uint64_t map_id, absl::FunctionRef<Command(const Key&)> make,
                               ShardSet shards) {
  std::vector<Command> commands;
  commands.reserve(shards.count());
  for (const size_t shard : Members(shards)) commands.push_back(make(ShardKey(map_id, shard)));
  return commands;
}

}  // namespace tensorops::redis
