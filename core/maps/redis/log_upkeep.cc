#include "core/maps/redis/log_upkeep.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "core/base/status.h"

namespace tensorops::redis {
namespace {

constexpr int kLeasesInAnEra = 15;
// Of those that nobody has written to, each time the task runs.
constexpr size_t kIdleMapsVisited = 8;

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

}  // namespace

LogUpkeep::LogUpkeep(Cluster& cluster, Catalog& catalog, const RedisOptions& options,
                     ShardRepair& repair)
    : catalog_(catalog),
      options_(options),
      repair_(repair),
      shards_(cluster),
      task_("redis-log", options.lease / 5, [this](const OpContext& context) {
        const absl::Status status = Maintain(context);
        const bool failing = !status.ok() && !absl::IsCancelled(status);
        if (!std::exchange(failing_, failing) && failing) {
          options_.warn(fmt::format("cannot look after the log for now: {}", MessageOf(status)));
        }
      }) {}

absl::Status LogUpkeep::EndFullEra(const OpContext& context) {
  const auto full = [](const Catalog::Moment& now) { return now.era_bytes >= kEraBytes; };
  return EndEraIf(context, full).status();
}

absl::Status LogUpkeep::RetryIfFull(const OpContext& context,
                                    absl::FunctionRef<absl::Status()> write) {
  const auto has_entries = [](const Catalog::Moment& now) { return now.head.number > now.trimmed; };
  absl::Status status = write();
  // The log holds two eras.
  for (int eras = 0; eras < 2 && ReasonOf(status) == Reason::kStoreFull; ++eras) {
    const absl::StatusOr<bool> ended = EndEraIf(context, has_entries);
    if (!ended.ok()) break;
    // Even an empty log may have just been emptied by another writer.
    status = write();
    if (!*ended) break;
  }
  return status;
}

// Drops the entries and undo records of the era before the one that it ends, once the shards and
// their replicas have applied them. Gives whether it was `due`.
absl::StatusOr<bool> LogUpkeep::EndEraIf(const OpContext& context,
                                         absl::FunctionRef<bool(const Catalog::Moment&)> due) {
  RETURN_IF_ERROR(trimming_.Begin(context, 0));
  const absl::Cleanup end = [this] { trimming_.End(0); };
  ASSIGN_OR_RETURN(const Catalog::Moment now, catalog_.List(context));
  if (!due(now)) return false;
  std::vector<uint64_t> written;
  // Also of maps that have lost their names, since those may still be read.
  for (const auto& [id, state] : now.states) {
    const auto kept = [&](const Lsn& lsn) { return lsn.number > now.trimmed; };
    if (std::none_of(state.shards.begin(), state.shards.end(), kept)) continue;
    written.push_back(id);
    RETURN_IF_ERROR(Finish(context, id, state.shards));
    RETURN_IF_ERROR(shards_.DropUndo(context, id, 0, Ack::kReplicaIfPossible));
  }
  Command script = catalog_.Script(kTrimScript, Catalog::Keys::kWithLog);
  script.Add(std::to_string(now.era));
  ASSIGN_OR_RETURN(const Reply reply, catalog_.RunScript(context, script, Ack::kPrimary));
  const uint64_t era = NumberIn(TextOf(*reply->element[1]));
  for (const uint64_t id : written) {
    RETURN_IF_ERROR(shards_.DropUndo(context, id, era, Ack::kPrimary));
  }
  return true;
}

// Makes the map's shards agree with the log, apart from any that are lost.
absl::Status LogUpkeep::Finish(const OpContext& context, uint64_t map_id, const ShardLsns& lsns) {
  // This only spares fetching entries that their writers are about to apply.
  repair_.Await(context, map_id, lsns, kAllShards).IgnoreError();
  return repair_.RepairIfPossible(context, map_id, kAllShards).status();
}

// One server at a time finishes what writers have left, repairs what nobody reads, and ends old
// eras.
absl::Status LogUpkeep::Maintain(const OpContext& context) {
  ASSIGN_OR_RETURN(const Lsn head, catalog_.Head(context));
  if (head == Lsn()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::optional<uint64_t> time,
                   catalog_.TryLease(context, "log", options_.lease / 2));
  if (!time) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Catalog::Moment now, catalog_.List(context));

  std::map<uint64_t, ShardLsns> maps;
  for (const auto& [name, record] : now.maps) maps[record.id] = now.StateOf(record.id).shards;
  std::erase_if(finished_, [&](const auto& map) { return !maps.contains(map.first); });
  for (size_t i = 0; i < std::min(maps.size(), kIdleMapsVisited); ++i) {
    const auto next = maps.upper_bound(visited_);
    visited_ = (next == maps.end() ? maps.begin() : next)->first;
    RETURN_IF_ERROR(Finish(context, visited_, maps[visited_]));
    finished_[visited_] = maps[visited_];
    RETURN_IF_ERROR(shards_.DropUndo(context, visited_, now.era, Ack::kPrimary));
  }
  for (const auto& [id, lsns] : maps) {
    if (finished_[id] == lsns) continue;
    RETURN_IF_ERROR(Finish(context, id, lsns));
    finished_[id] = lsns;
  }
  const auto era_length = static_cast<uint64_t>((kLeasesInAnEra * options_.lease).count());
  if (now.era_bytes < kEraBytes && *time < now.era + era_length) return absl::OkStatus();
  return EndEraIf(context, [&](const Catalog::Moment& later) { return later.era == now.era; })
      .status();
}

}  // namespace tensorops::redis
