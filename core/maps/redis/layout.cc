#include "core/maps/redis/layout.h"

#include <vector>

#include "core/base/status.h"
#include "core/maps/redis/protocol.h"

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

const Key& CatalogKey() {
  static const Key key{"tensorops:{catalog}", SlotOfTag("catalog")};
  return key;
}

Key ShardKey(uint64_t map_id, size_t shard) {
  static const std::vector<uint32_t> tags = FindTags();
  const auto slot =
      static_cast<uint16_t>((map_id + shard * (kSlotCount / kShardCount)) % kSlotCount);
  return {fmt::format("tensorops:{{{}}}:{}:{}", tags[slot], map_id, shard), slot};
}

}  // namespace tensorops::redis
