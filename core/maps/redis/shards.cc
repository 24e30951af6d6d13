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
// Of a scan. They are all in one shard, and so one command.
constexpr size_t kFetchRows = 4096;
constexpr size_t kFetchBytes = kMiB;
// Of one script. Values of varying length are taken to be this long.
constexpr size_t kSweptRows = 1000;
constexpr size_t kSweptValueBytes = 4 * kKiB;
// Of one shard, which may in turn be found renamed, astray and behind.
constexpr int kMostReads = 5;

// Like HMGET, but with lengths in place of all values but the first.
constexpr std::string_view kSizesScript = R"(
local sizes = {redis.call('HGET', KEYS[1], ARGV[1])}
for i = 2, #ARGV do
  local size = redis.call('HSTRLEN', KEYS[1], ARGV[i])
  sizes[i] = (size > 0 or redis.call('HEXISTS', KEYS[1], ARGV[i]) == 1) and size
end
return sizes
)";

constexpr std::string_view kMarkAndKeysScript = R"(
return {redis.call('HGET', KEYS[1], 'n'), redis.call('HKEYS', KEYS[1])}
)";

// What HLEN would give for a logged shard if it were plain.
constexpr std::string_view kLoggedLengthScript = R"(
local kept = redis.call('HGET', KEYS[1], 'u')
if not kept then return 0 end
local _, low, _, high = struct.unpack('<I8I8I8I8', kept)
return redis.call('HLEN', KEYS[1]) - 3 - (high - low)
)";

// Nil if the command is blocked, as some managed services have it.
constexpr std::string_view kBytesScript = R"(
local bytes = redis.pcall('MEMORY', 'USAGE', KEYS[1])
return type(bytes) == 'number' and bytes
)";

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

// Takes the marker's field, then HSET or HDEL and its arguments, of which Lua can pass on only so
// many at once. Gives the number of rows added or erased and the count of writes, or nil.
constexpr std::string_view kWriteScript = R"(
if redis.call('EXISTS', KEYS[1]) == 0 then return false end
local rows = 0
for i = 3, #ARGV, 2000 do
  rows = rows + redis.call(ARGV[2], KEYS[1], unpack(ARGV, i, math.min(i + 1999, #ARGV)))
end
return {rows, redis.call('HINCRBY', KEYS[1], ARGV[1], 1)}
)";

Command WriteCommand(const Key& key, Mutation::Kind kind) {
  return {{"EVAL", kWriteScript, "1", key.name, kMarkerField,
           kind == Mutation::Kind::kInsert ? "HSET" : "HDEL"},
          key.slot};
}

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
  std::array<size_t, kShardCount> places;
  places.fill(kShardCount);
  for (size_t bytes = 0; next < end && bytes < kWindowBytes; ++next) {
    const size_t shard = ShardOf(keys[next]);
    if (places[shard] == kShardCount) {
      places[shard] = groups.size();
      groups.push_back({shard, {}});
      groups.back().rows.reserve(usual_rows);
    }
    groups[places[shard]].rows.push_back(next);
    bytes += keys[next].size() + value_bytes(next);
  }
  return groups;
}

Column ColumnOf(std::span<const std::string_view> cells, size_t width) {
  if (width == kVariableWidth) return {Tensor::Vector(cells), width};
  const size_t size = cells.size() * width;
  TensorBuilder bytes(DType::kUint8, {static_cast<int64_t>(size)}, size);
  for (size_t i = 0; i < cells.size(); ++i) {
    std::memcpy(bytes.data() + i * width, cells[i].data(), width);
  }
  return {std::move(bytes).Finish(), width};
}

std::optional<std::string_view> MarkerIn(const redisReply& reply) {
  return IsNil(reply) ? std::nullopt : std::optional(TextOf(reply));
}

// Calls `read` until that says that the judge has accepted everything.
absl::Status ReadUntilAccepted(const OpContext& context, uint64_t map_id, ShardJudge& judge,
                               absl::FunctionRef<absl::StatusOr<bool>()> read) {
  for (int reads = 0; reads < kMostReads; ++reads) {
    ASSIGN_OR_RETURN(const bool accepted, read());
    if (accepted) return absl::OkStatus();
    RETURN_IF_ERROR(judge.Recover(context));
  }
  return Error(Reason::kStoreUnavailable,
               "the shards of the map with id {} disagree with the log, as during a failover",
               map_id);
}

absl::Status WrongWidth(std::string_view cell, size_t size, size_t width) {
  return Error(absl::StatusCode::kDataLoss, "a {} in Redis has {} bytes, but its map's have {}",
               cell, size, width);
}

}  // namespace

absl::Status Shards::Create(const OpContext& context) const {
  const auto create = [](const Key& key) {
    return Command({"HSET", key.name, kMarkerField, "0"}, key.slot);
  };
  return cluster_.RunAll(context, ForShards(map_id_, ShardForm::kPlain, create)).status();
}

absl::Status Shards::Remove(const OpContext& context, Ack ack) const {
  const auto unlink = [](const Key& key) { return Command({"UNLINK", key.name}, key.slot); };
  // In this order, so that no shard escapes by being renamed.
  for (const ShardForm form : {ShardForm::kPlain, ShardForm::kLogged}) {
    RETURN_IF_ERROR(cluster_.RunAll(context, ForShards(map_id_, form, unlink), ack).status());
  }
  return absl::OkStatus();
}

// Calls `take(row, answer)` once for each key, in no particular order.
absl::Status Shards::Read(const OpContext& context, const Column& keys, Reading reading,
                          absl::FunctionRef<size_t(size_t)> reply_bytes, ShardJudge& judge,
                          absl::FunctionRef<absl::Status(size_t, const redisReply&)> take) const {
  std::vector<Group> groups;
  ShardSet accepted;
  absl::Status taken;
  const auto answer = [&](const Group& group, size_t index, const redisReply& element) {
    if (index == 0) {
      accepted[group.shard] = judge.Accepts(group.shard, MarkerIn(element));
    } else if (accepted[group.shard] && index <= group.rows.size()) {
      taken.Update(take(group.rows[index - 1], element));
    }
  };
  const auto read_groups = [&]() -> absl::StatusOr<bool> {
    accepted.reset();
    const ShardForm form = judge.form();
    std::vector<Command> commands;
    commands.reserve(groups.size());
    for (const Group& group : groups) {
      const Key key = ShardKey(map_id_, group.shard, form);
      Command& command = commands.emplace_back(
          reading == Reading::kValues ? Command({"HMGET", key.name}, key.slot)
                                      : Command({"EVAL", kSizesScript, "1", key.name}, key.slot));
      command.Reserve(1 + group.rows.size(), keys.width());
      command.Add(form == ShardForm::kPlain ? kMarkerField : kMarkField);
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
    RETURN_IF_ERROR(ReadUntilAccepted(context, map_id_, judge, read_groups));
  }
  return absl::OkStatus();
}

absl::Status Shards::Lookup(const OpContext& context, const Column& keys,
                            const LookupOutput& output, const Budget& budget,
                            ShardJudge& judge) const {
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
        [&](size_t) { return values ? width : 0; }, judge, take);
  }
  // A short request can name one huge value many times, and Redis would buffer the whole reply.
  ASSIGN_OR_RETURN(const std::vector<size_t> sizes, ValueSizes(context, keys, judge));
  RETURN_IF_ERROR(budget.Borrow("values", std::reduce(sizes.begin(), sizes.end())));
  return Read(
      context, keys, Reading::kValues, [&](size_t row) { return sizes[row]; }, judge, take);
}

absl::StatusOr<std::vector<size_t>> Shards::ValueSizes(const OpContext& context, const Column& keys,
                                                       ShardJudge& judge) const {
  std::vector<size_t> sizes(keys.size());
  RETURN_IF_ERROR(Read(
      context, keys, Reading::kSizes, [](size_t) -> size_t { return 0; }, judge,
      [&](size_t row, const redisReply& size) {
        sizes[row] = static_cast<size_t>(size.integer);
        return absl::OkStatus();
      }));
  return sizes;
}

absl::StatusOr<Column> Shards::Keys(const OpContext& context, size_t shard,
                                    ShardJudge& judge) const {
  Reply reply;
  const redisReply* fields = nullptr;
  RETURN_IF_ERROR(ReadUntilAccepted(context, map_id_, judge, [&]() -> absl::StatusOr<bool> {
    const Key key = ShardKey(map_id_, shard, judge.form());
    if (judge.form() == ShardForm::kLogged) {
      ASSIGN_OR_RETURN(
          reply, cluster_.RunOne(context, {{"EVAL", kMarkAndKeysScript, "1", key.name}, key.slot}));
      if (reply->elements != 2) return ShardMissing(map_id_);
      fields = reply->element[1];
      return judge.Accepts(shard, MarkerIn(*reply->element[0]));
    }
    // A script would be slower, and a count that is unchanged afterwards was so all along.
    ASSIGN_OR_RETURN(reply, cluster_.RunOne(context, {{"HKEYS", key.name}, key.slot}));
    fields = reply.get();
    if (fields->elements == 0) return judge.Accepts(shard, std::nullopt);
    ASSIGN_OR_RETURN(const Reply marker,
                     cluster_.RunOne(context, {{"HGET", key.name, kMarkerField}, key.slot}));
    return judge.Accepts(shard, MarkerIn(*marker));
  }));
  const size_t width = layout_.key_width;
  std::vector<std::string_view> cells;
  for (const redisReply* field : ElementsOf(*fields)) {
    if (!TextOf(*field).starts_with(kRowPrefix)) continue;
    const std::string_view cell = cells.emplace_back(TextOf(*field).substr(kRowPrefix.size()));
    if (width != kVariableWidth && cell.size() != width)
      return WrongWidth("key", cell.size(), width);
  }
  return ColumnOf(cells, width);
}

absl::StatusOr<Rows> Shards::Fetch(const OpContext& context, Column& keys,
                                   ShardJudge& judge) const {
  const size_t width = layout_.value_width;
  Rows rows{keys.Slice(0, std::min(keys.size(), kFetchRows))};
  std::array<bool, kFetchRows> found{};
  if (width != kVariableWidth) {
    const size_t count = std::clamp<size_t>(kFetchBytes / width, 1, rows.keys.size());
    rows.keys = keys.Slice(0, count);
    TensorBuilder bytes(DType::kUint8, {static_cast<int64_t>(count * width)}, count * width);
    RETURN_IF_ERROR(Lookup(context, rows.keys, {found.data(), bytes.data()}, Budget(), judge));
    rows.values = Column(std::move(bytes).Finish(), width);
  } else {
    ASSIGN_OR_RETURN(const std::vector<size_t> sizes, ValueSizes(context, rows.keys, judge));
    const size_t count =
        RowsWithin(kFetchBytes, sizes.size(), [&](size_t row) { return sizes[row]; });
    rows.keys = keys.Slice(0, count);
    const auto blobs = std::make_shared<std::vector<Blob>>(count);
    RETURN_IF_ERROR(
        Lookup(context, rows.keys, {found.data(), nullptr, blobs->data()}, Budget(), judge));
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

absl::StatusOr<size_t> Shards::Write(const OpContext& context, const Mutation& mutation, Ack ack,
                                     Tally& tally, std::vector<size_t>& refused) const {
  const auto& [keys, values] = mutation.rows;
  const bool insert = mutation.kind == Mutation::Kind::kInsert;
  const auto value_bytes = [&](size_t row) {
    return insert ? mutation.rows.values[row].size() : 0;
  };
  size_t changed = 0;
  for (size_t next = 0; next < keys.size();) {
    const std::vector<Group> groups = TakeWindow(keys, value_bytes, next);
    std::vector<Command> commands;
    commands.reserve(groups.size());
    for (const Group& group : groups) {
      Command& command =
          commands.emplace_back(WriteCommand(ShardKey(map_id_, group.shard), mutation.kind));
      for (const size_t row : group.rows) {
        command.Add(kRowPrefix, keys[row]);
        if (insert) command.Add(values[row]);
      }
    }
    std::vector<Reply> replies;
    const absl::Status status = cluster_.Run(context, commands, ack, replies);
    if (!status.ok() && ReasonOf(status) != Reason::kStoreFull) return status;
    for (size_t i = 0; i < groups.size(); ++i) {
      if (replies[i] == nullptr) continue;
      if (replies[i]->elements != 2) {
        refused.insert(refused.end(), groups[i].rows.begin(), groups[i].rows.end());
        continue;
      }
      changed += static_cast<size_t>(replies[i]->element[0]->integer);
      ++tally[groups[i].shard];
    }
    RETURN_IF_ERROR(status);
  }
  return changed;
}

absl::StatusOr<std::optional<Shards::Tally>> Shards::Writes(const OpContext& context) const {
  const auto ask = [](const Key& key) {
    return Command({"HGET", key.name, kMarkerField}, key.slot);
  };
  ASSIGN_OR_RETURN(const std::vector<Reply> replies,
                   cluster_.RunAll(context, ForShards(map_id_, ShardForm::kPlain, ask)));
  Tally writes{};
  for (size_t shard = 0; shard < kShardCount; ++shard) {
    if (IsNil(*replies[shard])) return std::optional<Tally>();
    writes[shard] = static_cast<int64_t>(NumberIn(TextOf(*replies[shard])));
  }
  return std::optional(writes);
}

absl::StatusOr<Shards::Page> Shards::Sweep(const OpContext& context, ShardForm form, int64_t cutoff,
                                           size_t rows, Bookmark from) const {
  const size_t width =
      layout_.value_width == kVariableWidth ? kSweptValueBytes : layout_.value_width;
  const size_t count = std::clamp<size_t>(std::min(rows, kFetchBytes / width), 1, kSweptRows);
  const Key key = ShardKey(map_id_, from.shard, form);
  ASSIGN_OR_RETURN(const Reply reply,
                   cluster_.RunOne(context, {{"EVAL", kSweepRowsScript, "1", key.name,
                                              std::to_string(from.cursor), std::to_string(count),
                                              std::to_string(cutoff)},
                                             key.slot}));
  const auto answer = ElementsOf(*reply);
  Page page{.found = answer.size() == 4, .next = {from.shard + 1}};
  if (!page.found) return page;
  if (const uint64_t cursor = NumberIn(TextOf(*answer[0]))) page.next = {from.shard, cursor};
  page.rows = static_cast<size_t>(answer[1]->integer);
  page.erased = static_cast<size_t>(answer[2]->integer);
  if (!IsNil(*answer[3])) page.oldest_kept = answer[3]->integer;
  return page;
}

absl::Status Shards::Confirm(const OpContext& context, const Tally& tally) const {
  // A write of no rows, which gives WAIT something to wait for.
  const auto touch = [](const Key& key) { return WriteCommand(key, Mutation::Kind::kInsert); };
  ASSIGN_OR_RETURN(
      const std::vector<Reply> replies,
      cluster_.RunAll(context, ForShards(map_id_, ShardForm::kPlain, touch), Ack::kReplica));
  for (size_t shard = 0; shard < kShardCount; ++shard) {
    if (replies[shard]->elements != 2) return ShardMissing(map_id_);
    if (replies[shard]->element[1]->integer != tally[shard] + 1) {
      return Error(Reason::kStoreUnavailable,
                   "Redis lost rows of the import, as a failover can, so nothing was changed");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Shards::Extent>> Shards::Measure(const OpContext& context,
                                                            Cluster& cluster,
                                                            std::span<const ToMeasure> maps) {
  std::vector<Extent> extents(maps.size());
  for (size_t first = 0; first < maps.size(); first += kMapsMeasuredAtOnce) {
    const size_t end = std::min(maps.size(), first + kMapsMeasuredAtOnce);
    std::vector<Command> commands;
    for (size_t i = first; i < end; ++i) {
      for (size_t shard = 0; shard < kShardCount; ++shard) {
        const Key key = ShardKey(maps[i].record->id, shard, maps[i].form);
        commands.push_back(maps[i].form == ShardForm::kPlain
                               ? Command({"HLEN", key.name}, key.slot)
                               : Command({"EVAL", kLoggedLengthScript, "1", key.name}, key.slot));
        commands.push_back({{"EVAL", kBytesScript, "1", key.name}, key.slot});
        if (!maps[i].record->digest.empty())
          commands.push_back({{"HGET", key.name, kMarkerField}, key.slot});
      }
    }
    ASSIGN_OR_RETURN(const std::vector<Reply> replies, cluster.RunAll(context, commands));
    auto reply = replies.begin();
    for (size_t i = first; i < end; ++i) {
      Extent& extent = extents[i];
      const int64_t row_bytes = LeastRowBytes(maps[i].record->codec().layout());
      for (size_t shard = 0; shard < kShardCount; ++shard) {
        const int64_t fields = (*reply++)->integer;
        extent.whole &= fields != 0;
        extent.rows += std::max<int64_t>(fields - 1, 0);
        const redisReply& usage = **reply++;
        const int64_t bytes = IsNil(usage) ? fields * row_bytes : usage.integer;
        cluster.NoteKeySize(fmt::format("the map with id {}", maps[i].record->id),
                            static_cast<size_t>(bytes));
        extent.bytes += bytes;
        if (!maps[i].record->digest.empty())
          extent.writes += static_cast<int64_t>(NumberIn(TextOf(**reply++)));
      }
    }
  }
  return extents;
}

absl::StatusOr<Shards::Extent> Shards::Measure(const OpContext& context, const MapRecord& record,
                                               ShardForm form) const {
  const ToMeasure map{&record, form};
  ASSIGN_OR_RETURN(const std::vector<Extent> extents, Measure(context, cluster_, {&map, 1}));
  return extents.front();
}

absl::Status ShardMissing(uint64_t map_id) {
  return Error(Reason::kStoreUnavailable,
               "part of the map with id {} is missing from Redis; if that lasts, Redis has lost or "
               "evicted it, and the map has to be imported again",
               map_id);
}

absl::Status AfterPartOfABatch(const absl::Status& status) {
  if (ReasonOf(status) != Reason::kStoreFull) return status;
  return Error(Reason::kStoreUnavailable, "only part of the batch was written: {}",
               MessageOf(status));
}

Column Gather(const Column& column, std::span<const size_t> rows) {
  std::vector<std::string_view> cells;
  cells.reserve(rows.size());
  for (const size_t row : rows) cells.push_back(column[row]);
  return ColumnOf(cells, column.width());
}

Column DropFront(const Column& column, size_t count) {
  return column.Slice(count, column.size() - count);
}

size_t RowsWithin(size_t bytes, size_t count, absl::FunctionRef<size_t(size_t)> weight) {
  size_t rows = 1;
  for (size_t taken = weight(0); rows < count && (taken += weight(rows)) <= bytes;) ++rows;
  return rows;
}

}  // namespace tensorops::redis
