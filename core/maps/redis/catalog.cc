#include "core/maps/redis/catalog.h"

#include <algorithm>
#include <set>
#include <utility>

#include "core/base/status.h"
#include "core/maps/redis/layout.h"

namespace tensorops::redis {
namespace {

constexpr std::string_view kNamePrefix = "map:";
constexpr std::string_view kUnnamedPrefix = "unnamed:";
constexpr Milliseconds kResendPause(50);

// Every script takes the format that its writes need and the length of a lease first, and gives the
// stored format and a result. Script() defines `newest`. All leases go by this one node's clock.
constexpr std::string_view kPrelude = R"(
local catalog = KEYS[1]
local format = redis.call('HGET', catalog, 'format')
local stored = tonumber(format or 1)
if not stored or stored < 1 or stored > newest then return {format, false} end
local version = math.max(stored, tonumber(ARGV[1]))
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
-- A script that starts with a deletion may write even past maxmemory, and it takes a write to
-- delete a map.
redis.call('HDEL', catalog, '')
local function put(field, value) redis.call('HSET', catalog, field, value, 'format', version) end
local function expiry(id) return tonumber(redis.call('HGET', catalog, 'lease:' .. id)) or 0 end
local function renew(id) put('lease:' .. id, math.max(expiry(id), now + ARGV[2])) end
)";

// A write that changes nothing, and gives WAIT something to wait for.
constexpr std::string_view kTouch = R"(
put('format', version)
return {format, 'done'}
)";

// Takes the most maps allowed and a receipt, then triples of a field, the value that it must have
// and its next value, with '' for none. Gives 'done', 'full', or the field that has another value.
// The receipt is an id, whose lease shows that the script has run, so that it can be sent again.
constexpr std::string_view kApply = R"(
if expiry(ARGV[4]) > 0 then
  renew(ARGV[4])
  return {format, 'done'}
end
local added = 0
for i = 5, #ARGV, 3 do
  local field, old, new = ARGV[i], ARGV[i + 1], ARGV[i + 2]
  if (redis.call('HGET', catalog, field) or '') ~= old then return {format, field} end
  if field:find('^map:') then added = added + (old == '' and 1 or 0) - (new == '' and 1 or 0) end
end
local maps = (redis.call('HGET', catalog, 'maps') or 0) + added
if added > 0 and maps > tonumber(ARGV[3]) then return {format, 'full'} end
put('maps', maps)
renew(ARGV[4])
for i = 5, #ARGV, 3 do
  local field, new = ARGV[i], ARGV[i + 2]
  local id = field:match('^unnamed:(.*)')
  if new == '' then
    redis.call('HDEL', catalog, field)
  else
    put(field, new)
    if id then renew(id) end
  end
end
return {format, 'done'}
)";

// Takes the ids whose leases to renew, and gives those that it has condemned.
constexpr std::string_view kSweep = R"(
for i = 3, #ARGV do renew(ARGV[i]) end
local condemned = {}
for _, field in ipairs(redis.call('HKEYS', catalog)) do
  local kind, id = field:match('^(%a+):(%d+)$')
  if kind == 'lease' and expiry(id) <= now then
    redis.call('HDEL', catalog, field)
  elseif kind == 'unnamed' and expiry(id) <= now then
    put(field, 'condemned')
    condemned[#condemned + 1] = id
  end
end
return {format, condemned}
)";

// Redis has no catalogue until the first map is made.
absl::Status CheckFormat(const redisReply& format) {
  const uint64_t version = IsNil(format) ? 1 : NumberIn(TextOf(format));
  if (version >= 1 && std::cmp_less_equal(version, NewestStoredVersion())) return absl::OkStatus();
  return Error(absl::StatusCode::kFailedPrecondition,
               "the maps in Redis have format version {}, but this server reads up to {}; run a "
               "newer server",
               Quoted(TextOf(format)), NewestStoredVersion());
}

absl::Status Garbled() {
  return Error(Reason::kStoreUnavailable, "Redis gave a reply of an unexpected form");
}

// Gives the format's value, and then those of `prefix` with each of the names.
absl::StatusOr<Reply> ReadFields(const OpContext& context, Cluster& cluster,
                                 std::string_view prefix, std::span<const std::string> names) {
  Command command({"HMGET", CatalogKey().name, "format"}, CatalogKey().slot);
  for (const std::string& name : names) command.Add(prefix, name);
  ASSIGN_OR_RETURN(Reply reply, cluster.RunOne(context, command));
  if (reply->elements != 1 + names.size()) return Garbled();
  RETURN_IF_ERROR(CheckFormat(*reply->element[0]));
  return reply;
}

std::string UnnamedField(uint64_t map_id) { return fmt::format("{}{}", kUnnamedPrefix, map_id); }

std::string RecordOf(const Catalog::Entries& entries, std::string_view name) {
  const auto entry = entries.find(name);
  return entry == entries.end() ? "" : RecordToText(entry->second);
}

std::set<uint64_t> IdsOnlyIn(const Catalog::Entries& entries, const Catalog::Entries& others) {
  std::set<uint64_t> ids;
  for (const auto& [name, record] : entries) ids.insert(record.id);
  for (const auto& [name, record] : others) ids.erase(record.id);
  return ids;
}

}  // namespace

// An empty value stands for an absent field.
struct Catalog::Edit {
  std::string field;
  std::string expected;
  std::string next;
  // The format that `next` needs.
  int version = 1;
};

absl::StatusOr<Catalog::Entries> Catalog::Find(const OpContext& context,
                                               std::span<const std::string> names) const {
  ASSIGN_OR_RETURN(const Reply reply, ReadFields(context, cluster_, kNamePrefix, names));
  Entries entries;
  for (size_t i = 0; i < names.size(); ++i) {
    const redisReply& record = *reply->element[1 + i];
    if (IsNil(record)) continue;
    ASSIGN_OR_RETURN(entries[names[i]], RecordFromText(TextOf(record)));
  }
  return entries;
}

absl::StatusOr<Catalog::Entries> Catalog::List(const OpContext& context) const {
  ASSIGN_OR_RETURN(const Reply reply,
                   cluster_.RunOne(context, {{"HGETALL", CatalogKey().name}, CatalogKey().slot}));
  const auto items = ElementsOf(*reply);
  for (size_t i = 0; i + 1 < items.size(); i += 2) {
    if (TextOf(*items[i]) == "format") RETURN_IF_ERROR(CheckFormat(*items[i + 1]));
  }
  Entries entries;
  for (size_t i = 0; i + 1 < items.size(); i += 2) {
    const std::string_view field = TextOf(*items[i]);
    if (!field.starts_with(kNamePrefix)) continue;
    ASSIGN_OR_RETURN(entries[std::string(field.substr(kNamePrefix.size()))],
                     RecordFromText(TextOf(*items[i + 1])));
  }
  return entries;
}

absl::Status Catalog::CheckRoom(const OpContext& context) const {
  const std::string field = "maps";
  ASSIGN_OR_RETURN(const Reply reply, ReadFields(context, cluster_, "", {&field, 1}));
  return NumberIn(TextOf(*reply->element[1])) < options_.max_maps ? absl::OkStatus()
                                                                  : TooManyMaps();
}

absl::Status Catalog::AnnounceImport(const OpContext& context, uint64_t map_id) {
  const Edit edit{UnnamedField(map_id), "", "importing"};
  return RunScript(context, ApplyScript(map_id, {&edit, 1}), Ack::kReplica).status();
}

absl::Status Catalog::Change(const OpContext& context, std::span<const std::string> names,
                             absl::FunctionRef<absl::Status(Entries&)> edit) {
  const Clock::time_point give_up = Clock::now() + options_.timeout;
  const uint64_t receipt = NewId();
  do {
    ASSIGN_OR_RETURN(const Entries before, Find(context, names));
    Entries after = before;
    RETURN_IF_ERROR(edit(after));
    std::vector<Edit> edits;
    edits.reserve(names.size());
    for (const std::string& name : names) {
      edits.push_back(
          {std::string(kNamePrefix) + name, RecordOf(before, name), RecordOf(after, name)});
      if (after.contains(name)) edits.back().version = after[name].stored_version();
    }
    for (const uint64_t id : IdsOnlyIn(after, before)) {
      edits.push_back({UnnamedField(id), "importing", ""});
    }
    for (const uint64_t id : IdsOnlyIn(before, after)) {
      edits.push_back({UnnamedField(id), "", "retired"});
    }
    // Replicas that do not confirm have to be found out while the change can still be refused.
    RETURN_IF_ERROR(WithContext("nothing was changed",
                                RunScript(context, Script(kTouch), Ack::kReplica).status()));
    ASSIGN_OR_RETURN(const bool applied, Apply(context, receipt, edits));
    if (applied) return absl::OkStatus();
  } while (Clock::now() < give_up);
  return Error(Reason::kStoreUnavailable, "other calls kept changing the same maps");
}

// False, with nothing changed, if a name no longer has the expected entry.
absl::StatusOr<bool> Catalog::Apply(const OpContext& context, uint64_t receipt,
                                    std::span<const Edit> edits) {
  const Command script = ApplyScript(receipt, edits);
  // Well before the receipt's lease can end.
  const Clock::time_point give_up = Clock::now() + options_.lease / 2;
  absl::StatusOr<Reply> reply = RunScript(context, script, Ack::kReplicaIfPossible);
  while (absl::IsUnavailable(reply.status()) && Clock::now() < give_up) {
    RETURN_IF_ERROR(Pause(context, kResendPause));
    reply = RunScript(context, script, Ack::kReplicaIfPossible);
  }
  if (absl::IsUnavailable(reply.status())) {
    return WithContext("the change may or may not have been made", reply.status());
  }
  RETURN_IF_ERROR(reply.status());
  const std::string_view outcome = TextOf(*(*reply)->element[1]);
  if (outcome == "full") return TooManyMaps();
  if (outcome.starts_with(kUnnamedPrefix)) {
    return Error(Reason::kStoreUnavailable,
                 "the import was given up while Redis was out of reach, so nothing was changed");
  }
  return outcome == "done";
}

absl::StatusOr<std::vector<uint64_t>> Catalog::Sweep(const OpContext& context,
                                                     std::span<const uint64_t> in_use) {
  Command script = Script(kSweep);
  for (const uint64_t id : in_use) script.Add(std::to_string(id));
  // Leases must be renewed whatever the replicas do. But rows may go only once a replica knows that
  // they are condemned, or a failover could give them a name again.
  ASSIGN_OR_RETURN(Reply reply, RunScript(context, script, Ack::kPrimary));
  if (reply->element[1]->elements != 0) {
    ASSIGN_OR_RETURN(reply, RunScript(context, script, Ack::kReplica));
  }
  std::vector<uint64_t> condemned;
  for (const redisReply* id : ElementsOf(*reply->element[1])) {
    condemned.push_back(NumberIn(TextOf(*id)));
  }
  return condemned;
}

absl::Status Catalog::Forget(const OpContext& context, uint64_t map_id) {
  return cluster_
      .RunOne(context, {{"HDEL", CatalogKey().name, UnnamedField(map_id)}, CatalogKey().slot})
      .status();
}

Command Catalog::Script(std::string_view body, int version) const {
  return {{"EVAL", fmt::format("local newest = {}{}{}", NewestStoredVersion(), kPrelude, body), "1",
           CatalogKey().name, std::to_string(version), std::to_string(options_.lease.count())},
          CatalogKey().slot};
}

Command Catalog::ApplyScript(uint64_t receipt, std::span<const Edit> edits) const {
  int version = 1;
  for (const Edit& edit : edits) version = std::max(version, edit.version);
  Command script = Script(kApply, version);
  script.Add(std::to_string(options_.max_maps));
  script.Add(std::to_string(receipt));
  for (const Edit& edit : edits) {
    script.Add(edit.field);
    script.Add(edit.expected);
    script.Add(edit.next);
  }
  return script;
}

absl::StatusOr<Reply> Catalog::RunScript(const OpContext& context, const Command& script, Ack ack) {
  ASSIGN_OR_RETURN(Reply reply, cluster_.RunOne(context, script, ack));
  if (reply->elements != 2) return Garbled();
  RETURN_IF_ERROR(CheckFormat(*reply->element[0]));
  return reply;
}

absl::Status Catalog::TooManyMaps() const {
  return Error(Reason::kStoreFull, "the limit of {} maps has been reached (--max-maps)",
               options_.max_maps);
}

}  // namespace tensorops::redis
