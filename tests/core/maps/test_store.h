#pragma once

#include <map>
#include <memory>
#include <string>

#include "core/maps/changes.h"
#include "core/maps/disk/disk_journal.h"
#include "core/maps/local/local_store.h"
#include "core/maps/map_ops.h"
#include "core/maps/mirror/mirror_store.h"
#include "tests/redis/redis_process.h"
#include "tests/support/tables.h"
#include "tests/support/temp_dir.h"

namespace tensorops {

inline std::map<std::string, std::string> FilesUnder(const std::filesystem::path& directory) {
  std::map<std::string, std::string> files;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(directory)) {
    if (entry.is_regular_file())
      files[entry.path().lexically_relative(directory)] = ReadFile(entry);
  }
  return files;
}

// A store, in memory, in a directory or in Redis, with the map calls by name.
class TestStore {
 public:
  LocalStoreOptions options;
  // Without a path, the store is in memory.
  DiskOptions disk = {.path = "", .keep_ballast = false};
  // If set, the store is in Redis, and the two above do not count.
  std::optional<RedisOptions> redis;
  MirrorOptions mirror;

  absl::Status Open() {
    Close();
    if (redis) {
      ASSIGN_OR_RETURN(std::unique_ptr<RedisMapStore> remote, OpenRedisStore(*redis));
      if (mirror.patterns.empty()) {
        store_ = std::move(remote);
      } else {
        ASSIGN_OR_RETURN(store_, OpenMirrorStore(std::move(remote), mirror, Cancellation()));
      }
      return absl::OkStatus();
    }
    std::unique_ptr<Journal> journal = NoJournal();
    if (!disk.path.empty()) {
      ASSIGN_OR_RETURN(journal, OpenDiskJournal(disk));
    }
    ASSIGN_OR_RETURN(store_, OpenLocalStore(options, std::move(journal)));
    return absl::OkStatus();
  }
  void Close() { store_.reset(); }
  MapStore* operator->() const { return store_.get(); }

  absl::StatusOr<MapInfo> Import(const ImportHeader& header,
                                 const std::vector<MapEntries>& batches = {},
                                 const MapOptions& map_options = {}) const {
    ASSIGN_OR_RETURN(const auto import, store_->BeginImport({}, header, map_options));
    for (const MapEntries& batch : batches) {
      Budget budget;
      ASSIGN_OR_RETURN(const Rows rows, EncodeEntries(import->codec(), batch, budget));
      RETURN_IF_ERROR(import->Add({}, rows));
    }
    return import->Commit({});
  }

  // The version's definition is `bytes`, and its maps are called m0, m1 and so on.
  absl::StatusOr<AddedVersion> Publish(const std::string& name, const std::vector<uint64_t>& ids,
                                       const std::string& bytes = "steps", bool activate = true,
                                       size_t max_versions = 16, int64_t number = 0) const {
    NewVersion request{name,
                       {number, NewId(), std::make_shared<PipelineDefinition>(bytes)},
                       activate,
                       max_versions};
    for (const uint64_t id : ids) {
      request.version.maps.push_back({fmt::format("m{}", request.version.maps.size()), "", id});
    }
    AddedVersion added;
    RETURN_IF_ERROR(store_->Change({}, [&](CatalogContents& catalog) {
      ASSIGN_OR_RETURN(added, AddVersion(request, catalog));
      return absl::OkStatus();
    }));
    return added;
  }
  // A reading that has its version and maps.
  absl::StatusOr<std::unique_ptr<MapReading>> OpenVersion(const std::string& name,
                                                          int64_t number) const {
    ASSIGN_OR_RETURN(std::unique_ptr<MapReading> reading, store_->ReadVersion(name, number));
    RETURN_IF_ERROR(reading->AwaitVersion({}));
    return reading;
  }
  absl::Status Activate(const std::string& name, int64_t number, int64_t expected = 0) const {
    return store_->Change({}, [&](CatalogContents& catalog) {
      return ActivateVersion(name, number, expected, catalog);
    });
  }
  absl::Status Unpublish(const std::string& name, int64_t number) const {
    return store_->Change(
        {}, [&](CatalogContents& catalog) { return DeleteVersion(name, number, catalog); });
  }
  // Gives the id of a table whose every element is `value`.
  absl::StatusOr<uint64_t> Stage(float value, const std::string& digest = "") const {
    ASSIGN_OR_RETURN(
        const MapInfo info,
        Import({.map_name = "", .spec = FloatRows(2), .staged = true, .digest = digest},
               {Filled(0, 10, 2, value)}));
    return info.map_id;
  }

  absl::Status Apply(const std::vector<MapChange>& changes, const StreamPlace& stream = {}) const {
    OpContext context;
    return ApplyChanges(context, *store_, changes, stream);
  }

  // Calls `op(context, map, arguments...)`.
  template <typename Op, typename... Arguments>
  auto On(const std::string& name, Op op, Arguments&&... arguments) const {
    OpContext context;
    return op(context, *Must(store_->Open({}, name)), std::forward<Arguments>(arguments)...);
  }
  absl::Status Put(const std::string& name, const Tensor& key, const Tensor& value) const {
    return On(name, InsertOne, MapEntries{key, value});
  }
  absl::StatusOr<Tensor> Get(const std::string& name, const Tensor& key,
                             std::optional<DType> dtype = {}) const {
    LookupCounts counts;
    return On(name, LookupOne, key, dtype, counts);
  }
  absl::StatusOr<LookupResult> GetAll(const std::string& name, const Tensor& keys,
                                      const std::optional<Tensor>& fallback = {}) const {
    LookupCounts counts;
    return On(name, BatchLookup, keys, fallback, counts, std::nullopt);
  }
  MapInfo Info(const std::string& name) const {
    return Must(Must(store_->Open({}, name))->Describe({}));
  }

  using Cells = std::map<std::string, std::string>;
  static Cells ReadAll(MapCursor& cursor) {
    Cells cells;
    while (true) {
      const Rows rows = Must(cursor.Next({}, 100'000, MapCursor::Parts::kKeysAndValues));
      if (rows.keys.size() == 0) return cells;
      for (size_t i = 0; i < rows.keys.size(); ++i) {
        EXPECT_TRUE(cells.emplace(rows.keys[i], rows.values[i]).second);
      }
    }
  }
  // Every map's name and id, with its rows, and again with its position if it has one; and every
  // pipeline's name, with what it has.
  using Contents = std::map<std::pair<std::string, uint64_t>, Cells>;
  Contents Everything() const {
    Contents contents;
    for (const MapInfo& info : Must(store_->List({}))) {
      contents[{info.name, info.map_id}] =
          ReadAll(*Must(Must(store_->Open({}, info.name))->Scan({})));
      if (info.position == 0) continue;
      contents[{info.name + " at", info.map_id}]["position"] = std::to_string(info.position);
    }
    const std::shared_ptr<const PipelineRecords> pipelines = Must(store_->Pipelines({}));
    for (const auto& [name, record] : *pipelines) {
      Cells& cells = contents[{name, 0}];
      cells["last"] = std::to_string(record.last_number);
      if (record.active != 0) cells["active"] = std::to_string(record.active);
      for (const PipelineVersion& version : record.versions) {
        std::string& cell = cells[std::to_string(version.number)] = version.definition->bytes();
        for (const MapBinding& map : version.maps) {
          cell += fmt::format(" {} {} {} {}", map.alias, map.name, map.id, map.owned);
        }
      }
    }
    return contents;
  }

 private:
  std::unique_ptr<MapStore> store_;
};

// For a Redis without persistence, and patient enough for a loaded machine.
inline RedisOptions OptionsFor(const RedisProcess& redis) {
  return {{.address = {"127.0.0.1", redis.port()},
           .allow_volatile = true,
           .timeout = std::chrono::seconds(30)}};
}

// Forming a cluster takes seconds, so tests share one. Each gets it empty.
inline RedisCluster& EmptyRedisCluster() {
  static RedisCluster cluster;
  for (const RedisProcess& node : cluster.nodes()) node.Ask({"FLUSHALL"});
  return cluster;
}

// Gives what sets the node back to now, as a failover to a replica that has stopped here would.
inline std::function<void()> Checkpoint(const RedisProcess& node,
                                        const std::string& pattern = "*") {
  std::map<std::string, std::string> dumps;
  for (const std::string& key : node.AskAll({"KEYS", pattern}))
    dumps[key] = node.Ask({"DUMP", key});
  return [&node, pattern, dumps] {
    for (const std::string& key : node.AskAll({"KEYS", pattern})) node.Ask({"DEL", key});
    for (const auto& [key, dump] : dumps) node.Ask({"RESTORE", key, "0", dump});
  };
}

// Runs a suite on every store.
class EveryStore : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "disk") {
      store_.disk.path = directory_.path();
      store_.options.checkpoint_slack_bytes = 10'000;
    } else if (GetParam() == "redis") {
      store_.redis = OptionsFor(redis_.emplace());
    } else if (GetParam() == "redis_cluster") {
      store_.redis = OptionsFor(EmptyRedisCluster().nodes().front());
    }
    ASSERT_OK(store_.Open());
  }
  // Does nothing to a store that would forget.
  void Restart() {
    if (GetParam() != "memory") {
      ASSERT_OK(store_.Open());
    }
  }

  TempDir directory_;
  std::optional<RedisProcess> redis_;
  TestStore store_;
};

#define RUN_ON_EVERY_STORE(suite)                                                                  \
  INSTANTIATE_TEST_SUITE_P(, suite, ::testing::Values("memory", "disk", "redis", "redis_cluster"), \
                           [](const auto& test) { return test.param; })

}  // namespace tensorops
