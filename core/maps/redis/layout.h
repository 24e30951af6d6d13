#pragma once

#include <absl/functional/function_ref.h>

#include <bitset>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/redis/protocol.h"

// The keys and values in Redis, as docs/contributing/formats.md describes them. Every later version
// must go on reading these.
namespace tensorops::redis {

constexpr size_t kShardCount = 64;

using ShardSet = std::bitset<kShardCount>;
constexpr ShardSet kAllShards(~uint64_t{0});
// In ascending order.
std::vector<size_t> Members(ShardSet shards);

// Counts the writes that filled the shard during its import.
constexpr std::string_view kWritesField = "w";
// Starts with the LSN of the last log entry that the shard has applied. Every read asks for it,
// which also tells a lost shard from one that lacks a key.
constexpr std::string_view kMarkField = "n";
// A row's field is this and then its key.
constexpr std::string_view kRowPrefix = "k";

struct Key {
  std::string name;
  uint16_t slot;
};

const Key& CatalogKey();
// In the catalogue's slot.
const Key& LogKey();
// A map's shards lie at even distances over the slots, so each node has its fair share of them.
Key ShardKey(uint64_t map_id, size_t shard);
// Where the shard is in a store that an earlier release wrote, until it is first used.
Key OldShardKey(uint64_t map_id, size_t shard);
// One command for each of `shards`, in ascending order.
std::vector<Command> ForShards(uint64_t map_id, absl::FunctionRef<Command(const Key&)> make,
                               ShardSet shards = kAllShards);

// FNV-1a, whose upper bits are then mixed by a multiplication.
inline size_t ShardOf(std::string_view key) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : key) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001b3;
  static_assert(kShardCount == 1 << 6);
  return (hash * 0x9e3779b97f4a7c15) >> (64 - 6);
}

}  // namespace tensorops::redis
