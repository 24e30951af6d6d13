#pragma once

#include <map>
#include <memory>
#include <string>

#include "core/maps/disk/disk_journal.h"
#include "core/maps/local/local_store.h"
#include "core/maps/map_ops.h"
#include "core/maps/redis/redis_store.h"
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

  absl::Status Open() {
    Close();
    if (redis) {
      ASSIGN_OR_RETURN(store_, OpenRedisStore(*redis));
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
  // Every map's name and id, with its rows.
  using Contents = std::map<std::pair<std::string, uint64_t>, Cells>;
  Contents Everything() const {
    Contents contents;
    for (const MapInfo& info : Must(store_->List({}))) {
      contents[{info.name, info.map_id}] =
          ReadAll(*Must(Must(store_->Open({}, info.name))->Scan({})));
    }
    return contents;
  }

 private:
  std::unique_ptr<MapStore> store_;
};

// Patient enough for a loaded machine.
inline RedisOptions OptionsFor(const RedisProcess& redis) {
  return {.address = {"127.0.0.1", redis.port()}, .timeout = std::chrono::seconds(30)};
}

// Forming a cluster takes seconds, so tests share one. Each gets it empty.
inline RedisCluster& EmptyRedisCluster() {
  static RedisCluster cluster;
  for (const RedisProcess& node : cluster.nodes()) node.Ask({"FLUSHALL"});
  return cluster;
}

// Runs a suite on every store.
class EveryStore : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "disk") {
      store_.disk.path = directory_.path();
      store_.options.fold_slack_bytes = 10'000;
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
