#include "core/maps/redis/logged_shards.h"

#include <string>
#include <vector>

#include "core/base/bytes.h"
#include "core/base/status.h"

namespace tensorops::redis {
namespace {

// RENAME is allowed past maxmemory, and so then is the rest.
constexpr std::string_view kUpgradeScript = R"(
if redis.call('EXISTS', KEYS[1]) == 1 and redis.call('RENAMENX', KEYS[1], KEYS[2]) == 1 then
  redis.call('HSET', KEYS[2], 'n', ('\0'):rep(24), 'u', ('\0'):rep(32), 'e', '')
end
)";

// Takes the shard's LSN before the entry, the entry's LSN and kind, and the index of the first
// insert. Fields to erase follow, and then fields and values to insert. It gives the mark and, for
// an erase of Kind::kWrite, the counts of the latest ones: another server may have applied it.
// Redis lets a script that starts with HDEL write past maxmemory. Lua passes on only so many
// arguments at once. It is sent with each shard's rows, so it is terse.
constexpr std::string_view kApplyScript = R"(
local s, A, call, min = KEYS[1], ARGV, redis.call, math.min
local mark, kept = unpack(call('HMGET', s, 'n', 'u'))
if not mark then return false end
local inserts = tonumber(A[4])
local counted = A[3] == '1' and inserts > 5
if mark:sub(1, 16) == A[1] then
call('HDEL', s, '')
local fields, old, n, gone = {}, {}, inserts - 5, 0
for i = 1, n do fields[i] = A[i + 4] end
for i = inserts, #A, 2 do n = n + 1 fields[n] = A[i] end
for i = 1, n, 2000 do old[#old + 1] = call('HMGET', s, unpack(fields, i, min(i + 1999, n))) end
for i = 5, inserts - 1, 2000 do
gone = gone + call('HDEL', s, unpack(A, i, min(i + 1999, inserts - 1)))
end
for i = inserts, #A, 2000 do call('HSET', s, unpack(A, i, min(i + 1999, #A))) end
if counted then
call('HSET', s, 'e', A[2]:sub(9) .. struct.pack('<I4', gone) .. call('HGET', s, 'e'):sub(1, 756))
end
local rest, high = struct.unpack('<c24I8', kept)
local undo = cmsgpack.pack(A[2], mark, fields, old)
mark = A[2] .. mark:sub(17)
call('HSET', s, 'n', mark, 'u' .. high, undo, 'u', rest .. struct.pack('<I8', high + 1))
end
return {mark, counted and call('HGET', s, 'e')}
)";

// After kRewindScript. Also takes the LSN that the shard must be at.
constexpr std::string_view kUndoScript = R"(
if redis.call('HGET', shard, 'n'):sub(1, 16) ~= ARGV[2] then return end
redis.call('HDEL', shard, '')
for field, value in pairs(earlier) do
  if value then redis.call('HSET', shard, field, value) else redis.call('HDEL', shard, field) end
end
for i = top, high - 1 do redis.call('HDEL', shard, 'u' .. i) end
redis.call('HSET', shard, 'n', mark,
           'u', struct.pack('<I8I8I8I8', era, low, math.min(middle, top), top))
)";

// After kOpenShardScript. Takes the era.
constexpr std::string_view kDropUndoScript = R"(
redis.call('HDEL', shard, '')
if tonumber(ARGV[1]) > era then
  for i = low, middle - 1 do redis.call('HDEL', shard, 'u' .. i) end
  era, low, middle = tonumber(ARGV[1]), middle, high
end
redis.call('HSET', shard, 'u', struct.pack('<I8I8I8I8', era, low, middle, high))
)";

// From the field `e`: tokens, each with a count.
std::optional<size_t> ErasedBy(uint64_t token, std::string_view counts) {
  for (ByteReader reader(counts); reader.ok();) {
    const bool same = reader.Read<uint64_t>() == token;
    const size_t count = reader.Read<uint32_t>();
    if (same) return count;
  }
  return std::nullopt;
}

// One for each of `shards`, in their order.
void AddApplyCommands(const Entry& entry, const MapWrites& map, ShardSet shards,
                      std::vector<Command>& commands) {
  std::array<size_t, kShardCount> erases{};
  for (size_t i = 0; i < map.erases.size(); ++i) ++erases[ShardOf(map.erases[i])];
  const auto& [keys, values] = map.inserts;
  const std::string lsn = entry.lsn.bytes();
  const std::string kind = std::to_string(static_cast<int>(entry.kind));
  std::array<size_t, kShardCount> indexes{};
  for (const size_t shard : Members(shards)) {
    const Key key = ShardKey(map.map_id, shard);
    indexes[shard] = commands.size();
    commands.push_back({{"EVAL", kApplyScript, "1", key.name, map.before[shard].bytes(), lsn, kind,
                         std::to_string(5 + erases[shard])},
                        key.slot});
    commands.back().Reserve(keys.size() * 3 / (2 * kShardCount),
                            keys.width() + values.width() + 16);
  }
  for (size_t i = 0; i < map.erases.size(); ++i) {
    const size_t shard = ShardOf(map.erases[i]);
    if (shards[shard]) commands[indexes[shard]].Add(kRowPrefix, map.erases[i]);
  }
  for (size_t i = 0; i < keys.size(); ++i) {
    const size_t shard = ShardOf(keys[i]);
    if (!shards[shard]) continue;
    commands[indexes[shard]].Add(kRowPrefix, keys[i]);
    commands[indexes[shard]].Add(values[i]);
  }
}

}  // namespace

std::optional<Lsn> LsnInMark(const redisReply& mark) {
  if (IsNil(mark)) return std::nullopt;
  return Lsn::From(TextOf(mark).substr(0, Lsn::kBytes));
}

absl::Status ShardMissing(uint64_t map_id) {
  return Error(Reason::kStoreUnavailable,
               "part of the map with id {} is missing from Redis; if that lasts, Redis has lost or "
               "evicted it, and the map has to be imported again",
               map_id);
}

absl::StatusOr<LoggedShards::Lsns> LoggedShards::LsnsOf(const OpContext& context, uint64_t map_id,
                                                        ShardSet shards) const {
  const auto ask = [](const Key& key) { return Command({"HGET", key.name, kMarkField}, key.slot); };
  ASSIGN_OR_RETURN(const std::vector<Reply> replies,
                   cluster_.RunAll(context, ForShards(map_id, ask, shards)));
  Lsns lsns;
  auto reply = replies.begin();
  for (const size_t shard : Members(shards)) lsns[shard] = LsnInMark(**reply++);
  return lsns;
}

absl::Status LoggedShards::Upgrade(const OpContext& context, uint64_t map_id,
                                   ShardSet shards) const {
  std::vector<Command> commands;
  for (const size_t shard : Members(shards)) {
    const Key key = OldShardKey(map_id, shard);
    commands.push_back(
        {{"EVAL", kUpgradeScript, "2", key.name, ShardKey(map_id, shard).name}, key.slot});
  }
  return cluster_.RunAll(context, commands).status();
}

absl::Status LoggedShards::Apply(const OpContext& context, const Entry& entry,
                                 std::span<Progress> progress, Ack ack) const {
  std::vector<Command> commands;
  for (size_t i = 0; i < progress.size(); ++i) {
    if (progress[i].left.any()) AddApplyCommands(entry, entry.maps[i], progress[i].left, commands);
  }
  ASSIGN_OR_RETURN(const std::vector<Reply> replies, cluster_.RunAll(context, commands, ack));
  auto reply = replies.begin();
  for (Progress& map : progress) {
    map.passed.reset();
    for (const size_t shard : Members(map.left)) {
      const auto answer = ElementsOf(**reply++);
      if (answer.size() != 2) continue;
      const Lsn lsn = LsnInMark(*answer[0]).value_or(Lsn());
      if (IsNil(*answer[1])) {
        map.left[shard] = lsn != entry.lsn;
        map.passed[shard] = lsn.number > entry.lsn.number;
      } else if (const std::optional<size_t> count =
                     ErasedBy(entry.lsn.token, TextOf(*answer[1]))) {
        map.left.reset(shard);
        map.erased += *count;
      }
    }
  }
  return absl::OkStatus();
}

absl::Status LoggedShards::Undo(const OpContext& context, uint64_t map_id, size_t shard,
                                Lsn diverged, Lsn goal) const {
  static const std::string script =
      fmt::format("{}{}{}", kOpenShardScript, kRewindScript, kUndoScript);
  const Key key = ShardKey(map_id, shard);
  return cluster_
      .RunOne(context, {{"EVAL", script, "1", key.name, goal.bytes(), diverged.bytes()}, key.slot})
      .status();
}

absl::Status LoggedShards::DropUndo(const OpContext& context, uint64_t map_id, uint64_t era,
                                    Ack ack) const {
  static const std::string script = fmt::format("{}{}", kOpenShardScript, kDropUndoScript);
  const auto drop = [&](const Key& key) {
    return Command({"EVAL", script, "1", key.name, std::to_string(era)}, key.slot);
  };
  return cluster_.RunAll(context, ForShards(map_id, drop), ack).status();
}

}  // namespace tensorops::redis
