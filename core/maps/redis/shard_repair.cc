#include "core/maps/redis/shard_repair.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <array>
#include <utility>

#include "core/base/status.h"

namespace tensorops::redis {
namespace {

// A writer that is alive moves its shards on within these, in milliseconds.
constexpr std::array kPausesForWriters = {1, 1, 1, 2, 2, 4, 4, 8, 8, 16, 16, 32, 32, 64, 64};
// One of this server's may take longer only because it is waiting for a replica, or has a backlog.
constexpr Milliseconds kLongestWaitForOwnWriters(50);

size_t IndexOfMap(const Entry& entry, uint64_t map_id) {
  const auto same = [&](const MapWrites& map) { return map.map_id == map_id; };
  return static_cast<size_t>(std::find_if(entry.maps.begin(), entry.maps.end(), same) -
                             entry.maps.begin());
}

}  // namespace

absl::Status ShardRepair::AwaitOwnWriters(const OpContext& context, const ShardLsns& lsns,
                                          ShardSet shards) {
  std::vector<uint64_t> tokens;
  for (const size_t shard : Members(shards)) tokens.push_back(lsns[shard].token);
  return own_entries_.AwaitEnd(context, tokens, Clock::now() + kLongestWaitForOwnWriters);
}

absl::Status ShardRepair::Await(const OpContext& context, uint64_t map_id, const ShardLsns& wanted,
                                ShardSet shards) {
  RETURN_IF_ERROR(AwaitOwnWriters(context, wanted, shards));
  LoggedShards::Lsns last_seen;
  for (size_t stalls = 0; stalls < kPausesForWriters.size(); ++stalls) {
    ASSIGN_OR_RETURN(const LoggedShards::Lsns have, LsnsOf(context, map_id, shards));
    for (const size_t shard : Members(shards)) {
      const std::optional<Lsn>& lsn = have[shard];
      if (!lsn) return ShardMissing(map_id);
      if (lsn == wanted[shard] || lsn->number > wanted[shard].number) shards.reset(shard);
      if (std::exchange(last_seen[shard], lsn) != lsn) stalls = 0;
    }
    if (shards.none()) return absl::OkStatus();
    RETURN_IF_ERROR(Pause(context, Milliseconds(kPausesForWriters[stalls])));
  }
  return Repair(context, map_id, shards);
}

absl::Status ShardRepair::Repair(const OpContext& context, uint64_t map_id, ShardSet shards) {
  ASSIGN_OR_RETURN(const ShardSet lost, RepairIfPossible(context, map_id, shards));
  return lost.none() ? absl::OkStatus() : ShardMissing(map_id);
}

absl::StatusOr<LoggedShards::Lsns> ShardRepair::LsnsOf(const OpContext& context, uint64_t map_id,
                                                       ShardSet shards) const {
  ASSIGN_OR_RETURN(LoggedShards::Lsns have, shards_.LsnsOf(context, map_id, shards));
  ShardSet absent;
  for (const size_t shard : Members(shards)) absent[shard] = !have[shard];
  if (absent.none()) return have;
  RETURN_IF_ERROR(shards_.Upgrade(context, map_id, absent));
  return shards_.LsnsOf(context, map_id, shards);
}

// Follows a shard's chain back from its `last` entry. If that leads to `have`, notes what the shard
// lacks. If it leads past it, the shard has entries that the log has lost, and is taken back.
absl::StatusOr<bool> ShardRepair::Trace(const OpContext& context, uint64_t map_id, size_t shard,
                                        Lsn have, Lsn last, Steps& steps) const {
  std::vector<Step*> lacked;
  while (last.number > have.number) {
    Step& step = steps[last.number];
    if (step.entry.lsn != last) {
      const std::string id = StreamId(last.number);
      ASSIGN_OR_RETURN(
          const Reply found,
          cluster_.RunOne(context, {{"XRANGE", LogKey().name, id, id}, LogKey().slot}));
      if (found->elements == 0) return false;
      ASSIGN_OR_RETURN(Entry entry, Entry::From(*found->element[0]));
      const size_t index = IndexOfMap(entry, map_id);
      if (entry.lsn != last || index == entry.maps.size()) return false;
      entry.maps = {entry.maps[index]};
      step.entry = std::move(entry);
    }
    lacked.push_back(&step);
    const Lsn before = step.entry.maps[0].before[shard];
    if (before.number >= last.number) return false;
    last = before;
  }
  if (last != have) {
    RETURN_IF_ERROR(shards_.Undo(context, map_id, shard, have, last));
    return false;
  }
  for (Step* step : lacked) step->shards.set(shard);
  return true;
}

// Gives the shards that took none of a step, because they have moved since they were traced.
absl::StatusOr<ShardSet> ShardRepair::Take(const OpContext& context, Steps& steps) const {
  ShardSet moved;
  for (auto& [number, step] : steps) {
    LoggedShards::Progress progress{std::exchange(step.shards, {})};
    if (progress.left.none()) continue;
    RETURN_IF_ERROR(shards_.Apply(context, step.entry, {&progress, 1}));
    moved |= progress.left & ~progress.passed;
  }
  return moved;
}

absl::StatusOr<ShardSet> ShardRepair::RepairIfPossible(const OpContext& context, uint64_t map_id,
                                                       ShardSet shards) {
  // Otherwise every waiting reader would fetch the same entries.
  RETURN_IF_ERROR(repairs_.Begin(context, map_id));
  const absl::Cleanup end = [&] { repairs_.End(map_id); };
  Steps steps;
  ShardSet lost;
  // Where each shard was when it could not be traced. It is lost if that happens twice in a row.
  LoggedShards::Lsns untraced;
  for (ShardSet open = shards; open.any();) {
    // In this order, so that an LSN which is not in the state's chain never will be.
    ASSIGN_OR_RETURN(const LoggedShards::Lsns have, LsnsOf(context, map_id, open));
    ASSIGN_OR_RETURN(const MapState state, catalog_.StateOf(context, map_id));
    for (const size_t shard : Members(std::exchange(open, {}))) {
      const std::optional<Lsn>& lsn = have[shard];
      if (lsn == state.shards[shard]) continue;
      const std::tuple key(map_id, shard, lsn.value_or(Lsn()).token);
      if (Lock lock(mutex_); !lsn || unrepairable_.contains(key)) {
        lost.set(shard);
        continue;
      }
      ASSIGN_OR_RETURN(const bool traced,
                       Trace(context, map_id, shard, *lsn, state.shards[shard], steps));
      if (traced) continue;
      if (std::exchange(untraced[shard], lsn) != lsn) {
        open.set(shard);
        continue;
      }
      lost.set(shard);
      options_.warn(fmt::format(
          "Redis has lost more of shard {} of the map with id {} than its log can restore", shard,
          map_id));
      Lock lock(mutex_);
      unrepairable_.insert(key);
    }
    ASSIGN_OR_RETURN(const ShardSet moved, Take(context, steps));
    open |= moved;
  }
  return lost;
}

}  // namespace tensorops::redis
