#include "core/maps/redis/redis_store.h"

#include <utility>

#include "core/base/status.h"
#include "core/maps/changes.h"
#include "core/maps/map_rules.h"
#include "core/maps/redis/copier.h"
#include "core/maps/redis/redis_map.h"
#include "core/maps/redis/redis_reading.h"
#include "core/maps/redis/scans.h"

namespace tensorops {
namespace redis {
namespace {

constexpr Milliseconds kStartRetryPause(200);
// A dropped import has outlived its call, and so has no deadline but this.
constexpr Milliseconds kCleanUpTimeout(2000);

// A staged import has none, and so is shown the whole catalogue.
std::span<const std::string> NamesOf(const ImportHeader& header) {
  return {&header.map_name, header.staged ? size_t{0} : size_t{1}};
}

// Fills shards under a new id, which no reader knows until the catalogue gives it a name.
class Import final : public MapImport {
 public:
  Import(Catalog& catalog, ImportHeader header, MapRecord record, const RedisMap::Host& host)
      : catalog_(catalog), header_(std::move(header)), map_(std::move(record), host) {}

  // This only frees the memory early. Whatever it leaves goes when the lease ends.
  ~Import() override {
    if (may_be_published_) return;
    Cancellation deadline;
    deadline.set_deadline(Cancellation::Clock::now() + kCleanUpTimeout);
    map_.shards().Remove(OpContext(nullptr, {}, &deadline), Ack::kPrimary).IgnoreError();
  }

  absl::Status Begin(const OpContext& context) {
    RETURN_IF_ERROR(catalog_.AnnounceImport(context, map_.id()));
    return map_.host().log.upkeep().RetryIfFull(context,
                                                [&] { return map_.shards().Create(context); });
  }

  RowCodec codec() const override { return map_.codec(); }

  absl::Status Add(const OpContext& context, const Rows& rows) override {
    return map_.host().log.upkeep().RetryIfFull(
        context, [&] { return map_.shards().Fill(context, rows, counts_); });
  }

  absl::StatusOr<MapInfo> Commit(const OpContext& context) override {
    RETURN_IF_ERROR(map_.shards().Confirm(context, counts_));
    ASSIGN_OR_RETURN(const Shards::Stats stats, map_.shards().Measure(context, map_.record(), {}));
    if (!stats.whole) return ShardMissing(map_.id());
    MapRecord record = map_.record();
    record.import_writes = stats.writes;
    const auto add = [&](CatalogContents& catalog) {
      absl::Status allowed = AddImport(header_, record, catalog);
      may_be_published_ = allowed.ok();
      return allowed;
    };
    const absl::Status changed =
        catalog_.Change(context, NamesOf(header_), add, {{record.id, header_.position}});
    if (ReasonOf(changed) == Reason::kMapInUse) may_be_published_ = false;
    RETURN_IF_ERROR(changed);
    MapInfo info = InfoOf(record, {.position = header_.position}, stats);
    info.name = header_.map_name;
    return info;
  }

 private:
  Catalog& catalog_;
  const ImportHeader header_;
  const RedisMap map_;
  Shards::WriteCounts counts_{};
  bool may_be_published_ = false;
};

// A connection to Redis whose catalogue has been read once.
struct Session {
  explicit Session(RedisOptions settings) : options(std::move(settings)) {}

  absl::Status Start(const OpContext& context) {
    for (std::string last_cause;;) {
      absl::Status status = cluster.Start(context);
      if (status.ok()) status = catalog.Find(context, {}).status();
      if (!absl::IsUnavailable(status)) return status;
      const std::string cause(MessageOf(status));
      if (std::exchange(last_cause, cause) != cause) options.warn("waiting for Redis: " + cause);
      RETURN_IF_ERROR(Pause(context, kStartRetryPause));
    }
  }

  const RedisOptions options;
  Cluster cluster{options};
  Catalog catalog{cluster, options};
};

class RedisStore final : public RedisMapStore {
 public:
  explicit RedisStore(std::unique_ptr<Session> session)
      : session_(std::move(session)),
        catalog_(session_->catalog),
        memory_(session_->options.max_bytes),
        reclaimer_(session_->cluster, catalog_, session_->options),
        log_(session_->cluster, catalog_, session_->options),
        host_{session_->options, session_->cluster, catalog_, log_, reclaimer_, sweeps_, memory_},
        follower_(NewFollower(host_)) {}

  const Follower& follower() const override { return *follower_; }
  Quota& memory() override { return memory_; }
  bool remote() const override { return true; }
  absl::StatusOr<std::shared_ptr<Map>> Open(const OpContext& context,
                                            std::string_view name) const override;
  absl::StatusOr<std::vector<std::shared_ptr<Map>>> OpenAll(
      const OpContext& context, std::span<const std::string> names) const override;
  absl::StatusOr<std::vector<std::shared_ptr<Map>>> OpenByIds(
      const OpContext& context, std::span<const uint64_t> ids) const override;
  absl::StatusOr<std::vector<std::shared_ptr<Map>>> OpenExpiring(
      const OpContext& context) const override;
  absl::StatusOr<std::shared_ptr<const PipelineRecords>> Pipelines(
      const OpContext& context) const override;
  absl::StatusOr<std::shared_ptr<const TableRecords>> Tables(
      const OpContext& context) const override {
    ASSIGN_OR_RETURN(const auto published, catalog_.Pipelines(context));
    return std::shared_ptr<const TableRecords>(published, &published->tables);
  }
  absl::StatusOr<std::vector<MapInfo>> List(const OpContext& context) const override;
  absl::StatusOr<std::vector<MapInfo>> ListByDigests(const OpContext& context,
                                                     Digests digests) const override;
  size_t bytes_in_use() const override { return memory_.used(); }
  std::unique_ptr<MapReading> ReadNames(std::span<const std::string> names) const override {
    return NewNamesReading(host_, names);
  }
  absl::StatusOr<std::unique_ptr<MapReading>> ReadVersion(std::string_view name,
                                                          int64_t number) const override {
    return NewVersionReading(host_, name, number);
  }
  absl::StatusOr<StoreSnapshot> ScanAll(const OpContext& context) override {
    return ScanEveryMap(context, host_);
  }
  absl::Status ApplyChanges(const OpContext& context, std::span<const RowChanges> changes,
                            const StreamPlace& stream) override;
  absl::StatusOr<std::unique_ptr<MapImport>> BeginImport(const OpContext& context,
                                                         const ImportHeader& header,
                                                         const MapOptions& options) override;
  absl::Status Change(const OpContext& context, CatalogEdit edit,
                      std::span<const std::string> names) override {
    return catalog_.Change(context, names, edit);
  }

 private:
  const std::unique_ptr<Session> session_;
  Catalog& catalog_;
  Quota memory_;
  Reclaimer reclaimer_;
  Log log_;
  SweepPasses sweeps_;
  const RedisMap::Host host_;
  const std::unique_ptr<Follower> follower_;
};

// Required keys are looked up first, and the log then takes the changes only if no write to their
// shards has come between.
absl::Status RedisStore::ApplyChanges(const OpContext& context, std::span<const RowChanges> changes,
                                      const StreamPlace& stream) {
  const Clock::time_point give_up = Clock::now() + host_.options.timeout;
  do {
    std::map<uint64_t, MapState> states;
    for (const RowChanges& change : changes) {
      if (change.required.size() == 0) continue;
      ASSIGN_OR_RETURN(states[change.map->id()], catalog_.StateOf(context, change.map->id()));
      RETURN_IF_ERROR(CheckRequiredKeys(context, change, *change.map));
    }
    absl::Status status = log_.ApplyChanges(context, changes, stream, states);
    if (status != Log::Overtaken()) return status;
  } while (Clock::now() < give_up);
  return Log::Overtaken();
}

absl::StatusOr<std::shared_ptr<Map>> RedisStore::Open(const OpContext& context,
                                                      std::string_view name) const {
  RETURN_IF_ERROR(CheckMapName("map_name", name));
  const std::string owned(name);
  ASSIGN_OR_RETURN(std::vector<std::shared_ptr<Map>> maps, OpenAll(context, {&owned, 1}));
  if (maps.front() == nullptr) return MapAbsent(name);
  return std::move(maps.front());
}

absl::StatusOr<std::vector<std::shared_ptr<Map>>> RedisStore::OpenAll(
    const OpContext& context, std::span<const std::string> names) const {
  std::vector<std::shared_ptr<Map>> maps(names.size());
  if (names.empty()) return maps;
  ASSIGN_OR_RETURN(const auto found, catalog_.Find(context, names));
  for (size_t i = 0; i < names.size(); ++i) {
    if (const std::optional<Catalog::Found>& map = found[i]) {
      maps[i] = std::make_shared<RedisMap>(map->record, host_, map->state);
    }
  }
  return maps;
}

absl::StatusOr<std::vector<std::shared_ptr<Map>>> RedisStore::OpenByIds(
    const OpContext& context, std::span<const uint64_t> ids) const {
  std::vector<std::shared_ptr<Map>> maps(ids.size());
  if (ids.empty()) return maps;
  ASSIGN_OR_RETURN(const auto now, catalog_.ReadMaps(context));
  const std::vector<const MapRecord*> records = now->contents.FindByIds(ids);
  for (size_t i = 0; i < ids.size(); ++i) {
    if (records[i] != nullptr) maps[i] = std::make_shared<RedisMap>(*records[i], host_);
  }
  return maps;
}

absl::StatusOr<std::vector<std::shared_ptr<Map>>> RedisStore::OpenExpiring(
    const OpContext& context) const {
  std::vector<std::shared_ptr<Map>> maps;
  ASSIGN_OR_RETURN(const Catalog::Moment now, catalog_.List(context));
  for (const auto& [name, record] : now.maps) {
    if (!record.options.time_to_live) continue;
    maps.push_back(std::make_shared<RedisMap>(record, host_, now.StateOf(record.id)));
  }
  return maps;
}

absl::StatusOr<std::shared_ptr<const PipelineRecords>> RedisStore::Pipelines(
    const OpContext& context) const {
  ASSIGN_OR_RETURN(const auto published, catalog_.Pipelines(context));
  return std::shared_ptr<const PipelineRecords>(published, &published->pipelines);
}

// A map that has lost a shard is listed with what is left, so that it can be found and replaced.
absl::StatusOr<std::vector<MapInfo>> RedisStore::List(const OpContext& context) const {
  ASSIGN_OR_RETURN(const Catalog::Moment now, catalog_.List(context));
  std::vector<Shards::ToMeasure> records;
  records.reserve(now.maps.size());
  for (const auto& [name, record] : now.maps) {
    records.push_back({&record, &now.StateOf(record.id).shards});
  }
  ASSIGN_OR_RETURN(const std::vector<Shards::Stats> all_stats,
                   Shards::Measure(context, host_.cluster, records));
  std::vector<MapInfo> maps;
  maps.reserve(records.size());
  for (const auto& [name, record] : now.maps) {
    const Shards::Stats& stats = all_stats[maps.size()];
    maps.push_back(InfoOf(record, now.StateOf(record.id), stats));
    // It may only be under its old keys, or be taking a write.
    if (!stats.whole || !stats.exact) {
      maps.back() = RedisMap(record, host_).Describe(context).value_or(maps.back());
    }
    maps.back().name = name;
  }
  return maps;
}

absl::StatusOr<std::vector<MapInfo>> RedisStore::ListByDigests(const OpContext& context,
                                                               Digests digests) const {
  ASSIGN_OR_RETURN(const auto now, catalog_.ReadMaps(context));
  std::vector<MapInfo> maps;
  for (const auto& [name, record] : now->contents.maps) {
    if (digests.empty()) break;
    if (!digests.contains(record.digest)) continue;
    // Only its shards know whether it has been written to. A damaged map is passed over.
    absl::StatusOr<MapInfo> info = RedisMap(record, host_).Describe(context);
    RETURN_IF_ERROR(context.CheckWanted());
    if (!info.ok() || digests.erase(info->digest) == 0) continue;
    maps.emplace_back(*std::move(info)).name = name;
  }
  return maps;
}

absl::StatusOr<std::unique_ptr<MapImport>> RedisStore::BeginImport(const OpContext& context,
                                                                   const ImportHeader& header,
                                                                   const MapOptions& options) {
  RETURN_IF_ERROR(CheckImportHeader(header));
  ASSIGN_OR_RETURN(MapRecord record, MapRecord::New(header.spec, options));
  record.digest = header.digest;
  // The commit decides; this spares the caller an upload that is bound to fail.
  ASSIGN_OR_RETURN(const Catalog::Reading now, catalog_.Read(context, NamesOf(header)));
  const auto add = [&](CatalogContents& catalog) { return AddImport(header, record, catalog); };
  RETURN_IF_ERROR(Edited(now.contents, add, session_->options.max_maps).status());
  if (!header.staged && now.contents.maps.empty()) {
    RETURN_IF_ERROR(catalog_.CheckMapLimit(context, now.contents.pipelines));
  }
  auto import = std::make_unique<Import>(catalog_, header, std::move(record), host_);
  RETURN_IF_ERROR(import->Begin(context));
  return import;
}

}  // namespace
}  // namespace redis

absl::StatusOr<std::unique_ptr<RedisMapStore>> OpenRedisStore(RedisOptions options,
                                                              const Cancellation& cancellation) {
  const OpContext context(nullptr, {}, &cancellation);
  auto session = std::make_unique<redis::Session>(std::move(options));
  RETURN_IF_ERROR(session->Start(context));
  return std::make_unique<redis::RedisStore>(std::move(session));
}

}  // namespace tensorops
