#include "core/maps/redis/copier.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "core/base/status.h"

namespace tensorops::redis {
namespace {

class LogFollower final : public Follower {
 public:
  explicit LogFollower(const RedisMap::Host& host) : host_(host) {}

  absl::StatusOr<View> Now(const OpContext& context) const override {
    ASSIGN_OR_RETURN(Catalog::Moment now, host_.catalog.Now(context));
    return View{now.head, std::move(now.maps), {now.published, &now.published->pipelines}};
  }

  absl::StatusOr<Updates> Read(const OpContext& context, Lsn after,
                               Milliseconds wait) const override {
    Updates updates{.lsn = after};
    if (after == Lsn()) {
      // A log that has begun meanwhile may have been trimmed, but there is no copy to void.
      const absl::Status waited = host_.log.AwaitEntries(context, after, wait).status();
      if (!absl::IsAborted(waited)) RETURN_IF_ERROR(waited);
      updates.as_of = Clock::now();
      ASSIGN_OR_RETURN(updates.view, Now(context));
      updates.lsn = updates.view->lsn;
      return updates;
    }
    ASSIGN_OR_RETURN(updates.entries, host_.log.AwaitEntries(context, after, wait));
    if (!updates.entries.empty()) updates.lsn = updates.entries.back().lsn;
    // Silence proves nothing, since a stream that Redis has lost is silent too.
    updates.as_of = Clock::now();
    ASSIGN_OR_RETURN(const Lsn head, host_.catalog.Head(context));
    RETURN_IF_ERROR(ReadOn(context, head, updates));
    const auto changes_catalog = [](const Entry& entry) {
      return entry.kind == Entry::Kind::kCatalog;
    };
    if (std::any_of(updates.entries.begin(), updates.entries.end(), changes_catalog)) {
      ASSIGN_OR_RETURN(updates.view, Now(context));
      RETURN_IF_ERROR(ReadOn(context, updates.view->lsn, updates));
    }
    updates.entries = JoinBatches(std::move(updates.entries));
    return updates;
  }

  absl::StatusOr<Loaded> Load(
      const OpContext& context, const MapRecord& record,
      absl::FunctionRef<absl::Status(const Mutation&)> write) const override {
    const RedisMap map(record, host_);
    RETURN_IF_ERROR(host_.log.Start(context));
    Copier copier(host_);
    RETURN_IF_ERROR(copier.Add(context, map, write));
    return Loaded{copier.lsn(), copier.StateOf(record.id).position};
  }

  Written last_written() const override {
    const auto [lsn, time] = host_.catalog.last_written();
    return {lsn, time};
  }

 private:
  absl::Status ReadOn(const OpContext& context, Lsn head, Updates& updates) const {
    while (updates.lsn != head) {
      ASSIGN_OR_RETURN(std::vector<Entry> entries, host_.log.Entries(context, updates.lsn, head));
      updates.lsn = entries.back().lsn;
      std::move(entries.begin(), entries.end(), std::back_inserter(updates.entries));
    }
    return absl::OkStatus();
  }

  const RedisMap::Host& host_;
};

}  // namespace

// Each piece is read as of the copies' LSN, and the log is then replayed to its head. That keeps
// the copies ahead of trimming, however long they take.
absl::Status Copier::Add(const OpContext& context, const RedisMap& map, Sink sink) {
  const uint64_t id = map.id();
  ASSIGN_OR_RETURN(const Catalog::States now, host_.catalog.StatesOf(context, {&id, 1}));
  RETURN_IF_ERROR(CatchUp(context, now.head));
  const Copy& copy = copies_[id] = {now.maps.front(), std::move(sink)};
  for (size_t shard = 0; shard < kShardCount;) {
    Pin listing(host_.log.repair(), id, copy.state.shards);
    ASSIGN_OR_RETURN(Column keys, map.shards().Keys(context, shard, listing));
    while (keys.size() != 0) {
      Pin pin(host_.log.repair(), id, copy.state.shards);
      ASSIGN_OR_RETURN(const Rows rows, map.shards().Fetch(context, keys, pin));
      if (rows.keys.size() != 0) RETURN_IF_ERROR(copy.sink({Mutation::Kind::kInsert, rows}));
      ASSIGN_OR_RETURN(const Lsn head, host_.catalog.Head(context));
      RETURN_IF_ERROR(CatchUp(context, head));
    }
  }
  return absl::OkStatus();
}

absl::Status Copier::CatchUp(const OpContext& context, Lsn head) {
  if (copies_.empty()) lsn_ = head;
  while (lsn_ != head) {
    ASSIGN_OR_RETURN(const std::vector<Entry> entries, host_.log.Entries(context, lsn_, head));
    for (const Entry& entry : entries) RETURN_IF_ERROR(Replay(entry));
  }
  return absl::OkStatus();
}

absl::Status Copier::Replay(const Entry& entry) {
  for (const MapWrites& writes : entry.maps) {
    const auto found = copies_.find(writes.map_id);
    if (found == copies_.end()) continue;
    Copy& copy = found->second;
    if (writes.erases.size() != 0) {
      RETURN_IF_ERROR(copy.sink({Mutation::Kind::kErase, {writes.erases}}));
    }
    if (writes.inserts.keys.size() != 0) {
      RETURN_IF_ERROR(copy.sink({Mutation::Kind::kInsert, writes.inserts}));
    }
    if (entry.position != 0) copy.state.position = entry.position;
    for (const size_t shard : Members(writes.Shards())) copy.state.shards[shard] = entry.lsn;
  }
  lsn_ = entry.lsn;
  return absl::OkStatus();
}

std::unique_ptr<Follower> NewFollower(const RedisMap::Host& host) {
  return std::make_unique<LogFollower>(host);
}

}  // namespace tensorops::redis
