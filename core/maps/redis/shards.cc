#include "core/maps/redis/shards.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "core/base/bytes.h"
#include "core/base/status.h"
#include "core/tensor/builder.h"

namespace tensorops::redis {
namespace {

constexpr size_t kMapsMeasuredAtOnce = 16;
// Of one exchange of a scan.
constexpr size_t kFetchRows = 4096;
constexpr size_t kFetchBytes = kMiB;
// Of one script. Values of varying length are taken to be this long.
constexpr size_t kSweptRows = 1000;
constexpr size_t kSweptValueBytes = 4 * kKiB;
// Of one shard, which may successively be found under its old key, behind, ahead, and in need of an
// undo.
constexpr int kMostReads = 6;

// Like HMGET, but with lengths in place of all values but the first.
constexpr std::string_view kSizesScript = R"(
local sizes = {redis.call('HGET', KEYS[1], ARGV[1])}
for i = 2, #ARGV do
  local size = redis.call('HSTRLEN', KEYS[1], ARGV[i])
  sizes[i] = (size > 0 or redis.call('HEXISTS', KEYS[1], ARGV[i]) == 1) and size
end
return sizes
)";

// After kRewindScript. Also takes 'values' or 'sizes', and then the fields.
constexpr std::string_view kReadEarlierScript = R"(
local answers = {mark}
for i = 3, #ARGV do
  local value = earlier[ARGV[i]]
  if value == nil then value = redis.call('HGET', shard, ARGV[i]) end
  answers[i - 1] = value and (ARGV[2] == 'sizes' and #value or value)
end
return answers
)";

// After kRewindScript.
constexpr std::string_view kKeysScript = R"(
local now = redis.call('HKEYS', shard)
if top == high then return {mark, now} end
local fields = {}
for _, field in ipairs(now) do
  if earlier[field] == nil then fields[#fields + 1] = field end
end
for field, value in pairs(earlier) do
  if value then fields[#fields + 1] = field end
end
return {mark, fields}
)";

// After kOpenShardScript, and perhaps kRewindScript. Gives the mark, the rows, the writes of the
// import, and the bytes, which are nil where a managed service blocks the command.
constexpr std::string_view kMeasureScript = R"(
local rows = redis.call('HLEN', shard) - 4 - (high - low)
for field, value in pairs(earlier) do
  rows = rows + (value and 1 or 0) - redis.call('HEXISTS', shard, field)
end
local bytes = redis.pcall('MEMORY', 'USAGE', shard)
return {mark, rows, redis.call('HGET', shard, 'w'), type(bytes) == 'number' and bytes}
)";

std::string AfterRewinding(std::string_view script) {
  return fmt::format("{}{}{}", kOpenShardScript, kRewindScript, script);
}

// What a row takes in Redis, leaving out any key or value of varying length.
int64_t LeastRowBytes(const RowLayout& layout) {
  constexpr size_t kOverhead = 48;
  const auto known = [](size_t width) { return width == kVariableWidth ? 0 : width; };
  return static_cast<int64_t>(kOverhead + known(layout.key_width) + known(layout.value_width));
}

// Takes a cursor, a count and the cutoff. Gives the next cursor, the rows seen and erased, and the
// earliest time kept; or nil. A double holds such times exactly until the year 2255.
constexpr std::string_view kSweepRowsScript = R"(
if redis.call('EXISTS', KEYS[1]) == 0 then return false end
local cursor, page = unpack(redis.call('HSCAN', KEYS[1], ARGV[1], 'MATCH', 'k*', 'COUNT', ARGV[2]))
local cutoff, erased, oldest = tonumber(ARGV[3]), 0, false
for i = 1, #page, 2 do
  local time = struct.unpack('<i8', page[i + 1]:sub(-8))
  if time <= cutoff then
    erased = erased + redis.call('HDEL', KEYS[1], page[i])
  else
    oldest = math.min(time, oldest or 2 ^ 53)
  end
end
return {cursor, #page / 2, erased, oldest}
)";

// Takes fields and values, of which Lua can pass on only so many at once. Gives the count of
// writes, or nil.
constexpr std::string_view kFillScript = R"(
if redis.call('EXISTS', KEYS[1]) == 0 then return false end
for i = 1, #ARGV, 2000 do
  redis.call('HSET', KEYS[1], unpack(ARGV, i, math.min(i + 1999, #ARGV)))
end
return redis.call('HINCRBY', KEYS[1], 'w', 1)
)";

Command FillCommand(const Key& key) { return {{"EVAL", kFillScript, "1", key.name}, key.slot}; }

// The rows of a batch that one exchange has for one shard, in their order. It becomes one command,
// so a redirection cannot change which of two writes to a key comes last.
struct Group {
  size_t shard;
  std::vector<size_t> rows;
};

// Takes rows from `next` on, until there are enough for an exchange, and moves `next` past them.
std::vector<Group> TakeWindow(const Column& keys, absl::FunctionRef<size_t(size_t)> value_bytes,
                              size_t& next) {
  const size_t end = std::min(keys.size(), next + kWindowRows);
  const size_t usual_rows = 2 * (end - next) / kShardCount;
  std::vector<Group> groups;
  std::array<size_t, kShardCount> indexes;
  indexes.fill(kShardCount);
  for (size_t bytes = 0; next < end && bytes < kWindowBytes; ++next) {
    const size_t shard = ShardOf(keys[next]);
    if (indexes[shard] == kShardCount) {
      indexes[shard] = groups.size();
      groups.push_back({shard, {}});
      groups.back().rows.reserve(usual_rows);
    }
    groups[indexes[shard]].rows.push_back(next);
    bytes += keys[next].size() + value_bytes(next);
  }
  return groups;
}

// Calls `read` until that says that the pin has accepted everything.
absl::Status ReadUntilAccepted(const OpContext& context, uint64_t map_id, Pin& pin,
                               absl::FunctionRef<absl::StatusOr<bool>()> read) {
  for (int reads = 0; reads < kMostReads; ++reads) {
    ASSIGN_OR_RETURN(const bool accepted, read());
    if (accepted) return absl::OkStatus();
    RETURN_IF_ERROR(pin.Recover(context));
  }
  return Error(Reason::kStoreUnavailable,
               "the shards of the map with id {} disagree with the log, as during a failover",
               map_id);
}

absl::Status WrongWidth(std::string_view cell, size_t size, size_t width) {
  return Error(absl::StatusCode::kDataLoss, "a {} in Redis has {} bytes, but its map's have {}",
               cell, size, width);
}

absl::StatusOr<std::vector<Shards::Stats>> MeasureWith(const OpContext& context, Cluster& cluster,
                                                       std::string_view script,
                                                       std::span<const Shards::ToMeasure> maps) {
  std::vector<Command> commands;
  for (const auto& [record, lsns] : maps) {
    for (size_t shard = 0; shard < kShardCount; ++shard) {
      const Key key = ShardKey(record->id, shard);
      commands.push_back({{"EVAL", script, "1", key.name, (*lsns)[shard].bytes()}, key.slot});
    }
  }
  ASSIGN_OR_RETURN(const std::vector<Reply> replies, cluster.RunAll(context, commands));
  std::vector<Shards::Stats> all_stats;
  auto reply = replies.begin();
  for (const auto& [record, lsns] : maps) {
    Shards::Stats& stats = all_stats.emplace_back();
    const int64_t row_bytes = LeastRowBytes(record->codec().layout());
    for (const Lsn& lsn : *lsns) {
      const auto answer = ElementsOf(**reply++);
      if (answer.size() != 4) {
        stats.whole = false;
        continue;
      }
      const int64_t rows = answer[1]->integer;
      const int64_t bytes = IsNil(*answer[3]) ? (rows + 1) * row_bytes : answer[3]->integer;
      cluster.NoteKeySize(fmt::format("the map with id {}", record->id),
                          static_cast<size_t>(bytes));
      stats.exact &= LsnInMark(*answer[0]) == lsn;
      stats.rows += rows;
      stats.writes += static_cast<int64_t>(NumberIn(TextOf(*answer[2])));
      stats.bytes += bytes;
    }
  }
  return all_stats;
}

}  // namespace

absl::Status Shards::Create(const OpContext& context) const {
  const auto create = [](const Key& key) {
    return Command({"HSET", key.name, kWritesField, "0", kMarkField, std::string(24, '\0'), "u",
                    std::string(32, '\0'), "e", ""},
                   key.slot);
  };
  return cluster_.RunAll(context, ForShards(map_id_, create)).status();
}

absl::Status Shards::Remove(const OpContext& context, Ack ack) const {
  // In this order, so that no shard escapes by being upgraded.
  for (const auto key_of : {OldShardKey, ShardKey}) {
    std::vector<Command> commands;
    for (size_t shard = 0; shard < kShardCount; ++shard) {
      const Key key = key_of(map_id_, shard);
      commands.push_back({{"UNLINK", key.name}, key.slot});
    }
    RETURN_IF_ERROR(cluster_.RunAll(context, commands, ack).status());
  }
  return absl::OkStatus();
}

Command Shards::ReadCommand(size_t shard, Reading reading, const Pin& pin) const {
  static const std::string read_earlier = AfterRewinding(kReadEarlierScript);
  const Key key = ShardKey(map_id_, shard);
  const bool values = reading == Reading::kValues;
  if (pin.must_rewind(shard)) {
    return {
        {"EVAL", read_earlier, "1", key.name, pin.lsn(shard).bytes(), values ? "values" : "sizes"},
        key.slot};
  }
  return values ? Command({"HMGET", key.name, kMarkField}, key.slot)
                : Command({"EVAL", kSizesScript, "1", key.name, kMarkField}, key.slot);
}

// Calls `take(row, answer)` once for each key, in no particular order.
absl::Status Shards::Read(const OpContext& context, const Column& keys, Reading reading,
                          absl::FunctionRef<size_t(size_t)> reply_bytes, Pin& pin,
                          absl::FunctionRef<absl::Status(size_t, const redisReply&)> take) const {
  std::vector<Group> groups;
  ShardSet accepted;
  absl::Status taken;
  const auto answer = [&](const Group& group, size_t index, const redisReply& element) {
    if (index == 0) {
      accepted[group.shard] = pin.Accepts(group.shard, LsnInMark(element));
    } else if (accepted[group.shard] && index <= group.rows.size()) {
      taken.Update(take(group.rows[index - 1], element));
    }
  };
  const auto read_groups = [&]() -> absl::StatusOr<bool> {
    accepted.reset();
    std::vector<Command> commands;
    commands.reserve(groups.size());
    for (const Group& group : groups) {
      Command& command = commands.emplace_back(ReadCommand(group.shard, reading, pin));
      command.Reserve(group.rows.size(), keys.width());
      for (const size_t row : group.rows) command.Add(kRowPrefix, keys[row]);
      command.set_sink([&](size_t index, const redisReply& text) { answer(group, index, text); });
    }
    ASSIGN_OR_RETURN(const std::vector<Reply> replies, cluster_.RunAll(context, commands));
    for (size_t i = 0; i < groups.size(); ++i) {
      const auto elements = ElementsOf(*replies[i]);
      if (elements.size() != 1 + groups[i].rows.size()) return ShardMissing(map_id_);
      for (size_t j = 0; j < elements.size(); ++j) {
        if (elements[j] != nullptr) answer(groups[i], j, *elements[j]);
      }
    }
    RETURN_IF_ERROR(taken);
    std::erase_if(groups, [&](const Group& group) { return accepted.test(group.shard); });
    return groups.empty();
  };
  for (size_t next = 0; next < keys.size();) {
    groups = TakeWindow(keys, reply_bytes, next);
    RETURN_IF_ERROR(ReadUntilAccepted(context, map_id_, pin, read_groups));
  }
  return absl::OkStatus();
}

absl::Status Shards::Lookup(const OpContext& context, const Column& keys,
                            const LookupOutput& output, const Budget& budget, Pin& pin) const {
  const size_t width = layout_.value_width;
  const auto take = [&](size_t row, const redisReply& answer) {
    output.found[row] = !IsNil(answer);
    const std::string_view value = TextOf(answer);
    if (output.found[row] && output.fixed_values != nullptr) {
      if (value.size() != width) return WrongWidth("value", value.size(), width);
      std::memcpy(output.fixed_values + row * width, value.data(), width);
    } else if (output.found[row] && output.variable_values != nullptr) {
      output.variable_values[row] = Blob(value);
    }
    return absl::OkStatus();
  };
  if (output.variable_values == nullptr) {
    const bool values = output.fixed_values != nullptr;
    return Read(
        context, keys, values ? Reading::kValues : Reading::kSizes,
        [&](size_t) { return values ? width : 0; }, pin, take);
  }
  // A short request can name one huge value many times, and Redis would buffer the whole reply.
  ASSIGN_OR_RETURN(const std::vector<size_t> sizes, ValueSizes(context, keys, pin));
  RETURN_IF_ERROR(budget.Borrow("values", std::reduce(sizes.begin(), sizes.end())));
  return Read(
      context, keys, Reading::kValues, [&](size_t row) { return sizes[row]; }, pin, take);
}

absl::StatusOr<std::vector<size_t>> Shards::ValueSizes(const OpContext& context, const Column& keys,
                                                       Pin& pin) const {
  std::vector<size_t> sizes(keys.size());
  RETURN_IF_ERROR(Read(
      context, keys, Reading::kSizes, [](size_t) -> size_t { return 0; }, pin,
      [&](size_t row, const redisReply& size) {
        sizes[row] = static_cast<size_t>(size.integer);
        return absl::OkStatus();
      }));
  return sizes;
}

absl::StatusOr<Column> Shards::Keys(const OpContext& context, size_t& shard, Pin& pin) const {
  std::vector<Reply> replies;
  RETURN_IF_ERROR(ListFields(context, shard++, 1, pin, replies));
  // Shards are of about one size, so the first tells how many more make up one Fetch.
  const size_t fields = replies.front()->element[1]->elements;
  const size_t more = std::min(kFetchRows / (fields + 1), kShardCount - shard);
  RETURN_IF_ERROR(ListFields(context, std::exchange(shard, shard + more), more, pin, replies));

  const size_t width = layout_.key_width;
  std::vector<std::string_view> cells;
  for (const Reply& reply : replies) {
    for (const redisReply* field : ElementsOf(*reply->element[1])) {
      if (!TextOf(*field).starts_with(kRowPrefix)) continue;
      const std::string_view cell = cells.emplace_back(TextOf(*field).substr(kRowPrefix.size()));
      if (width != kVariableWidth && cell.size() != width)
        return WrongWidth("key", cell.size(), width);
    }
  }
  return ColumnOf(cells, width);
}

// Adds kKeysScript's reply for each of `count` shards, in no particular order.
absl::Status Shards::ListFields(const OpContext& context, size_t first_shard, size_t count,
                                Pin& pin, std::vector<Reply>& accepted) const {
  static const std::string script = AfterRewinding(kKeysScript);
  if (count == 0) return absl::OkStatus();
  std::vector<size_t> left(count);
  std::iota(left.begin(), left.end(), first_shard);
  return ReadUntilAccepted(context, map_id_, pin, [&]() -> absl::StatusOr<bool> {
    std::vector<Command> commands;
    for (const size_t shard : left) {
      const Key key = ShardKey(map_id_, shard);
      commands.push_back({{"EVAL", script, "1", key.name, pin.lsn(shard).bytes()}, key.slot});
      pin.Rewind(shard);
    }
    ASSIGN_OR_RETURN(std::vector<Reply> replies, cluster_.RunAll(context, commands));
    auto next = replies.begin();
    for (const size_t shard : std::exchange(left, {})) {
      Reply& reply = *next++;
      if (pin.Accepts(shard, reply->elements == 2 ? LsnInMark(*reply->element[0]) : std::nullopt)) {
        accepted.push_back(std::move(reply));
      } else {
        left.push_back(shard);
      }
    }
    return left.empty();
  });
}

absl::StatusOr<Rows> Shards::Fetch(const OpContext& context, Column& keys, Pin& pin) const {
  const size_t width = layout_.value_width;
  Rows rows{keys.Slice(0, std::min(keys.size(), kFetchRows))};
  std::array<bool, kFetchRows> found{};
  if (width != kVariableWidth) {
    const size_t count = std::clamp<size_t>(kFetchBytes / width, 1, rows.keys.size());
    rows.keys = keys.Slice(0, count);
    TensorBuilder bytes(DType::kUint8, {static_cast<int64_t>(count * width)}, count * width);
    RETURN_IF_ERROR(Lookup(context, rows.keys, {found.data(), bytes.data()}, Budget(), pin));
    rows.values = Column(std::move(bytes).Finish(), width);
  } else {
    ASSIGN_OR_RETURN(const std::vector<size_t> sizes, ValueSizes(context, rows.keys, pin));
    const size_t count =
        RowsWithin(kFetchBytes, sizes.size(), [&](size_t row) { return sizes[row]; });
    rows.keys = keys.Slice(0, count);
    const auto blobs = std::make_shared<std::vector<Blob>>(count);
    RETURN_IF_ERROR(
        Lookup(context, rows.keys, {found.data(), nullptr, blobs->data()}, Budget(), pin));
    TensorBuilder views(DType::kString, {static_cast<int64_t>(count)}, count);
    std::transform(blobs->begin(), blobs->end(), views.values<std::string_view>().begin(),
                   std::mem_fn(&Blob::view));
    rows.values = Column(std::move(views).Finish(blobs), width);
  }
  keys = DropFront(keys, rows.keys.size());
  std::vector<size_t> present;
  for (size_t row = 0; row < rows.keys.size(); ++row) {
    if (found[row]) present.push_back(row);
  }
  if (present.size() == rows.keys.size()) return rows;
  return Rows{Gather(rows.keys, present), Gather(rows.values, present)};
}

absl::Status Shards::Fill(const OpContext& context, const Rows& rows, WriteCounts& counts) const {
  const auto value_bytes = [&](size_t row) { return rows.values[row].size(); };
  for (size_t next = 0; next < rows.keys.size();) {
    const std::vector<Group> groups = TakeWindow(rows.keys, value_bytes, next);
    std::vector<Command> commands;
    commands.reserve(groups.size());
    for (const Group& group : groups) {
      Command& command = commands.emplace_back(FillCommand(ShardKey(map_id_, group.shard)));
      for (const size_t row : group.rows) {
        command.Add(kRowPrefix, rows.keys[row]);
        command.Add(rows.values[row]);
      }
    }
    std::vector<Reply> replies;
    const absl::Status status = cluster_.Run(context, commands, Ack::kPrimary, replies);
    if (!status.ok() && ReasonOf(status) != Reason::kStoreFull) return status;
    for (size_t i = 0; i < groups.size(); ++i) {
      if (replies[i] == nullptr) continue;
      if (IsNil(*replies[i])) return ShardMissing(map_id_);
      ++counts[groups[i].shard];
    }
    RETURN_IF_ERROR(status);
  }
  return absl::OkStatus();
}

absl::StatusOr<Shards::Page> Shards::Sweep(const OpContext& context, int64_t cutoff, size_t rows,
                                           ScanPosition from) const {
  const size_t width =
      layout_.value_width == kVariableWidth ? kSweptValueBytes : layout_.value_width;
  const size_t count = std::clamp<size_t>(std::min(rows, kFetchBytes / width), 1, kSweptRows);
  const Key key = ShardKey(map_id_, from.shard);
  ASSIGN_OR_RETURN(const Reply reply,
                   cluster_.RunOne(context, {{"EVAL", kSweepRowsScript, "1", key.name,
                                              std::to_string(from.cursor), std::to_string(count),
                                              std::to_string(cutoff)},
                                             key.slot}));
  const auto answer = ElementsOf(*reply);
  Page page{.next = {from.shard + 1}};
  if (answer.size() != 4) return page;
  if (const uint64_t cursor = NumberIn(TextOf(*answer[0]))) page.next = {from.shard, cursor};
  page.rows = static_cast<size_t>(answer[1]->integer);
  page.erased = static_cast<size_t>(answer[2]->integer);
  if (!IsNil(*answer[3])) page.oldest_kept = answer[3]->integer;
  return page;
}

absl::Status Shards::Confirm(const OpContext& context, const WriteCounts& counts) const {
  // A write of no rows, which gives WAIT something to wait for.
  ASSIGN_OR_RETURN(const std::vector<Reply> replies,
                   cluster_.RunAll(context, ForShards(map_id_, FillCommand), Ack::kReplica));
  for (size_t shard = 0; shard < kShardCount; ++shard) {
    if (IsNil(*replies[shard])) return ShardMissing(map_id_);
    if (replies[shard]->integer != counts[shard] + 1) {
      return Error(Reason::kStoreUnavailable,
                   "Redis lost rows of the import, as a failover can, so nothing was changed");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Shards::Stats>> Shards::Measure(const OpContext& context,
                                                           Cluster& cluster,
                                                           std::span<const ToMeasure> maps) {
  static const std::string script = fmt::format("{}{}", kOpenShardScript, kMeasureScript);
  std::vector<Stats> all_stats;
  while (all_stats.size() < maps.size()) {
    const size_t count = std::min(maps.size() - all_stats.size(), kMapsMeasuredAtOnce);
    ASSIGN_OR_RETURN(const std::vector<Stats> some,
                     MeasureWith(context, cluster, script, maps.subspan(all_stats.size(), count)));
    all_stats.insert(all_stats.end(), some.begin(), some.end());
  }
  return all_stats;
}

absl::StatusOr<Shards::Stats> Shards::Measure(const OpContext& context, const MapRecord& record,
                                              const ShardLsns& lsns) const {
  static const std::string script = AfterRewinding(kMeasureScript);
  const ToMeasure map{&record, &lsns};
  ASSIGN_OR_RETURN(const std::vector<Stats> all_stats,
                   MeasureWith(context, cluster_, script, {&map, 1}));
  return all_stats.front();
}

}  // namespace tensorops::redis
