#include <atomic>
#include <csignal>
#include <thread>

#include "core/base/mutex.h"
#include "core/maps/redis/layout.h"
#include "tests/core/maps/test_store.h"

namespace tensorops {
namespace {

using namespace std::chrono_literals;
using ::testing::IsSupersetOf;
using ::testing::UnorderedElementsAre;
using Code = absl::StatusCode;
using Text = std::string_view;

const std::string kCatalog = "tensorops:{catalog}";

std::string BytesOf(int64_t key) { return std::string(Tensor::Scalar(key).bytes()); }
std::string ShardWith(uint64_t map_id, int64_t key) {
  return redis::ShardKey(map_id, redis::ShardOf(BytesOf(key))).name;
}
auto IsUnavailable(const std::string& text) { return Fails(Reason::kStoreUnavailable, text); }

class RedisStore : public ::testing::Test {
 protected:
  void SetUp() override {
    store_.redis = OptionsFor(redis_);
    ASSERT_OK(store_.Open());
  }

  uint64_t Load(const std::string& name, float value, int64_t rows = 1000) const {
    return Must(store_.Import({name, FloatRows(2), true}, {Filled(0, rows, 2, value)})).map_id;
  }
  void AwaitMapsWithRows(size_t maps) const {
    Await("reclaiming", [&] { return std::stoul(redis_.Ask({"DBSIZE"})) == 1 + 64 * maps; });
  }

  RedisProcess redis_;
  TestStore store_;
};

TEST(RedisLimits, AShardThatAManagedClusterCannotMoveIsWarnedOfOnce) {
  const RedisProcess redis;
  std::atomic<int> warnings = 0;
  TestStore store;
  store.redis = OptionsFor(redis);
  store.redis->movable_bytes = 10'000;
  store.redis->warn = [&](const std::string& text) {
    warnings += text.find("does not reshard") != std::string::npos;
  };
  ASSERT_OK(store.Open());
  ASSERT_OK(store.Import({"small", FloatRows(256), true}, {Filled(0, 64, 256, 1)}));
  EXPECT_EQ(warnings, 0);
  ASSERT_OK(store.Import({"large", FloatRows(256), true}, {Filled(0, 2000, 256, 1)}));
  EXPECT_EQ(warnings, 1);
}

// Redis's snapshot of what release 71c3eed wrote before it was killed. Never regenerate it.
TEST(RedisLayout, OpensVersion1AsItsReleaseWroteIt) {
  const TempDir files;
  std::filesystem::copy(TENSOROPS_FIXTURES "/redis-layout-1.rdb", files / "dump.rdb");
  const RedisProcess redis({"--dir", files.path()});
  TestStore store;
  store.redis = OptionsFor(redis);
  store.redis->lease = 100ms;
  ASSERT_OK(store.Open());

  std::map<std::string, size_t> sizes;
  for (const auto& [map, rows] : store.Everything()) sizes[map.first] = rows.size();
  EXPECT_EQ(sizes, (std::map<std::string, size_t>{
                       {"empty", 0}, {"items", 4}, {"pairs", 1}, {"untyped", 2}, {"words", 2}}));
  EXPECT_EQ(store.Info("empty").spec, MapSpec({{DType::kInt32}, {DType::kHalf, {2, 3}}}));
  EXPECT_EQ(store.Info("items").map_id, 17750032499162108567U);
  EXPECT_EQ(store.Info("items").create_time, absl::FromUnixMicros(1798367831054048));
  EXPECT_EQ(Must(store.GetAll("items", Tensor::Vector<int64_t>({1, 3, -4, INT64_MAX}))).values,
            Shaped<float>({4, 2}, {10, 11, 3, 3.5, 4, 4.5, 5, 5.5}));
  EXPECT_EQ(Must(store.GetAll("words", Tensor::Vector<Text>({"", Text("a\0b", 3)}))).values,
            Tensor::Vector<Text>({"nothing", "a value too long to lie inline"}));
  EXPECT_EQ(Must(store.Get("pairs", Tensor::Vector<Text>({"ab", "c"}))), Tensor::Scalar(true));
  EXPECT_EQ(Must(store.Get("untyped", Tensor::Scalar(7))), Shaped<Text>({1, 2}, {"x", "yz"}));
  EXPECT_EQ(Must(store.Get("untyped", Tensor::Scalar(Text("k")))), Tensor::Vector({1.5, -0.0}));

  // It also holds a deleted map. Ending its lease keeps the test apart from the clock.
  redis.Ask({"HDEL", kCatalog, "lease:3603038801838505924"});
  Await("reclaiming", [&] { return std::stoul(redis.Ask({"DBSIZE"})) == 1 + 5 * 64; });
  EXPECT_OK(store->Swap({}, std::vector<SwapPair>{{"items", "renamed"}}, false));
  EXPECT_EQ(Must(store.On("renamed", BatchErase, KeyRange(0, 4))), 2);
  ASSERT_OK(store.On("renamed", BatchInsert, Filled(7, 100, 2, 1)));
  EXPECT_EQ(store.Info("renamed").size, 102);
  EXPECT_EQ(redis.Ask({"HGET", kCatalog, "format"}), "2");
}

// This holds every later version to format 1. Never change its literals.
TEST_F(RedisStore, ReadsFormatOne) {
  constexpr uint64_t kId = 18446744073709551000U;
  redis_.Ask({"HSET", kCatalog, "format", "1", "maps", "3", "map:items",
              "18446744073709551000 1700000000000001 9 0 1 2 1 2", "map:untyped", "5 6", "map:text",
              "7 8 7 0 7 0"});
  for (size_t shard = 0; shard < 64; ++shard) {
    for (const uint64_t id : {kId, uint64_t{5}, uint64_t{7}}) {
      redis_.Ask({"HSET", redis::OldShardKey(id, shard).name, "w", "1"});
    }
  }
  const std::string floats("\0\0\x80\x3f\0\0\0\x40", 8);
  redis_.Ask({"HSET", "tensorops:{69396}:18446744073709551000:46",
              std::string("k\7\0\0\0\0\0\0\0", 9), floats});
  redis_.Ask(
      {"HSET", "tensorops:{15519}:18446744073709551000:12", "k" + std::string(8, '\xff'), floats});
  redis_.Ask({"HSET", redis::OldShardKey(7, 62).name, "k", "empty"});
  redis_.Ask({"HSET", redis::OldShardKey(7, 34).name, "k\xffkey", "high"});

  const MapInfo info = store_.Info("items");
  EXPECT_EQ(info.map_id, kId);
  EXPECT_EQ(info.size, 2);
  EXPECT_EQ(info.create_time, absl::FromUnixMicros(1700000000000001));
  EXPECT_EQ(Must(store_.GetAll("items", Tensor::Vector({7, -1}))).values,
            Shaped<float>({2, 1, 2}, {1, 2, 1, 2}));
  EXPECT_EQ(store_.Info("untyped").spec, std::nullopt);
  EXPECT_EQ(Must(store_.GetAll("text", Tensor::Vector<Text>({"", "\xffkey"}))).values,
            Tensor::Vector<Text>({"empty", "high"}));
}

TEST_F(RedisStore, WritesFormatTwo) {
  const uint64_t old_id = Load("m", 1);
  const MapInfo info = Must(store_.Import({"m", FloatRows(2), true}, {Filled(7, 1, 2, 2)}));
  const auto pending = Must(store_->BeginImport({}, {"other"}));
  const std::vector<std::string> fields = redis_.AskAll({"HGETALL", kCatalog});
  std::map<std::string, std::string> catalog;
  for (size_t i = 0; i < fields.size(); i += 2) catalog[fields[i]] = fields[i + 1];
  EXPECT_EQ(catalog["format"], "2");
  EXPECT_EQ(catalog["maps"], "1");
  EXPECT_EQ(catalog["map:m"],
            fmt::format("{} {} 9 0 1 1 2", info.map_id, absl::ToUnixMicros(info.create_time)));
  EXPECT_EQ(catalog[fmt::format("unnamed:{}", old_id)], "retired");
  EXPECT_THAT(fields, IsSupersetOf({"importing"}));
  EXPECT_NEAR(std::stod(catalog[fmt::format("lease:{}", old_id)]) / 1000,
              std::stod(redis_.Ask({"TIME"})), 600);
  EXPECT_THAT(redis_.AskAll({"HGETALL", redis::ShardKey(info.map_id, 46).name}),
              UnorderedElementsAre("w", "2", "n", std::string(24, '\0'), "u", std::string(32, '\0'),
                                   "e", "", "k" + BytesOf(7), Filled(7, 1, 2, 2).values.bytes()));
}

TEST_F(RedisStore, ANewerFormatIsRefusedAndLeftAlone) {
  Load("m", 1);
  const auto import = Must(store_->BeginImport({}, {"other"}));
  redis_.Ask({"HSET", kCatalog, "format", "4"});
  const std::vector<std::string> before = redis_.AskAll({"HGETALL", kCatalog});
  const auto refused = Fails(Code::kFailedPrecondition, "version \"4\", but this server reads");
  EXPECT_THAT(store_->Open({}, "m"), refused);
  EXPECT_THAT(store_->List({}), refused);
  EXPECT_THAT(store_.OpenVersion("p", 0), refused);
  EXPECT_THAT(store_->Delete({}, "m", 0), refused);
  EXPECT_THAT(import->Commit({}), refused);
  EXPECT_THAT(OpenRedisStore(*store_.redis), refused);
  EXPECT_EQ(redis_.AskAll({"HGETALL", kCatalog}), before);
}

TEST_F(RedisStore, AnEditThatAnotherServerOvertakesIsCheckedAgain) {
  TestStore other;
  other.redis = store_.redis;
  ASSERT_OK(other.Open());
  const std::string name = "m";
  const uint64_t id = Load(name, 1);
  int tries = 0;
  const auto deletion = [&](CatalogContents& catalog) {
    if (tries++ == 0) RETURN_IF_ERROR(other.Publish("p", {id}).status());
    return DeleteName(name, 0, catalog);
  };
  EXPECT_THAT(store_->Change({}, deletion, {&name, 1}), Fails(Reason::kMapInUse, "version 1"));
  ASSERT_OK(other.Unpublish("p", 0));

  const auto publish_despite = [&](uint64_t map_id, const std::function<absl::Status()>& rival) {
    const NewVersion request{
        "p",
        {0, NewId(), std::make_shared<PipelineDefinition>("mine"), {{"m", "", map_id}}},
        true,
        9};
    tries = 0;
    return store_->Change({}, [&](CatalogContents& catalog) {
      if (tries++ == 0) RETURN_IF_ERROR(rival());
      return AddVersion(request, catalog).status();
    });
  };
  EXPECT_THAT(publish_despite(id, [&] { return other->Delete({}, name, 0); }),
              Fails(Reason::kMapAbsent, std::to_string(id)));
  const uint64_t dropped = Must(other.Stage(1));
  EXPECT_THAT(publish_despite(dropped,
                              [&] {
                                return other->Change({}, [](CatalogContents& catalog) {
                                  catalog.staged.clear();
                                  return absl::OkStatus();
                                });
                              }),
              Fails(Reason::kMapAbsent, std::to_string(dropped)));
  const uint64_t shared = Must(other.Stage(1));
  EXPECT_OK(publish_despite(shared, [&] { return other.Publish("p", {shared}).status(); }));
  EXPECT_EQ(Must(other.OpenVersion("p", 0))->version->number, 3);
  EXPECT_EQ(Must(other->List({})).size(), 1);
}

TEST_F(RedisStore, OpeningAVersionTakesOneCommandAndADeletedOneLeavesNothing) {
  store_.redis->lease = 100ms;
  ASSERT_OK(store_.Open());
  ASSERT_OK(store_.Publish("p", {Must(store_.Stage(1)), Must(store_.Stage(2))}));
  ASSERT_OK(store_.Unpublish("p", 0));
  AwaitMapsWithRows(0);
  Await("the leases ending", [&] { return redis_.Ask({"HLEN", kCatalog}) == "6"; });
  EXPECT_THAT(
      redis_.AskAll({"HKEYS", kCatalog}),
      UnorderedElementsAre("format", "maps", "revision", "change", "pipelines", "pipeline:p"));

  store_.redis->lease = 1h;  // No sweep will add to the count.
  ASSERT_OK(store_.Open());
  ASSERT_OK(store_.Publish("p", {Must(store_.Stage(1)), Must(store_.Stage(2))}));
  ASSERT_OK(store_.OpenVersion("p", 0));
  redis_.Ask({"CONFIG", "RESETSTAT"});
  for (int i = 0; i < 7; ++i) ASSERT_OK(store_.OpenVersion("p", 0));
  EXPECT_TRUE(redis_.Says({"INFO", "commandstats"}, "cmdstat_hmget:calls=7,"));
  EXPECT_FALSE(redis_.Says({"INFO", "commandstats"}, "cmdstat_eval"));
}

TEST_F(RedisStore, DamageIsAnErrorAndNeverAMiss) {
  const uint64_t id = Load("m", 1);
  redis_.Ask({"HSET", ShardWith(id, 7), "k" + BytesOf(7), "short"});
  EXPECT_THAT(store_.GetAll("m", KeyRange(7, 1)), Fails(Code::kDataLoss, "5 bytes"));
  for (const char* record : {"", "1", "1 2 ", "1 2 9 0", "1 2 99 0 1 0", "1 2 9 0 1 1 -1", "x y"}) {
    redis_.Ask({"HSET", kCatalog, "map:bad", record});
    EXPECT_THAT(store_->Open({}, "bad"), Fails(Code::kDataLoss, "malformed")) << record;
  }
  redis_.Ask({"HDEL", kCatalog, "map:bad"});

  redis_.Ask({"DEL", ShardWith(id, 7)});
  const auto missing = IsUnavailable("is missing from Redis");
  const Tensor key = Tensor::Scalar(7);
  EXPECT_THAT(store_.Put("m", key, Tensor::Vector({1.F, 1.F})), missing);
  EXPECT_THAT(store_.On("m", EraseOne, key), missing);
  EXPECT_THAT(store_.On("m", HasKey, key), missing);
  EXPECT_THAT(store_.GetAll("m", KeyRange(0, 1000), Tensor::Scalar(0.F)), missing);
  EXPECT_THAT(Must(store_->Open({}, "m"))->Describe({}), missing);
  EXPECT_THAT(Must(store_->Open({}, "m"))->Scan({}), missing);
  EXPECT_LT(Must(store_->List({})).at(0).size, 1000);
  Load("m", 2);
  EXPECT_OK(store_.GetAll("m", KeyRange(0, 1000)));
}

TEST_F(RedisStore, AFullRedisRefusesRowsButServesErasesAndDeletes) {
  Load("m", 1);
  redis_.Ask({"CONFIG", "SET", "maxmemory", "8mb"});
  EXPECT_THAT(store_.Import({"big", FloatRows(256)}, {Filled(0, 12'000, 256, 1)}),
              Fails(Reason::kStoreFull, "maxmemory"));
  EXPECT_EQ(redis_.Ask({"DBSIZE"}), "65");
  Await("the room being free", [&] { return store_.Import({"big", FloatRows(256)}).ok(); });
  EXPECT_THAT(store_.On("big", BatchInsert, Filled(0, 12'000, 256, 1)),
              Fails(Reason::kStoreFull, "maxmemory"));
  EXPECT_EQ(store_.Info("big").size, 0);

  redis_.Ask({"CONFIG", "SET", "maxmemory", "1"});
  EXPECT_THAT(store_.On("m", BatchInsert, Filled(0, 2000, 2, 2)), Fails(Reason::kStoreFull, ""));
  EXPECT_THAT(store_.Import({"new"}), Fails(Reason::kStoreFull, ""));
  EXPECT_EQ(Must(store_.GetAll("m", KeyRange(0, 1000))).values, Filled(0, 1000, 2, 1).values);
  EXPECT_EQ(Must(store_.On("m", BatchErase, KeyRange(0, 2000))), 1000);
  EXPECT_OK(store_->Delete({}, "big", 0));
}

TEST_F(RedisStore, RowsWithoutANameStayJustWhileTheyAreUsed) {
  store_.redis->lease = 100ms;
  ASSERT_OK(store_.Open());
  Load("m", 1);
  const TestStore::Cells rows = store_.Everything().begin()->second;
  auto cursor = Must(Must(store_->Open({}, "m"))->Scan({}));
  auto import = Must(store_->BeginImport({}, {"slow"}));
  Load("m", 2);
  Load("m", 3);
  Load("deleted", 1);
  ASSERT_OK(store_->Delete({}, "deleted", 0));
  AwaitMapsWithRows(3);
  EXPECT_EQ(TestStore::ReadAll(*cursor), rows);
  EXPECT_OK(import->Commit({}));
  cursor.reset();
  import.reset();
  AwaitMapsWithRows(2);
  Await("the leases ending", [&] { return redis_.Ask({"HLEN", kCatalog}) == "6"; });
  EXPECT_THAT(redis_.AskAll({"HKEYS", kCatalog}),
              UnorderedElementsAre("format", "maps", "revision", "change", "map:m", "map:slow"));
  EXPECT_EQ(Must(store_.GetAll("m", KeyRange(0, 1000))).values, Filled(0, 1000, 2, 3).values);
}

TEST_F(RedisStore, AnImportThatLostRowsOrItsLeaseIsNotPublished) {
  const auto begin = [&] {
    redis_.Ask({"FLUSHALL"});
    return Must(store_->BeginImport({}, {"m", FloatRows(2)}));
  };
  auto import = begin();
  const std::string shard = redis_.Ask({"KEYS", "*:46:logged"});
  const std::string lagging_copy = redis_.Ask({"DUMP", shard});
  Budget budget;
  ASSERT_OK(import->Add({}, Must(EncodeEntries(import->codec(), Filled(7, 1, 2, 1), budget))));
  redis_.Ask({"RESTORE", shard, "0", lagging_copy, "REPLACE"});
  EXPECT_THAT(import->Commit({}), IsUnavailable("lost rows of the import"));

  import = begin();
  for (const std::string& field : redis_.AskAll({"HKEYS", kCatalog})) {
    if (field.starts_with("unnamed:")) redis_.Ask({"HDEL", kCatalog, field});
  }
  EXPECT_THAT(import->Commit({}), IsUnavailable("given up"));
  EXPECT_THAT(store_->Open({}, "m"), Fails(Reason::kMapAbsent, ""));
}

TEST_F(RedisStore, OfServersThatRaceForANameOneWins) {
  std::deque<TestStore> servers(8);
  std::vector<std::unique_ptr<MapImport>> imports;
  for (TestStore& server : servers) {
    server.redis = store_.redis;
    ASSERT_OK(server.Open());
    imports.push_back(Must(server->BeginImport({}, {"m"})));
  }
  std::atomic<int> winners = 0;
  std::vector<std::jthread> threads;
  threads.reserve(imports.size());
  for (const auto& import : imports) {
    threads.emplace_back([&] {
      const absl::Status status = import->Commit({}).status();
      winners += status.ok();
      EXPECT_TRUE(status.ok() || absl::IsAlreadyExists(status)) << status;
    });
  }
  threads.clear();
  imports.clear();
  EXPECT_EQ(winners, 1);
  EXPECT_EQ(redis_.Ask({"DBSIZE"}), "65");
}

TEST_F(RedisStore, AScanInPlaceHoldsOnlyKeysAndHasTheRowsOfItsStart) {
  store_.redis->max_bytes = 10'000;
  ASSERT_OK(store_.Open());
  Load("m", 1);
  const TestStore::Cells rows = store_.Everything().begin()->second;
  const auto cursor = Must(Must(store_->Open({}, "m"))->Scan({}));
  EXPECT_EQ(store_->bytes_in_use(), 8000);
  EXPECT_THAT(Must(store_->Open({}, "m"))->Scan({}), Fails(Reason::kStoreFull, "--max-map-bytes"));
  ASSERT_OK(store_.On("m", BatchInsert, Filled(0, 1100, 2, 2)));
  ASSERT_OK(store_.On("m", BatchErase, KeyRange(500, 1100)));
  EXPECT_EQ(cursor->info().size, 1000);
  EXPECT_EQ(TestStore::ReadAll(*cursor), rows);
}

TEST_F(RedisStore, ValuesPastTheBudgetAreNeverFetched) {
  ASSERT_OK(store_.Import({"m", MapSpec{{DType::kInt64}, {DType::kString}}}));
  ASSERT_OK(store_.Put("m", Tensor::Scalar(0), Tensor::Scalar<Text>(std::string(kMiB, 'x'))));
  OpContext context(nullptr, Budget(8 * kMiB));
  const std::shared_ptr<Map> map = Must(store_->Open({}, "m"));
  const Column keys(Vec(std::vector<int64_t>(100)), sizeof(int64_t));
  std::array<bool, 100> found{};
  std::vector<Blob> values(100);
  redis_.Ask({"CONFIG", "RESETSTAT"});
  EXPECT_THAT(map->Lookup(context, keys, {found.data(), nullptr, values.data()}),
              Fails(Reason::kTooLarge, "values"));
  const std::string stats = redis_.Ask({"INFO", "stats"});
  const std::string field = "total_net_output_bytes:";
  EXPECT_LT(std::stoul(stats.substr(stats.find(field) + field.size())), kMiB);
}

TEST_F(RedisStore, FetchedValuesCountOnceAgainstTheBudgetThatStepsShare) {
  const MapEntries row = Filled(0, 1, kMiB / sizeof(float), 1);
  ASSERT_OK(store_.Import({"untyped"}, {row}));
  ASSERT_OK(store_.Import({"typed", FloatRows(256)}, {Filled(0, 1000, 256, 1)}));
  Budget budget(4 * kMiB + 512 * kKiB);
  Mutex mutex;
  OpContext step(nullptr, budget.Share(mutex));
  LookupCounts counts;
  // Each reads a megabyte, and gives one row.
  for (int i = 0; i < 8; ++i) {
    ASSERT_OK(BatchLookup(step, *Must(store_->Open(step, "typed")), KeyRange(0, 1000), {}, counts,
                          Pooling{.combiner = Combiner::kSum}));
  }
  const std::shared_ptr<Map> map = Must(store_->Open(step, "untyped"));
  for (int i = 0; i < 4; ++i) ASSERT_OK(LookupOne(step, *map, row.keys, {}, counts));
  EXPECT_THAT(LookupOne(step, *map, row.keys, {}, counts), Fails(Reason::kTooLarge, "values"));
}

TEST_F(RedisStore, ASilentRedisCostsBoundedWaitsAndThenNone) {
  Load("m", 1);
  TestStore impatient;
  impatient.redis = store_.redis;
  impatient.redis->timeout = 200ms;
  const auto told = std::make_shared<std::atomic<bool>>();
  impatient.redis->warn = [told](const std::string& text) {
    if (text.starts_with("Redis at") && text.ends_with("(--redis-timeout)")) *told = true;
  };
  ASSERT_OK(impatient.Open());
  redis_.Signal(SIGSTOP);
  EXPECT_THAT(impatient->Open({}, "m"), IsUnavailable("no answer for 200 ms"));
  Await("the warning", [&] { return told->load(); });

  Cancellation soon;
  soon.set_deadline(Cancellation::Clock::now() + 20ms);
  const OpContext context(nullptr, {}, &soon);
  EXPECT_THAT(store_->Open(context, "m"), Fails(Code::kDeadlineExceeded, ""));
  // Any wait at all would now end in the same way.
  Await("a refusal at once",
        [&] { return absl::IsUnavailable(impatient->Open(context, "m").status()); });
  redis_.Signal(SIGCONT);
  // The answer to the abandoned question must not be taken for this one's.
  EXPECT_THAT(store_->Open({}, "other"), Fails(Reason::kMapAbsent, ""));
  Await("recovery", [&] { return impatient->Open({}, "m").ok(); });
}

TEST_F(RedisStore, ClosedConnectionsAndRestartsNeedNoAttention) {
  store_.redis->address.host = "localhost";
  ASSERT_OK(store_.Open());
  Load("m", 1);
  redis_.Ask({"CLIENT", "KILL", "TYPE", "normal"});
  EXPECT_OK(store_.On("m", BatchInsert, Filled(0, 1000, 2, 2)));
  redis_.Ask({"SAVE"});
  redis_.Kill();
  EXPECT_THAT(store_->Open({}, "m"), IsUnavailable(redis_.address()));
  redis_.Restart();
  Await("recovery", [&] { return store_->Open({}, "m").ok(); });
  EXPECT_EQ(Must(store_.GetAll("m", KeyRange(0, 1000))).values, Filled(0, 1000, 2, 2).values);
}

TEST_F(RedisStore, WritesWaitForAReplicaThatIsInService) {
  Load("m", 1);
  RedisProcess replica(ReplicaOf(redis_));
  redis_.AwaitReplica();
  const uint64_t id = Load("m", 2);
  EXPECT_EQ(replica.Ask({"HGET", kCatalog, "map:m"}), redis_.Ask({"HGET", kCatalog, "map:m"}));

  replica.Signal(SIGSTOP);
  store_.redis->timeout = 1s;
  ASSERT_OK(store_.Open());
  const auto unconfirmed = IsUnavailable("no replica");
  EXPECT_THAT(store_.On("m", BatchInsert, Filled(0, 1, 2, 3)), unconfirmed);
  EXPECT_THAT(store_->Swap({}, std::vector<SwapPair>{{"m", "renamed"}}, false), unconfirmed);
  store_.redis = OptionsFor(redis_);
  store_.redis->sync_writes = false;
  ASSERT_OK(store_.Open());
  EXPECT_OK(store_.On("m", BatchInsert, Filled(0, 1, 2, 3)));
  replica.Kill();
  Await("the replica's end", [&] { return redis_.Says({"INFO", "replication"}, "slaves:0"); });
  EXPECT_OK(store_->Delete({}, "m", id));
}

TEST(RedisClusterStore, ShardsAreSpreadEvenlyAndServeThroughEachStepOfAMove) {
  RedisCluster& cluster = EmptyRedisCluster();
  TestStore store;
  store.redis = OptionsFor(cluster.nodes().back());
  ASSERT_OK(store.Open());
  const uint64_t id = Must(store.Import({"m", FloatRows(2)}, {Filled(0, 1000, 2, 0)})).map_id;
  for (const RedisProcess& node : cluster.nodes()) {
    EXPECT_NEAR(std::stod(node.Ask({"DBSIZE"})), 22, 1);
  }

  float version = 0;
  const auto exercise = [&] {
    const MapEntries rows = Filled(0, 1000, 2, ++version);
    EXPECT_EQ(Must(store.On("m", BatchErase, rows.keys)), 1000);
    EXPECT_OK(store.On("m", BatchInsert, rows));
    EXPECT_OK(store->Swap({}, std::vector<SwapPair>{{"m", "moved"}}, false));
    EXPECT_OK(store->Swap({}, std::vector<SwapPair>{{"moved", "m"}}, false));
    EXPECT_EQ(Must(store.GetAll("m", rows.keys)).values, rows.values);
    EXPECT_EQ(store.Everything().begin()->second.size(), 1000);
  };
  for (const std::string& key : {ShardWith(id, 7), kCatalog}) {
    const RedisProcess& from = cluster.PrimaryOf(key);
    const RedisProcess& to = cluster.nodes()[&from == &cluster.nodes().front() ? 1 : 0];
    const std::string slot = from.Ask({"CLUSTER", "KEYSLOT", key});
    const std::string to_id = to.Ask({"CLUSTER", "MYID"});
    to.Ask({"CLUSTER", "SETSLOT", slot, "IMPORTING", from.Ask({"CLUSTER", "MYID"})});
    from.Ask({"CLUSTER", "SETSLOT", slot, "MIGRATING", to_id});
    exercise();
    for (const std::string& each : from.AskAll({"CLUSTER", "GETKEYSINSLOT", slot, "10"})) {
      from.Ask({"MIGRATE", "127.0.0.1", std::to_string(to.port()), each, "0", "30000"});
    }
    exercise();
    EXPECT_TRUE(from.Says({"INFO", "errorstats"}, "errorstat_ASK"));
    to.Ask({"CLUSTER", "SETSLOT", slot, "NODE", to_id});
    from.Ask({"CLUSTER", "SETSLOT", slot, "NODE", to_id});
    exercise();
    cluster.AwaitCalm();
  }
}

}  // namespace
}  // namespace tensorops
