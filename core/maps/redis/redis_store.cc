#include "core/maps/redis/redis_store.h"

#include <utility>

#include "core/base/status.h"
#include "core/maps/map_rules.h"
#include "core/maps/redis/redis_map.h"

namespace tensorops {
namespace redis {
namespace {

constexpr Milliseconds kStartRetryPause(200);
// A dropped import has outlived its call, and so has no deadline but this.
constexpr Milliseconds kCleanUpPatience(2000);

const MapRecord* FindRecord(const Catalog::Entries& entries, std::string_view name) {
  const auto entry = entries.find(name);
  return entry == entries.end() ? nullptr : &entry->second;
}

// Fills shards under a new id, which no reader knows until the catalogue gives it a name.
class Import final : public MapImport {
 public:
  Import(Catalog& catalog, ImportHeader header, MapRecord record, const RedisMap::Host& host)
      : catalog_(catalog), header_(std::move(header)), map_(std::move(record), host) {}

  // This only frees the room early. Whatever it leaves goes when the lease ends.
  ~Import() override {
    if (may_be_published_) return;
    Cancellation patience;
    patience.set_deadline(Cancellation::Clock::now() + kCleanUpPatience);
    map_.shards().Remove(OpContext(nullptr, {}, &patience), Ack::kPrimary).IgnoreError();
  }

  absl::Status Begin(const OpContext& context) {
    RETURN_IF_ERROR(catalog_.AnnounceImport(context, map_.id()));
    return map_.shards().Create(context);
  }

  RowCodec codec() const override { return map_.codec(); }

  absl::Status Add(const OpContext& context, const Rows& rows) override {
    return map_.shards()
        .Write(context, {Mutation::Kind::kInsert, rows}, Ack::kPrimary, tally_)
        .status();
  }

  absl::StatusOr<MapInfo> Commit(const OpContext& context) override {
    RETURN_IF_ERROR(map_.shards().Confirm(context, tally_));
    ASSIGN_OR_RETURN(MapInfo info, map_.Describe(context));
    info.name = header_.map_name;
    RETURN_IF_ERROR(catalog_.Change(context, {&info.name, 1}, [&](Catalog::Entries& entries) {
      absl::Status allowed = CheckPublish(header_, FindRecord(entries, info.name));
      may_be_published_ = allowed.ok();
      entries[info.name] = map_.record();
      return allowed;
    }));
    return info;
  }

 private:
  Catalog& catalog_;
  const ImportHeader header_;
  const RedisMap map_;
  Shards::Tally tally_{};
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

class RedisStore final : public MapStore {
 public:
  explicit RedisStore(std::unique_ptr<Session> session)
      : session_(std::move(session)),
        catalog_(session_->catalog),
        memory_(session_->options.max_bytes),
        reclaimer_(session_->cluster, catalog_, session_->options),
        host_{session_->cluster, reclaimer_, memory_,
              session_->options.sync_writes ? Ack::kReplica : Ack::kPrimary} {}

  bool remote() const override { return true; }
  absl::StatusOr<std::shared_ptr<Map>> Open(const OpContext& context,
                                            std::string_view name) const override;
  absl::StatusOr<std::vector<std::shared_ptr<Map>>> OpenAll(
      const OpContext& context, std::span<const std::string> names) const override;
  absl::StatusOr<std::vector<MapInfo>> List(const OpContext& context) const override;
  size_t bytes_in_use() const override { return memory_.used(); }
  absl::StatusOr<std::unique_ptr<MapImport>> BeginImport(const OpContext& context,
                                                         const ImportHeader& header,
                                                         const MapOptions& options) override;
  absl::Status Swap(const OpContext& context, std::span<const SwapPair> pairs,
                    bool allow_spec_change) override;
  absl::Status Delete(const OpContext& context, std::string_view name,
                      uint64_t expected_id) override;

 private:
  const std::unique_ptr<Session> session_;
  Catalog& catalog_;
  Quota memory_;
  Reclaimer reclaimer_;
  const RedisMap::Host host_;
};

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
  ASSIGN_OR_RETURN(const Catalog::Entries entries, catalog_.Find(context, names));
  for (size_t i = 0; i < names.size(); ++i) {
    const MapRecord* const record = FindRecord(entries, names[i]);
    if (record != nullptr) maps[i] = std::make_shared<RedisMap>(*record, host_);
  }
  return maps;
}

// A map that has lost a shard is listed with what is left, so that it can be found and replaced.
absl::StatusOr<std::vector<MapInfo>> RedisStore::List(const OpContext& context) const {
  ASSIGN_OR_RETURN(const Catalog::Entries entries, catalog_.List(context));
  std::vector<uint64_t> ids;
  ids.reserve(entries.size());
  for (const auto& [name, record] : entries) ids.push_back(record.id);
  ASSIGN_OR_RETURN(const std::vector<Shards::Extent> extents,
                   Shards::Measure(context, host_.cluster, ids));
  std::vector<MapInfo> maps;
  maps.reserve(entries.size());
  for (const auto& [name, record] : entries) {
    maps.push_back(InfoOf(record, extents[maps.size()]));
    maps.back().name = name;
  }
  return maps;
}

absl::StatusOr<std::unique_ptr<MapImport>> RedisStore::BeginImport(const OpContext& context,
                                                                   const ImportHeader& header,
                                                                   const MapOptions& options) {
  RETURN_IF_ERROR(CheckMapName("map_name", header.map_name));
  ASSIGN_OR_RETURN(MapRecord record, MapRecord::New(header.spec, options));
  // The commit decides; this spares the caller an upload that is bound to fail.
  ASSIGN_OR_RETURN(const Catalog::Entries entries, catalog_.Find(context, {&header.map_name, 1}));
  RETURN_IF_ERROR(CheckPublish(header, FindRecord(entries, header.map_name)));
  if (entries.empty()) RETURN_IF_ERROR(catalog_.CheckRoom(context));
  auto import = std::make_unique<Import>(catalog_, header, std::move(record), host_);
  RETURN_IF_ERROR(import->Begin(context));
  return import;
}

absl::Status RedisStore::Swap(const OpContext& context, std::span<const SwapPair> pairs,
                              bool allow_spec_change) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, NamesToSwap(pairs));
  return catalog_.Change(context, names, [&](Catalog::Entries& entries) {
    RETURN_IF_ERROR(CheckSwap(pairs, allow_spec_change,
                              [&](std::string_view name) { return FindRecord(entries, name); }));
    for (const SwapPair& pair : pairs) {
      const bool rename = !entries.contains(pair.second_name);
      std::swap(entries[pair.first_name], entries[pair.second_name]);
      if (rename) entries.erase(pair.first_name);
    }
    return absl::OkStatus();
  });
}

absl::Status RedisStore::Delete(const OpContext& context, std::string_view name,
                                uint64_t expected_id) {
  RETURN_IF_ERROR(CheckMapName("map_name", name));
  const std::string owned(name);
  return catalog_.Change(context, {&owned, 1}, [&](Catalog::Entries& entries) {
    if (entries.empty()) return MapAbsent(name);
    RETURN_IF_ERROR(CheckExpectedId(name, FindRecord(entries, name), expected_id));
    entries.clear();
    return absl::OkStatus();
  });
}

}  // namespace
}  // namespace redis

absl::StatusOr<std::unique_ptr<MapStore>> OpenRedisStore(RedisOptions options,
                                                         const Cancellation& cancellation) {
  const OpContext context(nullptr, {}, &cancellation);
  auto session = std::make_unique<redis::Session>(std::move(options));
  RETURN_IF_ERROR(session->Start(context));
  return std::make_unique<redis::RedisStore>(std::move(session));
}

}  // namespace tensorops
