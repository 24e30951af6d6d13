#include "core/maps/mirror/mirror_store.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "core/base/status.h"
#include "core/maps/mirror/mirror_reading.h"

namespace tensorops {
namespace {

using Maps = std::vector<std::shared_ptr<Map>>;

template <typename Result>
Result AfterOwnWrite(Mirror& mirror, Result result) {
  if (result.ok()) mirror.AwaitOwnWrites();
  return result;
}

// A map in Redis, whose writes return once this server's lookups will see them.
class WrittenThrough final : public Map {
 public:
  WrittenThrough(std::shared_ptr<Map> map, Mirror& mirror)
      : map_(std::move(map)), mirror_(mirror) {}

  const MapRecord& record() const override { return map_->record(); }
  absl::StatusOr<MapInfo> Describe(const OpContext& context) const override {
    return map_->Describe(context);
  }
  absl::Status Lookup(OpContext& context, const Column& keys,
                      const LookupOutput& output) const override {
    return map_->Lookup(context, keys, output);
  }
  absl::StatusOr<size_t> Write(const OpContext& context, const Mutation& mutation) override {
    return AfterOwnWrite(mirror_, map_->Write(context, mutation));
  }
  absl::StatusOr<std::unique_ptr<MapCursor>> Scan(const OpContext& context) override {
    return map_->Scan(context);
  }
  absl::StatusOr<Swept> Sweep(const OpContext& context, int64_t cutoff, size_t rows) override {
    return map_->Sweep(context, cutoff, rows);
  }

 private:
  const std::shared_ptr<Map> map_;
  Mirror& mirror_;
};

// An import into Redis, whose commit returns once this server's lookups will see it.
class ImportedThrough final : public MapImport {
 public:
  ImportedThrough(std::unique_ptr<MapImport> import, Mirror& mirror)
      : import_(std::move(import)), mirror_(mirror) {}

  RowCodec codec() const override { return import_->codec(); }
  absl::Status Add(const OpContext& context, const Rows& rows) override {
    return import_->Add(context, rows);
  }
  absl::StatusOr<MapInfo> Commit(const OpContext& context) override {
    return AfterOwnWrite(mirror_, import_->Commit(context));
  }

 private:
  const std::unique_ptr<MapImport> import_;
  Mirror& mirror_;
};

class MirrorStore final : public MapStore {
 public:
  MirrorStore(std::unique_ptr<RedisMapStore> redis, MirrorOptions options)
      : redis_(std::move(redis)), mirror_(*redis_, std::move(options)) {}

  bool started() const { return mirror_.started(); }
  std::optional<MirrorHealth> mirror_health() const override;
  bool remote() const override { return true; }
  size_t bytes_in_use() const override { return redis_->bytes_in_use(); }
  Quota& memory() override { return redis_->memory(); }

  std::unique_ptr<MapReading> ReadNames(std::span<const std::string> names) const override {
    return reader_.ReadNames(names);
  }
  absl::StatusOr<std::unique_ptr<MapReading>> ReadVersion(std::string_view name,
                                                          int64_t number) const override {
    return reader_.ReadVersion(name, number);
  }
  absl::StatusOr<Maps> OpenExpiring(const OpContext& context) const override;
  absl::StatusOr<MapInfo> Describe(const OpContext& context, std::string_view name) const override;
  absl::StatusOr<std::shared_ptr<const PipelineRecords>> Pipelines(
      const OpContext& context) const override;

  // A write must go to the map that has the name now, so these never use the mirror's names.
  absl::StatusOr<std::shared_ptr<Map>> Open(const OpContext& context,
                                            std::string_view name) const override {
    ASSIGN_OR_RETURN(std::shared_ptr<Map> map, redis_->Open(context, name));
    return std::make_shared<WrittenThrough>(std::move(map), mirror_);
  }
  absl::StatusOr<Maps> OpenAll(const OpContext& context,
                               std::span<const std::string> names) const override {
    return Writable(redis_->OpenAll(context, names));
  }
  absl::StatusOr<Maps> OpenByIds(const OpContext& context,
                                 std::span<const uint64_t> ids) const override {
    return Writable(redis_->OpenByIds(context, ids));
  }
  absl::StatusOr<std::vector<MapInfo>> List(const OpContext& context) const override {
    return redis_->List(context);
  }
  absl::StatusOr<std::vector<MapInfo>> ListByDigests(const OpContext& context,
                                                     Digests digests) const override {
    return redis_->ListByDigests(context, std::move(digests));
  }
  absl::StatusOr<std::shared_ptr<const TableRecords>> Tables(
      const OpContext& context) const override {
    return redis_->Tables(context);
  }
  absl::StatusOr<StoreSnapshot> ScanAll(const OpContext& context) override {
    return redis_->ScanAll(context);
  }

  absl::Status ApplyChanges(const OpContext& context, std::span<const RowChanges> changes,
                            const StreamPlace& stream) override {
    return AfterOwnWrite(mirror_, redis_->ApplyChanges(context, changes, stream));
  }
  absl::StatusOr<std::unique_ptr<MapImport>> BeginImport(const OpContext& context,
                                                         const ImportHeader& header,
                                                         const MapOptions& options) override {
    ASSIGN_OR_RETURN(auto import, redis_->BeginImport(context, header, options));
    return std::make_unique<ImportedThrough>(std::move(import), mirror_);
  }
  absl::Status Change(const OpContext& context, CatalogEdit edit,
                      std::span<const std::string> names) override {
    return AfterOwnWrite(mirror_, redis_->Change(context, edit, names));
  }
  absl::Status Close() override { return redis_->Close(); }

 private:
  absl::StatusOr<Maps> Writable(absl::StatusOr<Maps> maps) const;

  const std::unique_ptr<RedisMapStore> redis_;
  mutable Mirror mirror_;
  const MirrorReader reader_{mirror_, *redis_};
};

std::optional<MirrorHealth> MirrorStore::mirror_health() const {
  MirrorHealth health = mirror_.health();
  for (size_t state = 0; state < MirrorHealth::kStates; ++state) {
    health.fallbacks.at(state) = reader_.fallbacks(state);
  }
  return health;
}

absl::StatusOr<Maps> MirrorStore::Writable(absl::StatusOr<Maps> maps) const {
  RETURN_IF_ERROR(maps.status());
  for (std::shared_ptr<Map>& map : *maps) {
    if (map != nullptr) map = std::make_shared<WrittenThrough>(std::move(map), mirror_);
  }
  return maps;
}

absl::StatusOr<MapInfo> MirrorStore::Describe(const OpContext& context,
                                              std::string_view name) const {
  absl::StatusOr<MapInfo> info = MapCatalog::Describe(context, name);
  if (ReasonOf(info.status()) != Reason::kStoreUnavailable) return info;
  const std::shared_ptr<Map> copy = mirror_.WithShown([&](const Mirror::Shown& shown, bool fresh) {
    const auto map = shown.maps.find(name);
    return fresh && map != shown.maps.end() ? map->second.copy : nullptr;
  });
  return copy != nullptr ? copy->Describe(context) : info;
}

absl::StatusOr<std::shared_ptr<const PipelineRecords>> MirrorStore::Pipelines(
    const OpContext& context) const {
  auto records = redis_->Pipelines(context);
  if (ReasonOf(records.status()) != Reason::kStoreUnavailable) return records;
  mirror_.WithShown([&](const Mirror::Shown& shown, bool fresh) {
    if (fresh) records = shown.pipelines;
  });
  return records;
}

// Sweeps are not in the log, so each copy has its own, which go on while Redis is out of reach.
absl::StatusOr<Maps> MirrorStore::OpenExpiring(const OpContext& context) const {
  Maps maps = redis_->OpenExpiring(context).value_or(Maps());
  mirror_.WithShown([&](const Mirror::Shown& shown, bool) {
    for (const auto& [name, map] : shown.maps) {
      if (map.copy != nullptr && map.copy->record().options.time_to_live) maps.push_back(map.copy);
    }
  });
  return maps;
}

}  // namespace

absl::StatusOr<std::unique_ptr<MapStore>> OpenMirrorStore(std::unique_ptr<RedisMapStore> redis,
                                                          MirrorOptions options,
                                                          const Cancellation& cancellation) {
  auto store = std::make_unique<MirrorStore>(std::move(redis), std::move(options));
  const OpContext context(nullptr, {}, &cancellation);
  while (!store->started()) RETURN_IF_ERROR(redis::Pause(context, redis::kWaitSlice));
  return store;
}

}  // namespace tensorops
