#pragma once

#include <absl/functional/function_ref.h>

#include <bitset>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/redis/protocol.h"

// The keys and values in Redis, as docs/redis.md describes them. Every later version must go on
// reading these.
namespace tensorops::redis {

constexpr size_t kShardCount = 64;

using ShardSet = std::bitset<kShardCount>;
constexpr ShardSet kAllShards(~uint64_t{0});
// In ascending order.
std::vector<size_t> Members(ShardSet shards);

// A plain shard is written directly, and a logged one only as the log says.
enum class ShardForm { kPlain, kLogged };

// The field that every shard has, so that a lost shard differs from one that lacks a key. It counts
// the writes to the shard.
constexpr std::string_view kMarkerField = "w";
// What a logged shard has besides, and is asked for in its place: a ShardMark.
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
Key ShardKey(uint64_t map_id, size_t shard, ShardForm form = ShardForm::kPlain);
// One command for each of `shards`, in ascending order.
std::vector<Command> ForShards(uint64_t map_id, ShardForm form,
                               absl::FunctionRef<Command(const Key&)> make,
                               ShardSet shards = kAllShards);

// FNV-1a, whose upper bits are then mixed by a multiplication.
inline size_t ShardOf(std::string_view key) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : key) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001b3;
  static_assert(kShardCount == 1 << 6);
  return (hash * 0x9e3779b97f4a7c15) >> (64 - 6);
}

}  // namespace tensorops::redis
