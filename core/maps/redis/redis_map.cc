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

MapInfo InfoOf(const MapRecord& record, const MapState& state, const Shards::Extent& extent) {
  MapInfo info = record.Info();
  info.size = extent.rows;
  info.bytes = extent.bytes;
  info.position = state.position;
  if (extent.whole && extent.writes == record.import_writes && state.shards == ShardPlaces()) {
    info.digest = record.digest;
  }
  return info;
}

absl::StatusOr<MapInfo> RedisMap::Describe(const OpContext& context) const {
  MapState state;
  if (host_.catalog.may_have_states()) {
    ASSIGN_OR_RETURN(state, host_.catalog.StateOf(context, id()));
  }
  if (state.logged()) RETURN_IF_ERROR(host_.log.Await(context, id(), state.shards, kAllShards));
  ASSIGN_OR_RETURN(Shards::Extent extent, shards_.Measure(context, record_, state.form()));
  if (!extent.whole) {
    ASSIGN_OR_RETURN(state, host_.log.Rediscover(context, id(), kAllShards));
    ASSIGN_OR_RETURN(extent, shards_.Measure(context, record_, state.form()));
  }
  if (!extent.whole) return ShardMissing(id());
  return InfoOf(record_, state, extent);
}

absl::Status RedisMap::Lookup(OpContext& context, const Column& keys,
                              const LookupOutput& output) const {
  Pin pin(host_.catalog, host_.log, id(), state_, allows_);
  absl::Status status = shards_.Lookup(context, keys, output, context.budget(), pin);
  if (pin.overtaken()) overtaken_ = true;
  return status;
}

absl::StatusOr<size_t> RedisMap::Write(const OpContext& context, const Mutation& mutation) {
  RETURN_IF_ERROR(host_.cluster.CheckDurable());
  if (state_.logged()) return host_.log.Write(context, id(), mutation);
  Shards::Tally tally{};
  std::vector<size_t> refused;
  const Ack ack = host_.options.sync_writes ? Ack::kReplica : Ack::kPrimary;
  const auto write = [&]() -> absl::StatusOr<size_t> {
    ASSIGN_OR_RETURN(const size_t changed, shards_.Write(context, mutation, ack, tally, refused));
    const bool erase = mutation.kind == Mutation::Kind::kErase;
    if (refused.empty()) return erase ? changed : 0;
    // The map has joined the log since it was opened, unless Redis has lost those shards.
    RETURN_IF_ERROR(host_.log.Rediscover(context, id(), {}).status());
    const Mutation rest{mutation.kind,
                        {Gather(mutation.rows.keys, refused),
                         erase ? Column() : Gather(mutation.rows.values, refused)}};
    ASSIGN_OR_RETURN(const size_t erased, host_.log.Write(context, id(), rest));
    return erase ? changed + erased : 0;
  };
  absl::StatusOr<size_t> erased = write();
  if (erased.ok() || tally == Shards::Tally{}) return erased;
  return AfterPartOfABatch(erased.status());
}

absl::StatusOr<std::unique_ptr<MapCursor>> RedisMap::Scan(const OpContext& context) {
  return ScanMap(context, shared_from_this());
}

absl::StatusOr<Swept> RedisMap::Sweep(const OpContext& context, int64_t cutoff, size_t rows) {
  ASSIGN_OR_RETURN(const std::optional<uint64_t> turn,
                   host_.catalog.TakeTurn(context, std::to_string(id()), host_.options.lease));
  SweepPasses::Pass pass = host_.sweeps.Take(id());
  if (!turn) return Swept{.pass_ended = true};
  ShardForm form = state_.form();
  Swept swept;
  for (size_t seen = 0; pass.next.shard < kShardCount && (seen == 0 || seen < rows);) {
    ASSIGN_OR_RETURN(const Shards::Page page,
                     shards_.Sweep(context, form, cutoff, rows - seen, pass.next));
    if (!page.found && form == ShardForm::kPlain) {
      RETURN_IF_ERROR(host_.log.Rediscover(context, id(), {}).status());
      form = ShardForm::kLogged;
      continue;
    }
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
