#include "core/maps/redis/write_admission.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "core/base/status.h"

namespace tensorops::redis {
namespace {

constexpr Milliseconds kGrantLength(100);
// Other servers write too, and Redis needs several times the bytes of a short row.
constexpr size_t kGrantsInFreeMemory = 32;

// A write that changes nothing, and that Redis refuses once it is at maxmemory and cannot evict.
constexpr std::string_view kTrialWriteScript = R"(
if redis.call('EXISTS', KEYS[1]) == 1 then redis.call('HINCRBY', KEYS[1], 'w', 0) end
)";

// From the reply to INFO.
size_t FreeMemory(const redisReply& info) {
  const uint64_t limit = NumberIn(InfoField(info, "maxmemory"));
  if (limit == 0) return SIZE_MAX;
  const uint64_t allowed = limit + NumberIn(InfoField(info, "mem_not_counted_for_evict"));
  return allowed - std::min(allowed, NumberIn(InfoField(info, "used_memory")));
}

}  // namespace

absl::Status WriteAdmission::Check(const OpContext& context, std::span<const Entry> entries) {
  Parts parts = PartsOf(entries);
  parts.erase(cluster_.OwnerOf(LogKey().slot));
  for (const auto& [node, part] : parts) {
    if (node == nullptr) {
      return Error(Reason::kStoreUnavailable, "no Redis node serves slot {}", part.any_shard.slot);
    }
    RETURN_IF_ERROR(node->fault());
  }
  std::erase_if(parts, [&](const auto& part) {
    return part.second.bytes == 0 || Spend(*part.first, part.second.bytes);
  });
  return parts.empty() ? absl::OkStatus() : Ask(context, parts);
}

WriteAdmission::Parts WriteAdmission::PartsOf(std::span<const Entry> entries) const {
  Parts parts;
  for (const Entry& entry : entries) {
    for (const MapWrites& map : entry.maps) {
      const auto& [keys, values] = map.inserts;
      std::array<size_t, kShardCount> bytes{};
      for (size_t i = 0; i < keys.size(); ++i) {
        bytes[ShardOf(keys[i])] += kRowPrefix.size() + keys[i].size() + values[i].size();
      }
      for (const size_t shard : Members(map.Shards())) {
        Key key = ShardKey(map.map_id, shard);
        Part& part = parts[cluster_.OwnerOf(key.slot)];
        part = {std::move(key), part.bytes + bytes[shard]};
      }
    }
  }
  return parts;
}

bool WriteAdmission::Spend(const Node& node, size_t bytes) {
  Lock lock(mutex_);
  Grant& grant = grants_[&node];
  if (bytes > grant.bytes || Clock::now() > grant.end) return false;
  grant.bytes -= bytes;
  return true;
}

absl::Status WriteAdmission::Ask(const OpContext& context, const Parts& parts) {
  std::vector<Command> commands;
  for (const auto& [node, part] : parts) {
    const Key& key = part.any_shard;
    commands.push_back({{"EVAL", kTrialWriteScript, "1", key.name}, key.slot});
    commands.push_back({{"INFO", "memory"}, key.slot});
    Lock lock(mutex_);
    grants_.erase(node.get());
  }
  ASSIGN_OR_RETURN(const std::vector<Reply> replies, cluster_.RunAll(context, commands));
  Lock lock(mutex_);
  for (size_t index = 1; const auto& [node, part] : parts) {
    const redisReply& info = *replies[std::exchange(index, index + 2)];
    const size_t free_bytes = FreeMemory(info);
    // A node that may evict other keys can be at its limit and still take writes.
    if (part.bytes > free_bytes && InfoField(info, "maxmemory_policy") == "noeviction") {
      return Error(Reason::kStoreFull,
                   "the write needs {} bytes of Redis at {}, which is {} below its maxmemory",
                   part.bytes, node->address().text(), free_bytes);
    }
    grants_[node.get()] = {(free_bytes - std::min(free_bytes, part.bytes)) / kGrantsInFreeMemory,
                           Clock::now() + kGrantLength};
  }
  return absl::OkStatus();
}

}  // namespace tensorops::redis
