#include "core/maps/redis/redis_map.h"

#include <algorithm>
#include <utility>

#include "core/base/status.h"
#include "core/maps/redis/scans.h"

namespace tensorops::redis {

SweepPasses::Pass SweepPasses::Take(uint64_t map_id) {
  Lock lock(mutex_);
  const auto pass = passes_.extract(map_id);
  return pass ? pass.mapped() : Pass();
}

void SweepPasses::Keep(uint64_t map_id, const Pass& pass) {
  Lock lock(mutex_);
  passes_[map_id] = pass;
}

MapInfo InfoOf(const MapRecord& record, const MapState& state, const Shards::Stats& stats) {
  MapInfo info = record.Info();
  info.size = stats.rows;
  info.bytes = stats.bytes;
  info.position = state.position;
  if (stats.whole && stats.writes == record.import_writes && state.shards == ShardLsns()) {
    info.digest = record.digest;
  }
  return info;
}

absl::StatusOr<MapInfo> RedisMap::Describe(const OpContext& context) const {
  ASSIGN_OR_RETURN(const MapState state, host_.catalog.StateOf(context, id()));
  RETURN_IF_ERROR(host_.log.repair().Await(context, id(), state.shards, kAllShards));
  ASSIGN_OR_RETURN(const Shards::Stats stats, shards_.Measure(context, record_, state.shards));
  if (!stats.whole) return ShardMissing(id());
  return InfoOf(record_, state, stats);
}

absl::Status RedisMap::Lookup(OpContext& context, const Column& keys,
                              const LookupOutput& output) const {
  MapState latest;
  if (reads_ == Reads::kLatest) {
    ASSIGN_OR_RETURN(latest, host_.catalog.StateOf(context, id()));
  }
  Pin pin(host_.log.repair(), id(), (reads_ == Reads::kLatest ? latest : state_).shards);
  absl::Status status = shards_.Lookup(context, keys, output, context.budget(), pin);
  if (pin.too_old()) too_old_ = true;
  return status;
}

absl::StatusOr<size_t> RedisMap::Write(const OpContext& context, const Mutation& mutation) {
  return host_.log.Write(context, id(), mutation);
}

absl::StatusOr<std::unique_ptr<MapCursor>> RedisMap::Scan(const OpContext& context) {
  return ScanMap(context, shared_from_this());
}

absl::StatusOr<Swept> RedisMap::Sweep(const OpContext& context, int64_t cutoff, size_t rows) {
  ASSIGN_OR_RETURN(const std::optional<uint64_t> leased,
                   host_.catalog.TryLease(context, std::to_string(id()), host_.options.lease));
  SweepPasses::Pass pass = host_.sweeps.Take(id());
  if (!leased) return Swept{.pass_ended = true};
  if (pass.next.shard == 0 && pass.next.cursor == 0) {
    // For its side effect: the shards of a map that nobody reads may be under their old keys.
    RETURN_IF_ERROR(host_.log.repair().LsnsOf(context, id(), kAllShards).status());
  }
  Swept swept;
  for (size_t seen = 0; pass.next.shard < kShardCount && (seen == 0 || seen < rows);) {
    ASSIGN_OR_RETURN(const Shards::Page page,
                     shards_.Sweep(context, cutoff, rows - seen, pass.next));
    // An empty page costs a round trip too.
    seen += std::max<size_t>(page.rows, 1);
    swept.erased += page.erased;
    if (page.oldest_kept) {
      pass.oldest_kept = std::min(*page.oldest_kept, pass.oldest_kept.value_or(*page.oldest_kept));
    }
    pass.next = page.next;
  }
  swept.pass_ended = pass.next.shard == kShardCount;
  if (swept.pass_ended) {
    swept.oldest_kept = pass.oldest_kept;
  } else {
    host_.sweeps.Keep(id(), pass);
  }
  return swept;
}

}  // namespace tensorops::redis
