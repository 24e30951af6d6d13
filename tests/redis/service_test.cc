#include <atomic>
#include <csignal>
#include <thread>

#include "client/load/workload/synthetic_rows.h"
#include "tests/redis/redis_process.h"
#include "tests/server/test_server.h"

namespace tensorops {
namespace {

std::string StoreFlag(const RedisProcess& redis) { return "--store=" + redis.url(); }
constexpr char kVolatile[] = "--redis-allow-volatile";

TEST(RedisStart, ThePasswordComesFromAFileOrTheEnvironmentAndIsNeverLogged) {
  const std::string password = "open sesame";
  const RedisProcess redis({"--requirepass", password, "--appendonly", "yes"});
  const TempDir files;
  const std::string file_flag = "--redis-password-file=" + files / "password";
  const auto expect_service = [&](const TestServer& server) {
    EXPECT_OK(LoadTable(server.Connect(), "m", 10, 1, 1));
    EXPECT_EQ(Must(server.Connect().GetServerInfo()).store, "redis");
    EXPECT_THAT(server.log() + server.Scrape(), Not(HasSubstr("sesame")));
  };
  expect_service(TestServer({StoreFlag(redis)}, {"TENSOROPS_REDIS_PASSWORD=" + password}));
  for (const std::string& text : {password, password + "\n", "\xef\xbb\xbf" + password + "\r\n"}) {
    WriteFile(files / "password", text);
    expect_service(TestServer({StoreFlag(redis), file_flag}, {"TENSOROPS_REDIS_PASSWORD=other"}));
  }

  const auto expect_refusal = [&](std::vector<std::string> flags, const std::string& why) {
    flags.emplace_back("--metrics-listen=off");  // Stopping that takes two seconds.
    TestServer server(flags);
    EXPECT_EQ(server.AwaitExit(), 1);
    EXPECT_THAT(server.log(), HasSubstr(why));
    EXPECT_THAT(server.log(), Not(HasSubstr("sesame")));
  };
  expect_refusal({StoreFlag(redis)}, "needs a password");
  expect_refusal({"--store=redis://:sesame@" + redis.address()}, "takes no password");
  expect_refusal({"--store=rediss://:sesame@" + redis.address()}, "takes no password");
  expect_refusal({"--store=rediss://sesame@" + redis.address() + "/1"}, "no database");
  expect_refusal({"--store=redis://sesame@" + redis.address()}, "refuses the user");
  expect_refusal({StoreFlag(redis), file_flag + ".absent"}, "cannot read --redis-password-file");
  WriteFile(files / "password", "shut sesame");
  expect_refusal({StoreFlag(redis), file_flag}, "refuses the password");
  // Such a Redis quotes the arguments of AUTH in its answer.
  const RedisProcess without_auth({"--rename-command", "AUTH", ""});
  expect_refusal({StoreFlag(without_auth), file_flag}, "refuses the password");
  for (const std::string& text : {std::string("\n"), std::string("\xff\xfes\0e\0", 6)}) {
    WriteFile(files / "password", text);
    expect_refusal({StoreFlag(redis), file_flag}, "one line of UTF-8");
  }
}

TEST(RedisStart, WarnsOnlyIfRedisMayEvictOurKeys) {
  const RedisProcess redis({"--maxmemory", "1gb", "--maxmemory-policy", "volatile-lru"});
  EXPECT_THAT(TestServer({StoreFlag(redis)}).log(), Not(HasSubstr("evict")));
  redis.Ask({"CONFIG", "SET", "maxmemory-policy", "allkeys-lru"});
  EXPECT_THAT(TestServer({StoreFlag(redis)}).log(), HasSubstr("may evict"));
}

TEST(RedisStart, WritesToAVolatileRedisNeedTheFlag) {
  const RedisProcess redis;
  const TestServer strict({StoreFlag(redis)});
  EXPECT_THAT(strict.log(), HasSubstr("refusing writes"));
  EXPECT_THAT(strict.Connect().EmptyTensorMap("m"), Fails(Reason::kStoreUnavailable, kVolatile));
  EXPECT_OK(LoadTable(TestServer({StoreFlag(redis), kVolatile}).Connect(), "m", 10, 1, 1));
  EXPECT_EQ(ExportedRows(strict.Connect(), "m"), 10);
}

TEST(RedisStart, WaitsForAPrimary) {
  const RedisProcess primary;
  const RedisProcess redis(ReplicaOf(primary));
  redis.Ask({"CONFIG", "SET", "slowlog-log-slower-than", "0"});
  const std::jthread promotion([&] {
    Await("the server's first question", [&] {
      const std::vector<std::string> commands = redis.AskAll({"SLOWLOG", "GET"});
      return std::find(commands.begin(), commands.end(), "INFO") != commands.end();
    });
    redis.Ask({"REPLICAOF", "NO", "ONE"});
  });
  const TestServer server({StoreFlag(redis), kVolatile});
  EXPECT_THAT(server.log(), HasSubstr("is a replica"));
  EXPECT_OK(LoadTable(server.Connect(), "m", 10, 1, 1));
}

TEST(RedisOutage, HoldsUpOnlyTheCallsThatNeedRedis) {
  const RedisProcess redis;
  TestServer server({StoreFlag(redis), kVolatile, "--threads=1", "--redis-timeout=600",
                     "--max-inflight-calls=8"});
  const Client client = server.Connect({.timeout = absl::Minutes(5)});
  ASSERT_OK(LoadTable(client, "m", 10, 1, 1));
  EXPECT_TRUE(server.Reaches("map_rows{map=\"m\"}", 10));
  redis.Signal(SIGSTOP);

  EXPECT_THAT(client.WithTimeout(absl::Milliseconds(200)).BatchLookup("m", KeyRange(0, 10)),
              Fails(Code::kDeadlineExceeded, ""));
  EXPECT_TRUE(server.HasInFlight("BatchLookup", 0));
  auto lookup = client.async().BatchLookup("m", KeyRange(0, 10));
  auto list = client.async().ListMaps();
  std::vector<Future<MapInfo>> infos;
  infos.reserve(4);
  for (int i = 0; i < 4; ++i) infos.push_back(client.async().GetMap("m"));
  // One scrape for all three, because each waits a while for the maps' series.
  EXPECT_TRUE(Eventually([&] {
    const std::string text = server.Scrape();
    return text.find("calls_in_flight{method=\"BatchLookup\"} 1") != std::string::npos &&
           text.find("calls_in_flight{method=\"ListMaps\"} 1") != std::string::npos &&
           text.find("calls_in_flight{method=\"GetMap\"} 4") != std::string::npos;
  }));
  EXPECT_THAT(client.WithTimeout(absl::Seconds(30)).GetMap("m"),
              Fails(Reason::kOverloaded, "waiting for Redis"));
  EXPECT_TRUE(Must(client.IsServing()));
  EXPECT_OK(client.Bucketize(Tensor::Scalar(1.F), {0}));
  EXPECT_OK(client.Bucketize(Vec(std::vector<float>(kMiB)), {0}));

  redis.Signal(SIGCONT);
  EXPECT_OK(lookup.Get());
  EXPECT_OK(list.Get());
  redis.Signal(SIGSTOP);
  server.Signal(SIGTERM);
  EXPECT_EQ(server.AwaitExit(), 0);
}

TEST(RedisOutage, TheLookupsOfAPipelineWaitAtOnceAndOnNoComputeThread) {
  const RedisProcess redis;
  const TestServer server({StoreFlag(redis), kVolatile, "--threads=2", "--redis-timeout=600"});
  const Client client = server.Connect();
  ASSERT_OK(client.EmptyTensorMap("m"));
  ASSERT_OK(client.TensorMapInsert("m", Tensor::Scalar(1), Tensor::Scalar(42)));
  std::string steps;
  for (int i = 0; i < 5; ++i) {
    steps += fmt::format(R"(steps {{ name: "s{}" tensor_map_lookup {{
                              map_name: "m" key {{ dtype: DT_INT32 int_val: 1 }} }} }})",
                         i);
  }
  // This holds up the script that reads a value's size, but not the reading of names.
  redis.Ask({"CLIENT", "PAUSE", "600000", "WRITE"});
  const std::string text = steps + R"(outputs { key: "o" value { reference: "s4.value" } })";
  const auto run =
      client.async().RunPipeline(Must(PipelineSpec::Parse(text, PipelineSpec::Format::kText)), {});
  Await("five waits", [&] { return redis.Says({"INFO", "clients"}, "blocked_clients:5"); });
  EXPECT_OK(client.Bucketize(Vec(std::vector<float>(kMiB)), {0}));
  redis.Ask({"CLIENT", "UNPAUSE"});
  EXPECT_EQ(Must(run.Get()).outputs.at("o"), Tensor::Scalar(42));
}

TEST(RedisOutage, AReplicaThatResyncsOrFreezesFailsNoLookupAndUndoesNoSwap) {
  const RedisProcess primary;
  const TestServer server({StoreFlag(primary), kVolatile, "--redis-timeout=2"});
  const Client client = server.Connect();
  ASSERT_OK(LoadTable(client, "live", 1, 1, 1));
  ASSERT_OK(LoadTable(client, "next", 1, 1, 2));
  const auto live = [&] {
    return Must(client.BatchLookup("live", KeyRange(0, 1))).values.values<float>()[0];
  };
  const MapEntries row = Filled(1, 1, 1, 0);
  {
    const RedisProcess replica(LoadingForEver(primary));
    Await("the snapshot", [&] { return primary.Says({"INFO", "replication"}, "state=online"); });
    EXPECT_OK(client.BatchInsert("next", row.keys, row.values));
    EXPECT_OK(client.SwapMaps({{"next", "live"}}));
    EXPECT_EQ(live(), 2);
  }

  const RedisProcess replica(ReplicaOf(primary));
  primary.AwaitReplica();
  replica.Signal(SIGSTOP);
  std::vector<Future<void>> writes;
  writes.reserve(100);
  for (int i = 0; i < 100; ++i) {
    writes.push_back(client.async().BatchInsert("next", row.keys, row.values));
  }
  for (auto& write : writes) {
    EXPECT_EQ(live(), 2);
    EXPECT_THAT(write.Get(), Fails(Reason::kStoreUnavailable, "no replica"));
  }
  EXPECT_THAT(client.SwapMaps({{"next", "live"}}),
              Fails(Reason::kStoreUnavailable, "nothing was changed"));
  EXPECT_THAT(server.log(), HasSubstr("refusing writes: no replica"));
  replica.Signal(SIGCONT);
  EXPECT_TRUE(Eventually([&] { return client.SwapMaps({{"next", "live"}}).ok(); }));
  EXPECT_EQ(live(), 1);
}

absl::Status Transfer(const Client& from, const Client& to, const std::string& name) {
  ASSIGN_OR_RETURN(ExportStream source, from.ExportMap(name));
  ASSIGN_OR_RETURN(ImportStream target, to.ImportMap({name, source.info().spec}));
  while (true) {
    ASSIGN_OR_RETURN(const std::optional<MapEntries> entries, source.Next());
    if (!entries) return target.Commit().status();
    RETURN_IF_ERROR(target.Write(*entries));
  }
}

TEST(RedisTransfer, ExportAndImportMoveMapsBetweenStores) {
  const RedisProcess redis;
  const TempDir files;
  const TestServer servers[] = {TestServer({"--store=dir:" + files / "first"}),
                                TestServer({StoreFlag(redis), kVolatile}),
                                TestServer({"--store=dir:" + files / "second"})};
  const MapEntries table = load::SyntheticRows(0, 20'000, 64);
  const Tensor words = Tensor::Vector<std::string_view>({"", "a", std::string(3 * kMiB, 'b')});
  const Tensor odd_key = Shaped<double>({1, 2}, {NAN, -0.0});
  const Client source = servers[0].Connect();
  ASSERT_OK(source.EmptyTensorMap("table", FloatRows(64)));
  ASSERT_OK(source.BatchInsert("table", table.keys, table.values));
  ASSERT_OK(source.EmptyTensorMap("words", MapSpec{{DType::kString}, {DType::kString}}));
  ASSERT_OK(source.BatchInsert("words", words, words));
  ASSERT_OK(source.EmptyTensorMap("untyped"));
  ASSERT_OK(source.TensorMapInsert("untyped", odd_key, words));
  ASSERT_OK(source.EmptyTensorMap("empty", FloatRows(1)));

  for (const int i : {1, 2}) {
    const Client client = servers[i].Connect();
    for (const MapInfo& info : Must(source.ListMaps())) {
      ASSERT_OK(Transfer(servers[i - 1].Connect(), client, info.name));
      EXPECT_EQ(Must(client.GetMap(info.name)).size, info.size);
    }
    ASSERT_OK(client.CopyMap("table", "copy"));
    EXPECT_EQ(Must(client.BatchLookup("copy", table.keys)).values, table.values);
    EXPECT_EQ(Must(client.BatchLookup("words", words)).values, words);
    EXPECT_EQ(Must(client.TensorMapLookup("untyped", odd_key)), words);
  }
}

// Calls a server from a thread of its own, over and over. UNAVAILABLE is the only failure that
// `call` may give, and it is counted.
class Traffic {
 public:
  explicit Traffic(std::function<absl::Status()> call)
      : thread_([this, call = std::move(call)](const std::stop_token& stop) {
          while (!stop.stop_requested() && !::testing::Test::HasFailure()) {
            const absl::Status status = call();
            EXPECT_TRUE(status.ok() || absl::IsUnavailable(status)) << status;
            ++(status.ok() ? successes_ : outages_);
            std::this_thread::sleep_for(std::chrono::milliseconds(5));
          }
        }) {}

  int outages() const { return outages_; }
  bool GoesOn() const {
    const int enough = successes_ + 3;
    return Eventually([&] { return successes_ >= enough || ::testing::Test::HasFailure(); });
  }

 private:
  std::atomic<int> successes_ = 0;
  std::atomic<int> outages_ = 0;
  std::jthread thread_;
};

bool HasOrphanRow(RedisCluster& cluster) {
  // The shard of the key "orphan" has the number 35.
  for (const RedisProcess& node : cluster.nodes()) {
    if (!node.running()) continue;
    for (const std::string& key : node.AskAll({"KEYS", "*:35:logged"})) {
      if (cluster.PrimaryOf(key).Ask({"HEXISTS", key, "korphan"}) == "1") return true;
    }
  }
  return false;
}

TEST(RedisDrill, TwoServersGiveNoWrongAnswerThroughAReshardAFailoverAndADeath) {
  constexpr int64_t kRows = 2000;
  RedisCluster cluster(1);
  // The catalogue's primary is the worst one to lose, and all that the first server is told of.
  RedisProcess& victim = cluster.PrimaryOf("tensorops:{catalog}");
  const TestServer first({StoreFlag(victim), kVolatile, "--redis-timeout=3"});
  TestServer second({StoreFlag(cluster.nodes().back()), kVolatile, "--redis-timeout=3"});
  const Client clients[] = {first.Connect(), second.Connect()};

  const MapEntries steady = load::SyntheticRows(0, kRows, 8);
  ASSERT_OK(clients[0].EmptyTensorMap("steady", FloatRows(8)));
  ASSERT_OK(clients[1].BatchInsert("steady", steady.keys, steady.values));
  ASSERT_OK(LoadTable(clients[0], "live", kRows, 2, 0));
  ASSERT_OK(clients[0].EmptyTensorMap("log", FloatRows(1)));

  // Without a default, a false miss is NOT_FOUND.
  const auto read = [&](const Client& client) {
    ASSIGN_OR_RETURN(const LookupResult rows, client.BatchLookup("steady", steady.keys));
    EXPECT_EQ(rows.values, steady.values);
    ASSIGN_OR_RETURN(const LookupResult live, client.BatchLookup("live", KeyRange(0, kRows)));
    EXPECT_TRUE(IsUniform(live.values));
    return absl::OkStatus();
  };
  float version = 0;
  const auto refresh = [&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    RETURN_IF_ERROR(LoadTable(clients[0], "live", kRows, 2, ++version).status());
    RETURN_IF_ERROR(LoadTable(clients[0], "next", kRows, 2, ++version).status());
    RETURN_IF_ERROR(clients[1].SwapMaps({{"next", "live"}}));
    ASSIGN_OR_RETURN(const LookupResult seen, clients[0].BatchLookup("live", KeyRange(0, 1)));
    EXPECT_EQ(seen.values.values<float>()[0], version);
    return absl::OkStatus();
  };
  int64_t next_key = 0;
  std::vector<int64_t> acknowledged;
  const auto write = [&] {
    const MapEntries rows = Filled(std::exchange(next_key, next_key + 8), 8, 1, 1);
    RETURN_IF_ERROR(clients[next_key / 8 % 2].BatchInsert("log", rows.keys, rows.values));
    for (const int64_t key : rows.keys.values<int64_t>()) acknowledged.push_back(key);
    return absl::OkStatus();
  };

  {
    const Traffic traffic[] = {Traffic([&] { return read(clients[0]); }), Traffic(write),
                               Traffic([&] { return read(clients[1]); }), Traffic(refresh)};
    for (const Traffic& each : traffic) ASSERT_TRUE(each.GoesOn());

    const RedisProcess& donor = cluster.PrimaryOf("{b}");  // In the lowest third of the slots.
    ASSERT_NE(&donor, &victim);
    cluster.Reshard(donor, victim, 600);  // Two or three shards of each map.
    for (const Traffic& each : traffic) ASSERT_TRUE(each.GoesOn());
    for (const Traffic& each : traffic) EXPECT_EQ(each.outages(), 0) << first.log();
    cluster.AwaitCalm();

    for (const RedisProcess& node : cluster.nodes()) {
      node.Ask({"CONFIG", "SET", "cluster-node-timeout", "2000"});
    }
    victim.Kill();
    for (const Traffic& each : traffic) ASSERT_TRUE(each.GoesOn()) << first.log() << second.log();
    for (const Traffic& each : traffic) EXPECT_GT(each.outages(), 0);
    EXPECT_NE(&cluster.PrimaryOf("tensorops:{catalog}"), &victim);
    for (const RedisProcess& node : cluster.nodes()) {
      if (node.running()) node.Ask({"CONFIG", "SET", "cluster-node-timeout", "15000"});
    }
  }

  const Traffic survivor([&] { return read(clients[0]); });
  ImportStream orphan = Must(clients[1].ImportMap({"orphan", MapSpec{{DType::kString}, {}}}));
  ASSERT_OK(orphan.Write({Tensor::Vector<std::string_view>({"orphan"}), Tensor::Vector({1.F})}));
  Await("the orphan's row", [&] { return HasOrphanRow(cluster); });
  second.Signal(SIGKILL);
  ASSERT_TRUE(survivor.GoesOn());

  EXPECT_OK(clients[0].BatchLookup("log", Vec(acknowledged)));
  EXPECT_THAT(clients[0].GetMap("orphan"), Fails(Reason::kMapAbsent, ""));
  for (const char* name : {"next", "log"}) ASSERT_OK(clients[0].DeleteMap(name));
  // What is left is the catalogue, the log, and the shards of two maps.
  EXPECT_TRUE(Eventually([&] { return cluster.CountKeys() == 2 + 2 * 64; })) << cluster.CountKeys();
  EXPECT_TRUE(survivor.GoesOn());
}

}  // namespace
}  // namespace tensorops
