#include "core/maps/redis/log.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <utility>

#include "core/base/bytes.h"
#include "core/base/status.h"
#include "core/maps/changes.h"
#include "core/maps/redis/columns.h"

namespace tensorops::redis {
namespace {

constexpr size_t kEntriesAtOnce = 256;

// Goes before the next two. HSET is first, so that a full Redis refuses it.
constexpr std::string_view kDefineStartScript = R"(
local function start_log()
  redis.call('HSET', catalog, 'head', ('\0'):rep(16), 'era', string.format('%d', now),
             'era_bytes', 0, 'cut', 0, 'trimmed', 0, 'format', version)
  redis.call('UNLINK', KEYS[2])
end
)";

// Takes a token.
constexpr std::string_view kStartScript = R"(
if redis.call('HEXISTS', catalog, 'head') == 0 then
  allow_past_maxmemory()
  start_log()
  append(next_lsn(ARGV[3]), '', '\0')
end
return {format, 'done'}
)";

// Takes the new and the expected position or '', whether it only erases, and the number of maps.
// Then for each map its id, its name and record or '', and its Conditions::last_writes. Then for
// each entry its token, its body, and for each map a byte for each shard that it writes. Gives
// 'done' and, for each entry, its LSN followed by its shards' former LSNs. Otherwise it gives why
// not, and for which map.
constexpr std::string_view kAppendScript = R"(
local position, expected, maps, states = ARGV[3], ARGV[4], tonumber(ARGV[6]), {}
for map = 1, maps do
  local id, name, record, last = unpack(ARGV, 3 + 4 * map, 6 + 4 * map)
  if name ~= '' and redis.call('HGET', catalog, 'map:' .. name) ~= record then
    return {format, {'renamed', map - 1, ''}}
  end
  local state = redis.call('HGET', catalog, 'state:' .. id) or ('0'):rep(20)
  local at = state:sub(1, 20)
  if (expected ~= '' and at ~= expected) or (position ~= '' and position <= at) then
    return {format, {'position', map - 1, at}}
  end
  states[map] = #state > 20 and state or state .. 'l' .. ('\0'):rep(1024)
  for j = 1, #last, 17 do
    local at = 21 + 16 * last:byte(j)
    if states[map]:sub(at + 1, at + 16) ~= last:sub(j + 1, j + 16) then
      return {format, {'overtaken', map - 1, ''}}
    end
  end
end
local bytes = tonumber(redis.call('HGET', catalog, 'era_bytes'))
if bytes and bytes >= era_bytes then return {format, {'full'}} end
if ARGV[5] == '1' then allow_past_maxmemory() end
if not bytes then start_log() end
local answer = {'done'}
for i = 7 + 4 * maps, #ARGV, 2 + maps do
  local lsn, before = next_lsn(ARGV[i]), {}
  for map = 1, maps do
    local state, shards, taken = states[map], ARGV[i + 1 + map], 20
    local parts = {position ~= '' and position or state:sub(1, 20)}
    for j = 1, #shards do
      local at = 21 + 16 * shards:byte(j)
      before[#before + 1] = state:sub(at + 1, at + 16)
      parts[#parts + 1] = state:sub(taken + 1, at)
      parts[#parts + 1] = lsn
      taken = at + 16
    end
    parts[#parts + 1] = state:sub(taken + 1)
    states[map] = table.concat(parts)
  end
  before = table.concat(before)
  append(lsn, before, ARGV[i + 1])
  answer[#answer + 1] = lsn .. before
end
for map = 1, maps do redis.call('HSET', catalog, 'state:' .. ARGV[3 + 4 * map], states[map]) end
return {format, answer}
)";

absl::Status LogBroken() {
  return absl::AbortedError(
      "the log in Redis no longer goes on from where it was being read; it was trimmed, or Redis "
      "has lost writes");
}

absl::StatusOr<std::vector<Entry>> Chained(Lsn after, const redisReply& elements) {
  std::vector<Entry> entries;
  for (const redisReply* element : ElementsOf(elements)) {
    ASSIGN_OR_RETURN(Entry entry, Entry::From(*element));
    if (entry.after != after || entry.kind == Entry::Kind::kRestart) return LogBroken();
    after = entry.lsn;
    entries.push_back(std::move(entry));
  }
  return entries;
}

// At least one, so that no script on a shard has more rows than a window.
std::vector<Entry> EntriesFor(uint64_t map_id, const Mutation& mutation) {
  const Rows& rows = mutation.rows;
  const bool insert = mutation.kind == Mutation::Kind::kInsert;
  std::vector<Entry> entries;
  for (size_t first = 0, count = 0; first < rows.keys.size(); first += count) {
    const auto bytes = [&](size_t row) {
      return rows.keys[first + row].size() + (insert ? rows.values[first + row].size() : 0);
    };
    count = RowsWithin(kWindowBytes, std::min(rows.keys.size() - first, kWindowRows), bytes);
    MapWrites writes{map_id};
    if (insert) {
      writes.inserts = {rows.keys.Slice(first, count), rows.values.Slice(first, count)};
    } else {
      writes.erases = rows.keys.Slice(first, count);
    }
    entries.push_back({.kind = Entry::Kind::kWrite, .maps = {std::move(writes)}});
  }
  return entries;
}

Command AppendCommand(const Catalog& catalog, std::span<const Entry> entries,
                      const Log::Conditions& conditions) {
  const auto& [names, last_writes, stream] = conditions;
  static const std::string code = fmt::format("local era_bytes = {}{}{}", LogUpkeep::kEraBytes,
                                              kDefineStartScript, kAppendScript);
  const std::vector<MapWrites>& maps = entries.front().maps;
  const auto inserts = [](const MapWrites& map) { return map.inserts.keys.size() != 0; };
  Command script = catalog.Script(code, Catalog::Keys::kWithLog);
  script.Add(stream.position == 0 ? "" : PositionText(stream.position));
  script.Add(stream.expected_position ? PositionText(*stream.expected_position) : "");
  script.Add(std::any_of(maps.begin(), maps.end(), inserts) ? "0" : "1");
  script.Add(std::to_string(maps.size()));
  for (size_t i = 0; i < maps.size(); ++i) {
    script.Add(std::to_string(maps[i].map_id));
    script.Add(names.empty() ? "" : names[i].name);
    script.Add(names.empty() ? "" : RecordToText(names[i].map->record()));
    script.Add(last_writes.empty() ? "" : last_writes[i]);
  }
  for (const Entry& entry : entries) {
    script.Add(entry.lsn.bytes().substr(sizeof entry.lsn.number));
    script.Add(entry.Body());
    for (const MapWrites& map : entry.maps) {
      const std::vector<size_t> shards = Members(map.Shards());
      script.Add(std::string(shards.begin(), shards.end()));
    }
  }
  return script;
}

// From what follows 'done' in the reply to kAppendScript.
absl::Status SetLsns(std::span<const redisReply* const> answers, std::span<Entry> entries) {
  if (answers.size() != entries.size()) return UnexpectedReply();
  for (size_t i = 0; i < entries.size(); ++i) {
    ByteReader lsns(TextOf(*answers[i]));
    entries[i].lsn = Lsn::From(lsns.Take(Lsn::kBytes));
    if (!entries[i].SetBefore(lsns.rest())) return UnexpectedReply();
  }
  return absl::OkStatus();
}

// For a reply to kAppendScript that names a map.
absl::Status WhyRefused(std::span<const redisReply* const> answer,
                        std::span<const RowChanges> names, const StreamPlace& stream) {
  if (answer.size() != 3 || std::cmp_greater_equal(answer[1]->integer, names.size())) {
    return UnexpectedReply();
  }
  const std::string& name = names[static_cast<size_t>(answer[1]->integer)].name;
  if (TextOf(*answer[0]) == "overtaken") return Log::Overtaken();
  if (TextOf(*answer[0]) == "renamed") {
    return Error(Reason::kMapIdMismatch, "map {} was replaced during the call", Quoted(name));
  }
  RETURN_IF_ERROR(CheckPosition(name, NumberIn(TextOf(*answer[2])), stream));
  return UnexpectedReply();
}

}  // namespace

Log::Log(Cluster& cluster, Catalog& catalog, const RedisOptions& options)
    : cluster_(cluster),
      catalog_(catalog),
      options_(options),
      shards_(cluster),
      admission_(cluster),
      repair_(cluster, catalog, options, own_entries_),
      upkeep_(cluster, catalog, options, repair_) {}

absl::Status Log::Start(const OpContext& context) {
  static const std::string code = fmt::format("{}{}", kDefineStartScript, kStartScript);
  Command script = catalog_.Script(code, Catalog::Keys::kWithLog);
  script.Add(NewToken());
  return catalog_.RunScript(context, script, Ack::kReplicaIfPossible).status();
}

absl::StatusOr<size_t> Log::Write(const OpContext& context, uint64_t map_id,
                                  const Mutation& mutation) {
  if (mutation.rows.keys.size() == 0) return 0;
  std::vector<Entry> entries = EntriesFor(map_id, mutation);
  return Commit(context, entries, {});
}

absl::Status Log::ApplyChanges(const OpContext& context, std::span<const RowChanges> changes,
                               const StreamPlace& stream,
                               const std::map<uint64_t, MapState>& states) {
  std::vector<std::string> last_writes;
  Entry entry{.kind = Entry::Kind::kChanges, .position = stream.position};
  entry.maps.reserve(changes.size());
  for (const RowChanges& change : changes) {
    entry.maps.push_back({change.map->id(), change.erases, change.inserts});
    std::string& last = last_writes.emplace_back();
    if (change.required.size() == 0) continue;
    for (const size_t shard : Members(MapWrites{0, change.required}.Shards())) {
      last += static_cast<char>(shard) + states.at(change.map->id()).shards.at(shard).bytes();
    }
  }
  return Commit(context, {&entry, 1}, {changes, last_writes, stream}).status();
}

absl::Status Log::Overtaken() {
  return Error(
      Reason::kOverloaded,
      "other calls kept writing the rows that this one changes in part; nothing was changed");
}

// The path of every write. The entries are all for the same maps. Gives the count of an erase.
absl::StatusOr<size_t> Log::Commit(const OpContext& context, std::span<Entry> entries,
                                   const Conditions& conditions) {
  RETURN_IF_ERROR(cluster_.CheckDurable());
  const uint64_t first_token = NewId();
  size_t ended = 0;
  const absl::Cleanup end_the_rest = [&] {
    for (; ended < entries.size(); ++ended) own_entries_.End(first_token + ended);
  };
  for (size_t i = 0; i < entries.size(); ++i) {
    entries[i].lsn.token = first_token + i;
    RETURN_IF_ERROR(own_entries_.Begin(context, first_token + i));
  }
  RETURN_IF_ERROR(upkeep_.RetryIfFull(context, [&] {
    RETURN_IF_ERROR(admission_.Check(context, entries));
    return Append(context, entries, conditions);
  }));

  // The log's replica has the write, so the shards' need not. But a large batch would overflow
  // their buffers if it did not wait for them.
  const Ack ack =
      entries.size() > 1 && options_.sync_writes ? Ack::kReplicaIfPossible : Ack::kPrimary;
  size_t erased = 0;
  for (const Entry& entry : entries) {
    const absl::StatusOr<size_t> count = Apply(context, entry, ack);
    RETURN_IF_ERROR(
        WithContext("the write is in the log, for any server to finish", count.status()));
    erased += *count;
    own_entries_.End(first_token + ended++);
  }
  return erased;
}

// Appends all the entries or none, and gives them their LSNs.
absl::Status Log::Append(const OpContext& context, std::span<Entry> entries,
                         const Conditions& conditions) {
  const Command script = AppendCommand(catalog_, entries, conditions);
  const Ack ack = options_.sync_writes ? Ack::kReplica : Ack::kPrimary;
  for (const Clock::time_point give_up = Clock::now() + options_.lease; Clock::now() < give_up;) {
    const Clock::time_point sent = Clock::now();
    ASSIGN_OR_RETURN(const Reply reply, catalog_.RunScript(context, script, ack));
    const auto answer = ElementsOf(*reply->element[1]);
    if (answer.empty()) return UnexpectedReply();
    if (TextOf(*answer[0]) == "done") {
      RETURN_IF_ERROR(SetLsns(answer.subspan(1), entries));
      catalog_.NoteWritten(entries.back().lsn, sent);
      return absl::OkStatus();
    }
    if (TextOf(*answer[0]) != "full")
      return WhyRefused(answer, conditions.names, conditions.stream);
    RETURN_IF_ERROR(WithContext("the log is full", upkeep_.EndFullEra(context)));
  }
  return Error(Reason::kStoreUnavailable, "other calls kept the log full; nothing was changed");
}

// Brings the shards to an entry that this call has appended, and gives the count of an erase.
absl::StatusOr<size_t> Log::Apply(const OpContext& context, const Entry& entry, Ack ack) {
  std::vector<LoggedShards::Progress> progress;
  progress.reserve(entry.maps.size());
  for (const MapWrites& map : entry.maps) {
    progress.push_back({map.Shards()});
    // A shard refuses rows that come out of order, and they would have to be sent again.
    RETURN_IF_ERROR(repair_.AwaitOwnWriters(context, map.before, progress.back().left));
  }
  for (int round = 0; round < 4; ++round) {
    RETURN_IF_ERROR(shards_.Apply(context, entry, progress, ack));
    bool finished = true;
    for (size_t i = 0; i < progress.size(); ++i) {
      ShardSet& left = progress[i].left;
      if (left.none()) continue;
      const MapWrites& map = entry.maps[i];
      // A later number is most likely a later entry, but may be one that the log has lost.
      RETURN_IF_ERROR(round == 0 && progress[i].passed.none()
                          ? repair_.Await(context, map.map_id, map.before, left)
                          : repair_.Repair(context, map.map_id, left));
      left &= ~progress[i].passed;
      finished &= left.none();
    }
    if (finished) return progress.front().erased;
  }
  return Error(Reason::kStoreUnavailable, "its shards do not show it");
}

absl::StatusOr<std::vector<Entry>> Log::AwaitEntries(const OpContext& context, Lsn after,
                                                     Milliseconds wait) const {
  // Zero would be for ever, and a longer silence would count as a fault.
  const auto block = std::max<int64_t>(1, std::min(wait, options_.timeout / 2).count());
  ASSIGN_OR_RETURN(const Reply reply,
                   cluster_.RunOne(context, {{"XREAD", "COUNT", std::to_string(kEntriesAtOnce),
                                              "BLOCK", std::to_string(block), "STREAMS",
                                              LogKey().name, StreamId(after.number)},
                                             LogKey().slot}));
  if (reply->elements == 0) return std::vector<Entry>();
  if (reply->element[0]->elements != 2) return UnexpectedReply();
  return Chained(after, *reply->element[0]->element[1]);
}

absl::StatusOr<std::vector<Entry>> Log::Entries(const OpContext& context, Lsn after,
                                                Lsn last) const {
  if (last.number <= after.number) return LogBroken();
  ASSIGN_OR_RETURN(
      const Reply reply,
      cluster_.RunOne(context, {{"XRANGE", LogKey().name, StreamId(after.number + 1),
                                 StreamId(last.number), "COUNT", std::to_string(kEntriesAtOnce)},
                                LogKey().slot}));
  if (reply->elements == 0) return LogBroken();
  return Chained(after, *reply);
}

}  // namespace tensorops::redis
