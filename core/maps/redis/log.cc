#include "core/maps/redis/log.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/base/bytes.h"
#include "core/base/status.h"
#include "core/maps/changes.h"
#include "core/maps/redis/shards.h"

namespace tensorops::redis {
namespace {

// The log holds the entries of two eras. One ends at this size, unless a single entry is larger, or
// at this age. Redis moves the stream between nodes in one piece, and ElastiCache only up to 256
// MB.
constexpr size_t kEraBytes = 32 * kMiB;
constexpr int kLeasesInAnEra = 15;
constexpr size_t kEntriesAtOnce = 256;
// Of those that nobody has written to, each time the routine runs.
constexpr size_t kIdleMapsVisited = 8;
// A writer that is alive applies its entry within these, unless it is very large.
constexpr std::array kPausesForWriters = {1, 1, 1, 2, 2, 4, 4, 8, 8, 16, 16};

// Takes the token, the body, the new and the expected position or '', and whether it only erases.
// Then for each map: its id, its name or '', its record, and a byte for each of its shards. Gives
// 'done' with the place and the shards' former places, or else why not and for which map.
constexpr std::string_view kAppendScript = R"(
local token, body, position, expected = ARGV[3], ARGV[4], ARGV[5], ARGV[6]
local states = {}
for i = 8, #ARGV, 4 do
  local map = (i - 8) / 4
  if ARGV[i + 1] ~= '' and redis.call('HGET', catalog, 'map:' .. ARGV[i + 1]) ~= ARGV[i + 2] then
    return {format, {'renamed', map, ''}}
  end
  states[i] = redis.call('HGET', catalog, 'state:' .. ARGV[i]) or ('0'):rep(20)
  local at = states[i]:sub(1, 20)
  if (expected ~= '' and at ~= expected) or (position ~= '' and position <= at) then
    return {format, {'position', map, at}}
  end
end
for i = 8, #ARGV, 4 do
  if #states[i] == 20 then return {format, {'plain', 0, ''}} end
end
local bytes = tonumber(redis.call('HGET', catalog, 'era_bytes'))
if bytes > 0 and bytes + #body > era_bytes then return {format, {'full', 0, ''}} end
if ARGV[7] == '1' then allow_past_maxmemory() end
local place, before = next_place(token), {}
for i = 8, #ARGV, 4 do
  local state, shards, taken = states[i], ARGV[i + 3], 20
  local parts = {position ~= '' and position or state:sub(1, 20)}
  for j = 1, #shards do
    local at = 21 + 16 * shards:byte(j)
    before[#before + 1] = state:sub(at + 1, at + 16)
    parts[#parts + 1] = state:sub(taken + 1, at)
    parts[#parts + 1] = place
    taken = at + 16
  end
  parts[#parts + 1] = state:sub(taken + 1)
  states[i] = table.concat(parts)
end
before = table.concat(before)
append(place, before, body)
for i = 8, #ARGV, 4 do redis.call('HSET', catalog, 'state:' .. ARGV[i], states[i]) end
return {format, {'done', place, before}}
)";

// Takes a map's id, whose shards have all been adopted.
constexpr std::string_view kSealScript = R"(
local state = redis.call('HGET', catalog, 'state:' .. ARGV[3]) or ''
if #state > 20 then
  allow_past_maxmemory()
  put('state:' .. ARGV[3], state:sub(1, 20) .. 'l' .. state:sub(22))
end
return {format, 'done'}
)";

// Takes a token.
constexpr std::string_view kRestartScript = R"(
if redis.call('HEXISTS', catalog, 'head') == 1 then
  allow_past_maxmemory()
  append(next_place(ARGV[3]), '', '\3')
end
return {format, 'done'}
)";

// Takes the era to end, and gives the one that holds now. Numbers have no gaps, so a length says
// where to cut.
constexpr std::string_view kTrimScript = R"(
local era, cut, head = unpack(redis.call('HMGET', catalog, 'era', 'cut', 'head'))
if era ~= ARGV[3] then return {format, era} end
allow_past_maxmemory()
local last = struct.unpack('<I8', head)
redis.call('XTRIM', KEYS[2], 'MAXLEN', last - cut)
era = string.format('%d', math.max(now, era + 1))
redis.call('HSET', catalog, 'era', era, 'era_bytes', 0, 'trimmed', cut, 'cut', last)
return {format, era}
)";

std::string IdOf(uint64_t number) { return fmt::format("{}-0", number); }

absl::Status LogBroken() {
  return absl::AbortedError(
      "the log in Redis no longer goes on from where it was being read; it was trimmed, or Redis "
      "has lost writes");
}

absl::StatusOr<std::vector<Entry>> Chained(Place after, const redisReply& elements) {
  std::vector<Entry> entries;
  for (const redisReply* element : ElementsOf(elements)) {
    ASSIGN_OR_RETURN(Entry entry, Entry::From(*element));
    if (entry.after != after || entry.kind == Entry::Kind::kRestart) return LogBroken();
    after = entry.place;
    entries.push_back(std::move(entry));
  }
  return entries;
}

size_t IndexOfMap(const Entry& entry, uint64_t map_id) {
  const auto same = [&](const MapWrites& map) { return map.map_id == map_id; };
  return static_cast<size_t>(std::find_if(entry.maps.begin(), entry.maps.end(), same) -
                             entry.maps.begin());
}

}  // namespace

// The entries that Mend has fetched, by number, each with only its map's part.
struct Log::Repairs {
  struct Step {
    Entry entry;
    // Those that lack it.
    ShardSet shards = {};
  };
  std::map<uint64_t, Step> steps;
};

Log::Log(Cluster& cluster, Catalog& catalog, const RedisOptions& options)
    : cluster_(cluster),
      catalog_(catalog),
      options_(options),
      shards_(cluster),
      routine_("redis-log", options.lease / 5, [this](const OpContext& context) {
        const absl::Status status = Maintain(context);
        const bool failing = !status.ok() && !absl::IsCancelled(status);
        if (!std::exchange(failing_, failing) && failing) {
          options_.warn(fmt::format("cannot look after the log for now: {}", MessageOf(status)));
        }
      }) {}

absl::Status Log::Enlist(const OpContext& context, std::span<const uint64_t> map_ids) {
  ASSIGN_OR_RETURN(const std::vector<uint64_t> enlisted, catalog_.Enlist(context, map_ids));
  for (const uint64_t id : enlisted) RETURN_IF_ERROR(Settle(context, id, kAllShards));
  return absl::OkStatus();
}

absl::StatusOr<size_t> Log::Write(const OpContext& context, uint64_t map_id,
                                  const Mutation& mutation) {
  const auto& [keys, values] = mutation.rows;
  const bool insert = mutation.kind == Mutation::Kind::kInsert;
  size_t erased = 0;
  for (size_t first = 0, count = 0; first < keys.size(); first += count) {
    count = RowsWithin(kWindowBytes, std::min(keys.size() - first, kWindowRows), [&](size_t row) {
      return mutation.rows.keys[first + row].size() +
             (insert ? mutation.rows.values[first + row].size() : 0);
    });
    Entry entry{.kind = Entry::Kind::kWrite, .maps = {{map_id}}};
    if (insert) {
      entry.maps[0].inserts = {keys.Slice(first, count), values.Slice(first, count)};
    } else {
      entry.maps[0].erases = keys.Slice(first, count);
    }
    const absl::Status appended = Append(context, entry, {}, {});
    RETURN_IF_ERROR(first == 0 ? appended : AfterPartOfABatch(appended));
    ASSIGN_OR_RETURN(const size_t gone, Finish(context, entry));
    erased += gone;
  }
  return erased;
}

absl::Status Log::ApplyChanges(const OpContext& context, std::span<const RowChanges> changes,
                               const StreamPlace& place) {
  Entry entry{.kind = Entry::Kind::kChanges, .position = place.position};
  entry.maps.reserve(changes.size());
  for (const RowChanges& change : changes) {
    entry.maps.push_back({change.map->id(), change.erases, change.inserts});
  }
  RETURN_IF_ERROR(Append(context, entry, changes, place));
  return Finish(context, entry).status();
}

// Gives the entry its places. `names` is empty, or has the name of each of its maps.
absl::Status Log::Append(const OpContext& context, Entry& entry, std::span<const RowChanges> names,
                         const StreamPlace& place) {
  RETURN_IF_ERROR(cluster_.CheckDurable());
  static const std::string code = fmt::format("local era_bytes = {}{}", kEraBytes, kAppendScript);
  Command script = catalog_.Script(code, Catalog::Keys::kWithLog);
  script.Add(NewToken());
  script.Add(entry.Body());
  script.Add(place.position == 0 ? "" : PositionText(place.position));
  script.Add(place.expected_position ? PositionText(*place.expected_position) : "");
  const auto inserts = [](const MapWrites& map) { return map.inserts.keys.size() != 0; };
  script.Add(std::any_of(entry.maps.begin(), entry.maps.end(), inserts) ? "0" : "1");
  std::vector<uint64_t> ids;
  for (const MapWrites& map : entry.maps) {
    script.Add(std::to_string(map.map_id));
    script.Add(names.empty() ? "" : names[ids.size()].name);
    script.Add(names.empty() ? "" : RecordToText(names[ids.size()].map->record()));
    const std::vector<size_t> shards = Members(map.Shards());
    script.Add(std::string(shards.begin(), shards.end()));
    ids.push_back(map.map_id);
  }

  for (const Clock::time_point give_up = Clock::now() + options_.lease; Clock::now() < give_up;) {
    const Clock::time_point sent = Clock::now();
    ASSIGN_OR_RETURN(
        const Reply reply,
        catalog_.RunScript(context, script, options_.sync_writes ? Ack::kReplica : Ack::kPrimary));
    const auto answer = ElementsOf(*reply->element[1]);
    if (answer.size() != 3) return Garbled();
    const std::string_view outcome = TextOf(*answer[0]);
    if (outcome == "done") {
      entry.place = Place::From(TextOf(*answer[1]));
      catalog_.NoteWritten(entry.place, sent);
      return entry.SetBefore(TextOf(*answer[2])) ? absl::OkStatus() : Garbled();
    }
    if (outcome == "plain") {
      RETURN_IF_ERROR(Enlist(context, ids));
      continue;
    }
    if (outcome == "full") {
      ASSIGN_OR_RETURN(const Catalog::Moment now, catalog_.List(context));
      // Otherwise another writer has seen to it.
      if (now.era_bytes != 0 && now.era_bytes + entry.bytes() > kEraBytes) {
        RETURN_IF_ERROR(WithContext("the log is full", Trim(context, now)));
      }
      continue;
    }
    const auto index = static_cast<size_t>(answer[1]->integer);
    if (index >= names.size()) return Garbled();
    if (outcome == "renamed") {
      return Error(Reason::kMapIdMismatch, "map {} was replaced during the call",
                   Quoted(names[index].name));
    }
    RETURN_IF_ERROR(CheckPlace(names[index].name, NumberIn(TextOf(*answer[2])), place));
    return Garbled();
  }
  return Error(Reason::kStoreUnavailable, "other calls kept the log full; nothing was changed");
}

// Applies an entry that this call has appended, and gives the count of an erase. The shards need no
// replica's word, since the log has one.
absl::StatusOr<size_t> Log::Finish(const OpContext& context, const Entry& entry) {
  std::vector<LoggedShards::Progress> progress;
  progress.reserve(entry.maps.size());
  for (const MapWrites& map : entry.maps) progress.push_back({map.Shards()});
  const auto apply = [&]() -> absl::Status {
    for (int round = 0; round < 4; ++round) {
      RETURN_IF_ERROR(shards_.Apply(context, entry, progress));
      bool finished = true;
      for (size_t i = 0; i < progress.size(); ++i) {
        ShardSet& left = progress[i].left;
        if (left.none()) continue;
        const MapWrites& map = entry.maps[i];
        // A later number is most likely a later entry, but may be one that the log has lost.
        RETURN_IF_ERROR(round == 0 && progress[i].passed.none()
                            ? Await(context, map.map_id, map.before, left)
                            : Settle(context, map.map_id, left));
        left &= ~progress[i].passed;
        finished &= left.none();
      }
      if (finished) return absl::OkStatus();
    }
    return Error(Reason::kStoreUnavailable, "its shards do not show it");
  };
  RETURN_IF_ERROR(WithContext("the write is in the log, for any server to finish", apply()));
  return progress.front().erased;
}

absl::Status Log::Await(const OpContext& context, uint64_t map_id, const ShardPlaces& wanted,
                        ShardSet shards) {
  for (const int pause : kPausesForWriters) {
    ASSIGN_OR_RETURN(const LoggedShards::Places have, shards_.PlacesOf(context, map_id, shards));
    for (const size_t shard : Members(shards)) {
      if (!have[shard]) return Settle(context, map_id, shards);
      if (have[shard] == wanted[shard] || have[shard]->number > wanted[shard].number) {
        shards.reset(shard);
      }
    }
    if (shards.none()) return absl::OkStatus();
    RETURN_IF_ERROR(Pause(context, Milliseconds(pause)));
  }
  return Settle(context, map_id, shards);
}

absl::Status Log::Settle(const OpContext& context, uint64_t map_id, ShardSet needed) {
  ASSIGN_OR_RETURN(const ShardSet lost, Mend(context, map_id));
  return (lost & needed).none() ? absl::OkStatus() : ShardMissing(map_id);
}

absl::StatusOr<MapState> Log::Rediscover(const OpContext& context, uint64_t map_id,
                                         ShardSet needed) {
  ASSIGN_OR_RETURN(MapState state, catalog_.StateOf(context, map_id));
  if (!state.logged()) {
    // The catalogue may have lost that in a failover.
    ASSIGN_OR_RETURN(const ShardSet adopted,
                     shards_.Existing(context, map_id, kAllShards, ShardForm::kLogged));
    if (adopted.none()) return ShardMissing(map_id);
    const absl::Status enlisted = catalog_.Enlist(context, {&map_id, 1}).status();
    RETURN_IF_ERROR(ReasonOf(enlisted) == Reason::kMapIdMismatch ? ShardMissing(map_id) : enlisted);
    ASSIGN_OR_RETURN(state, catalog_.StateOf(context, map_id));
  }
  RETURN_IF_ERROR(Settle(context, map_id, needed));
  return state;
}

// The places of the map's shards, once any that were plain have been adopted.
absl::StatusOr<LoggedShards::Places> Log::Adopted(const OpContext& context, uint64_t map_id) {
  ASSIGN_OR_RETURN(const MapState state, catalog_.StateOf(context, map_id));
  ASSIGN_OR_RETURN(LoggedShards::Places have, shards_.PlacesOf(context, map_id, kAllShards));
  if (!state.logged()) return have;
  ShardSet absent;
  for (size_t shard = 0; shard < kShardCount; ++shard) absent[shard] = !have[shard];
  ASSIGN_OR_RETURN(const ShardSet plain,
                   shards_.Existing(context, map_id, absent, ShardForm::kPlain));
  if (plain.any() && state.stage == MapState::Stage::kLogged) {
    // Redis has gone back to before the map was logged, and so may lack rows that copies have.
    Command restart = catalog_.Script(kRestartScript, Catalog::Keys::kWithLog);
    restart.Add(NewToken());
    RETURN_IF_ERROR(catalog_.RunScript(context, restart, Ack::kReplicaIfPossible).status());
  }
  RETURN_IF_ERROR(shards_.Adopt(context, map_id, plain));
  if (state.stage == MapState::Stage::kJoining) {
    Command seal = catalog_.Script(kSealScript);
    seal.Add(std::to_string(map_id));
    RETURN_IF_ERROR(catalog_.RunScript(context, seal, Ack::kPrimary).status());
  }
  return absent.none() ? have : shards_.PlacesOf(context, map_id, kAllShards);
}

// Follows a shard's chain back from its `last` entry. If that leads to `have`, notes what the shard
// lacks. If it leads past it, the shard has entries that the log has lost, and is taken back.
absl::StatusOr<bool> Log::Trace(const OpContext& context, uint64_t map_id, size_t shard, Place have,
                                Place last, Repairs& repairs) const {
  std::vector<Repairs::Step*> lacked;
  while (last.number > have.number) {
    Repairs::Step& step = repairs.steps[last.number];
    if (step.entry.place != last) {
      const std::string id = IdOf(last.number);
      ASSIGN_OR_RETURN(
          const Reply found,
          cluster_.RunOne(context, {{"XRANGE", LogKey().name, id, id}, LogKey().slot}));
      if (found->elements == 0) return false;
      ASSIGN_OR_RETURN(Entry entry, Entry::From(*found->element[0]));
      const size_t index = IndexOfMap(entry, map_id);
      if (entry.place != last || index == entry.maps.size()) return false;
      entry.maps = {entry.maps[index]};
      step.entry = std::move(entry);
    }
    lacked.push_back(&step);
    const Place before = step.entry.maps[0].before[shard];
    if (before.number >= last.number) return false;
    last = before;
  }
  if (last != have) {
    RETURN_IF_ERROR(shards_.Undo(context, map_id, shard, have, last));
    return false;
  }
  for (Repairs::Step* step : lacked) step->shards.set(shard);
  return true;
}

// Gives the shards that are past mending.
absl::StatusOr<ShardSet> Log::Mend(const OpContext& context, uint64_t map_id) {
  Repairs repairs;
  ShardSet lost;
  // Where each shard was when it could not be traced. It is lost if that happens twice in a row.
  LoggedShards::Places untraced;
  for (ShardSet open = kAllShards; open.any();) {
    // In this order, so that a place which is not in the state's chain never will be.
    ASSIGN_OR_RETURN(const LoggedShards::Places have, Adopted(context, map_id));
    ASSIGN_OR_RETURN(const MapState state, catalog_.StateOf(context, map_id));
    if (!state.logged()) return kAllShards;
    for (const size_t shard : Members(std::exchange(open, {}))) {
      if (have[shard] == state.shards[shard]) continue;
      const std::tuple key(map_id, shard, have[shard].value_or(Place()).token);
      if (Lock lock(mutex_); !have[shard] || hopeless_.contains(key)) {
        lost.set(shard);
        continue;
      }
      ASSIGN_OR_RETURN(const bool traced,
                       Trace(context, map_id, shard, *have[shard], state.shards[shard], repairs));
      if (traced) continue;
      if (std::exchange(untraced[shard], have[shard]) != have[shard]) {
        open.set(shard);
        continue;
      }
      lost.set(shard);
      options_.warn(
          fmt::format("Redis has lost more of shard {} of the map with id {} than its log can mend",
                      shard, map_id));
      Lock lock(mutex_);
      hopeless_.insert(key);
    }
    for (auto& [number, step] : repairs.steps) {
      LoggedShards::Progress progress{std::exchange(step.shards, {})};
      if (progress.left.none()) continue;
      RETURN_IF_ERROR(shards_.Apply(context, step.entry, {&progress, 1}));
      open |= progress.left & ~progress.passed;
    }
  }
  return lost;
}

absl::StatusOr<std::vector<Entry>> Log::AwaitEntries(const OpContext& context, Place after,
                                                     Milliseconds wait) const {
  // Zero would be for ever, and a longer silence would count as a fault.
  const auto block = std::max<int64_t>(1, std::min(wait, options_.timeout / 2).count());
  ASSIGN_OR_RETURN(const Reply reply,
                   cluster_.RunOne(context, {{"XREAD", "COUNT", std::to_string(kEntriesAtOnce),
                                              "BLOCK", std::to_string(block), "STREAMS",
                                              LogKey().name, IdOf(after.number)},
                                             LogKey().slot}));
  if (reply->elements == 0) return std::vector<Entry>();
  if (reply->element[0]->elements != 2) return Garbled();
  return Chained(after, *reply->element[0]->element[1]);
}

absl::StatusOr<std::vector<Entry>> Log::Entries(const OpContext& context, Place after,
                                                Place last) const {
  if (last.number <= after.number) return LogBroken();
  ASSIGN_OR_RETURN(
      const Reply reply,
      cluster_.RunOne(context, {{"XRANGE", LogKey().name, IdOf(after.number + 1), IdOf(last.number),
                                 "COUNT", std::to_string(kEntriesAtOnce)},
                                LogKey().slot}));
  if (reply->elements == 0) return LogBroken();
  return Chained(after, *reply);
}

// Ends the era and drops the entries of the one before, once their shards and replicas have them.
absl::Status Log::Trim(const OpContext& context, const Catalog::Moment& now) {
  std::vector<uint64_t> written;
  for (const auto& [name, record] : now.maps) {
    const ShardPlaces& places = now.StateOf(record.id).shards;
    const auto kept = [&](const Place& place) { return place.number > now.trimmed; };
    if (std::any_of(places.begin(), places.end(), kept)) written.push_back(record.id);
  }
  for (const uint64_t id : written) {
    RETURN_IF_ERROR(Mend(context, id).status());
    RETURN_IF_ERROR(shards_.Tidy(context, id, 0, Ack::kReplicaIfPossible));
  }
  Command script = catalog_.Script(kTrimScript, Catalog::Keys::kWithLog);
  script.Add(std::to_string(now.era));
  ASSIGN_OR_RETURN(const Reply reply, catalog_.RunScript(context, script, Ack::kPrimary));
  for (const uint64_t id : written) {
    RETURN_IF_ERROR(shards_.Tidy(context, id, NumberIn(TextOf(*reply->element[1])), Ack::kPrimary));
  }
  return absl::OkStatus();
}

// One server at a time finishes what writers have left, mends what nobody reads, and ends old eras.
absl::Status Log::Maintain(const OpContext& context) {
  if (!catalog_.may_have_states()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Place head, catalog_.Head(context));
  if (head == Place()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::optional<uint64_t> time,
                   catalog_.TakeTurn(context, "log", options_.lease / 2));
  if (!time) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Catalog::Moment now, catalog_.List(context));

  std::map<uint64_t, ShardPlaces> logged;
  for (const auto& [name, record] : now.maps) {
    const MapState& state = now.StateOf(record.id);
    if (state.logged()) logged[record.id] = state.shards;
  }
  std::erase_if(settled_, [&](const auto& map) { return !logged.contains(map.first); });
  for (size_t i = 0; i < std::min(logged.size(), kIdleMapsVisited); ++i) {
    const auto next = logged.upper_bound(visited_);
    visited_ = (next == logged.end() ? logged.begin() : next)->first;
    settled_.erase(visited_);
    RETURN_IF_ERROR(shards_.Tidy(context, visited_, now.era, Ack::kPrimary));
  }
  for (const auto& [id, places] : logged) {
    if (const auto last = settled_.find(id); last != settled_.end() && last->second == places) {
      continue;
    }
    RETURN_IF_ERROR(Mend(context, id).status());
    settled_[id] = places;
  }
  const auto era_length = static_cast<uint64_t>((kLeasesInAnEra * options_.lease).count());
  if (now.era_bytes < kEraBytes && *time < now.era + era_length) return absl::OkStatus();
  return Trim(context, now);
}

}  // namespace tensorops::redis
