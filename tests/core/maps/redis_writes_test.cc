#include <atomic>
#include <random>
#include <thread>

#include "core/maps/redis/columns.h"
#include "tests/core/maps/redis_servers.h"

namespace tensorops {
namespace {

// Enough for three entries.
constexpr int64_t kLargeBatchRows = 2 * redis::kWindowRows + 1;

class RedisWrites : public RedisLog {
 protected:
  // Besides the catalogue and the log.
  void AllowOnly(const std::string& keys) const {
    redis_.Ask({"ACL", "SETUSER", "default", "resetkeys", "~tensorops:{catalog}*", "~" + keys});
  }
  void AllowAll() const { redis_.Ask({"ACL", "SETUSER", "default", "allkeys"}); }

  // Writes more than the log holds.
  void Flood() const {
    constexpr int64_t kWidth = kMiB / sizeof(float);
    ASSERT_OK(other_.Import({"wide", FloatRows(kWidth), true}));
    const MapEntries rows{Vec(std::vector<int64_t>(33)), Filled(0, 33, kWidth, 1).values};
    for (int era = 0; era < 3; ++era) ASSERT_OK(other_.On("wide", BatchInsert, rows));
  }
};

TEST_F(RedisWrites, ABatchThatFailsPartWayIsFinishedAndIsOneEntryForAFollower) {
  FollowedCopy copy;
  ASSERT_OK(copy.Load(other_, "a"));
  const MapEntries rows = Filled(0, kLargeBatchRows, 2, 1);
  AllowOnly("*:1?:logged");
  EXPECT_THAT(one_.On("a", BatchInsert, rows), Fails(Reason::kStoreUnavailable, "is in the log"));
  AllowAll();
  EXPECT_LT(Stored(a_).size(), kLargeBatchRows / 2);
  EXPECT_EQ(Must(other_.GetAll("a", rows.keys)).values, rows.values);

  ASSERT_OK(one_.On("a", BatchErase, KeyRange(1, kLargeBatchRows)));
  const redis::Follower::Updates updates = Must(FollowerOf(other_).Read({}, copy.lsn, {}));
  ASSERT_EQ(updates.entries.size(), 2);
  EXPECT_EQ(updates.entries[0].maps.at(0).inserts.values.cells().bytes(), rows.values.bytes());
  ASSERT_OK(copy.Follow(other_));
  EXPECT_TRUE(copy.cells == Stored(a_));
}

TEST_F(RedisWrites, ShardsThatAreOutOfReachFailNoLookupInTheOthers) {
  const size_t shard = redis::ShardOf(Tensor::Scalar<int64_t>(7).bytes());
  AllowOnly("none");
  ASSERT_FALSE(one_.On("a", BatchInsert, Filled(0, kLoggedRows, 2, 1)).ok());
  AllowOnly(redis::ShardKey(a_, shard).name);
  EXPECT_EQ(Must(other_.GetAll("a", KeyRange(7, 1))).values, Filled(7, 1, 2, 1).values);
}

TEST_F(RedisWrites, OneKeyTakesThreeCommands) {
  ASSERT_OK(one_.On("a", BatchInsert, Filled(0, 1, 2, 1)));
  redis_.Ask({"CONFIG", "RESETSTAT"});
  ASSERT_OK(one_.On("a", BatchInsert, Filled(0, 1, 2, 2)));
  // One of these is for the name, and the others are inside the script on the shard.
  EXPECT_TRUE(redis_.Says({"INFO", "commandstats"}, "cmdstat_hmget:calls=3,"));
  EXPECT_TRUE(redis_.Says({"INFO", "commandstats"}, "cmdstat_eval:calls=2,"));
}

TEST_F(RedisWrites, AHandleReadsStringsAsOfItsMomentWhateverIsWrittenLater) {
  using Text = std::string_view;
  ASSERT_OK(one_.Import({"m", MapSpec{{DType::kInt64}, {DType::kString}}}));
  std::mt19937 random(3);
  std::vector<std::string> model(200, "absent");
  std::vector<std::pair<std::shared_ptr<Map>, std::vector<std::string>>> moments;
  for (int step = 0; step < 20; ++step) {
    const std::string name = "m";
    const auto reading = one_->ReadNames({&name, 1});
    ASSERT_OK(reading->ReadWhole({}, [] { return absl::OkStatus(); }));
    moments.emplace_back(reading->maps[0], model);
    std::vector<int64_t> keys(1 + random() % 150);
    for (int64_t& key : keys) key = static_cast<int64_t>(random() % model.size());
    const bool erase = random() % 3 == 0;
    std::vector<std::string> values;
    for (const int64_t key : keys) {
      values.push_back(erase ? "absent" : std::string(random() % 4, static_cast<char>(random())));
      model[static_cast<size_t>(key)] = values.back();
    }
    const Tensor texts = Vec(std::vector<Text>(values.begin(), values.end()));
    ASSERT_OK(erase ? other_.On("m", BatchErase, Vec(keys)).status()
                    : other_.On("m", BatchInsert, MapEntries{Vec(keys), texts}));
  }
  for (const auto& [map, rows] : moments) {
    OpContext context;
    LookupCounts counts;
    const Tensor absent = Tensor::Scalar(Text("absent"));
    EXPECT_EQ(Must(BatchLookup(context, *map, KeyRange(0, 200), absent, counts)).values,
              Vec(std::vector<Text>(rows.begin(), rows.end())));
  }
}

TEST_F(RedisWrites, PastTheLogsReachAReadIsRepeatedAndAnExportInPlaceFails) {
  one_.redis->max_bytes = 10'000;
  ASSERT_OK(one_.Open());
  const auto cursor = Must(Must(one_->Open({}, "a"))->Scan({}));
  const MapEntries rows = Filled(0, kLoggedRows, 2, 1);
  const std::string name = "a";
  const auto reading = one_->ReadNames({&name, 1});
  int tries = 0;
  ASSERT_OK(reading->ReadWhole({}, [&] {
    if (++tries == 1) {
      RETURN_IF_ERROR(other_.On("a", BatchInsert, rows));
      Flood();
    }
    OpContext context;
    LookupCounts counts;
    ASSIGN_OR_RETURN(const LookupResult found,
                     BatchLookup(context, *reading->maps[0], rows.keys, {}, counts));
    EXPECT_EQ(found.values, rows.values);
    return absl::OkStatus();
  }));
  EXPECT_EQ(tries, 2);
  EXPECT_THAT(cursor->Next({}, kMiB, MapCursor::Parts::kKeysAndValues),
              Fails(absl::StatusCode::kAborted, "than its log holds"));
}

TEST_F(RedisWrites, PastWritesGiveWayToNewOnesInASmallRedis) {
  ASSERT_OK(one_.Import({"m", FloatRows(1024)}));
  redis_.Ask({"CONFIG", "SET", "maxmemory", "6mb"});
  for (int step = 0; step < 50; ++step) {
    ASSERT_OK(one_.On("m", BatchInsert, Filled(0, 64, 1024, static_cast<float>(step))));
  }
  EXPECT_OK(one_.Import({"more", FloatRows(1024)}, {Filled(0, 500, 1024, 1)}));
}

TEST_F(RedisWrites, AMapUnderItsOldKeysIsWrittenWholeThoughItsUpgradeWasCutShort) {
  for (size_t shard = 0; shard < redis::kShardCount; ++shard) {
    const std::string key = redis::ShardKey(a_, shard).name;
    if (shard % 3 == 0) continue;
    redis_.Ask({"HDEL", key, "n", "u", "e"});
    redis_.Ask({"RENAME", key, redis::OldShardKey(a_, shard).name});
  }
  EXPECT_EQ(Must(one_.On("a", BatchErase, KeyRange(100, 1000))), kLoggedRows - 100);
  EXPECT_EQ(Must(other_->List({})).at(0).size, 100);
  EXPECT_EQ(Must(other_.GetAll("a", KeyRange(0, 100))).values, Filled(0, 100, 2, 0).values);
}

TEST_F(RedisWrites, ABackupFinishesThoughEveryMapItFindsIsSoonReplaced) {
  ASSERT_OK(one_.On("a", BatchInsert, Filled(0, 1, 2, 1)));
  std::atomic<int> published = 0;
  const std::jthread publisher([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); ++published) {
      const uint64_t id = Must(other_.Stage(static_cast<float>(published + 1)));
      EXPECT_OK(other_.Publish("p", {id}, "steps", true, 2));
    }
  });
  Await("a publish", [&] { return published != 0; });
  for (int backup = 0; backup < 3; ++backup) {
    const StoreSnapshot snapshot = Must(one_->ScanAll({}));
    for (const PipelineVersion& version : snapshot.pipelines->at("p").versions) {
      const TestStore::Cells cells = TestStore::ReadAll(*snapshot.maps.at(version.maps[0].name));
      ASSERT_EQ(cells.size(), 10);
      EXPECT_EQ(LoadUnaligned<float>(cells.begin()->second.data()), version.number);
    }
  }
}

TEST_F(RedisClusterLog, ANodeAtMaxmemoryRefusesInsertsWholeButTakesErases) {
  const RedisProcess& log_node = cluster_.PrimaryOf(redis::LogKey().name);
  const RedisProcess& small = *nodes_[&log_node == nodes_[0] ? 1 : 0];
  const auto used = [&] {
    const std::string info = small.Ask({"INFO", "memory"});
    return std::stoul(info.substr(info.find("used_memory:") + std::strlen("used_memory:")));
  };
  for (const char* policy : {"noeviction", "volatile-lru"}) {
    ASSERT_OK(one_.Import({policy, FloatRows(256)}));
    const size_t limit = used() + kMiB;
    small.Ask({"CONFIG", "SET", "maxmemory", std::to_string(limit), "maxmemory-policy", policy});
    ASSERT_OK(one_.Open());
    absl::Status status;
    int64_t rows = 0;
    for (; rows < 20'000 && status.ok(); rows += status.ok() ? 200 : 0) {
      status = one_.On(policy, BatchInsert, Filled(rows, 200, 256, 1));
    }
    EXPECT_THAT(status, Fails(Reason::kStoreFull, small.address()));
    EXPECT_LT(used(), limit + 512 * kKiB);
    EXPECT_GT(rows, 0);
    small.Ask({"CONFIG", "SET", "maxmemory", "1"});
    EXPECT_THAT(other_.Apply({{policy, 0, {}, Filled(rows, 200, 256, 1)}}),
                Fails(Reason::kStoreFull, small.address()));
    EXPECT_EQ(Must(one_.On(policy, BatchErase, KeyRange(0, 40'000))), rows);
    small.Ask({"CONFIG", "SET", "maxmemory", "0", "maxmemory-policy", "noeviction"});
  }
}

}  // namespace
}  // namespace tensorops
