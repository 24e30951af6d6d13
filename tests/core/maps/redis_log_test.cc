#include <atomic>
#include <random>
#include <thread>

#include "tests/core/maps/redis_servers.h"

namespace tensorops {
namespace {

using namespace std::chrono_literals;
using redis::Entry;
using redis::Follower;
using redis::Lsn;

TEST_F(RedisLog, BeginsAtTheFirstWrite) {
  EXPECT_THAT(Send(one_, {{"a"}}, {2, 1}), Fails(Reason::kPositionMismatch, ""));
  EXPECT_EQ(Must(FollowerOf(one_).Read({}, {}, 1ms)).view->maps.size(), 2);
  ASSERT_OK(one_->ScanAll({}));
  EXPECT_EQ(redis_.Ask({"DBSIZE"}), "129");
  EXPECT_EQ(Must(other_.On("a", BatchErase, KeyRange(0, 100))), 100);
  EXPECT_EQ(redis_.Ask({"XLEN", redis::LogKey().name}), "1");
}

TEST_F(RedisLog, AQuietReadTakesOneCommandForAllItsNames) {
  ASSERT_OK(Advance(one_, 1));
  const std::vector<std::string> names = {"a", "b"};
  const auto reading = one_->ReadNames(names);
  redis_.Ask({"CONFIG", "RESETSTAT"});
  ASSERT_OK(reading->ReadWhole({}, [&] {
    OpContext context;
    LookupCounts counts;
    return BatchLookup(context, *reading->maps[0], KeyRange(1, 1), {}, counts).status();
  }));
  EXPECT_FALSE(redis_.Says({"INFO", "commandstats"}, "cmdstat_eval"));
  // The other is for the shard.
  EXPECT_TRUE(redis_.Says({"INFO", "commandstats"}, "cmdstat_hmget:calls=2,"));
}

TEST_F(RedisLog, WhatADeadWriterLeftIsFinishedByAReaderAWriterOrTheRoutine) {
  int64_t position = 1;
  ASSERT_OK(Advance(one_, position));
  for (const std::string& shards :
       {std::string("none"), fmt::format("*:{}:*", a_), std::string("*:1?:logged")}) {
    DieDuring(++position, shards);
    ExpectBothAt(other_, position);
    EXPECT_THAT(Advance(other_, position), Fails(Reason::kPositionMismatch, ""));

    DieDuring(++position, shards);
    ASSERT_OK(Advance(other_, ++position));
    EXPECT_EQ(Stored(a_).size(), kLoggedRows);
    EXPECT_TRUE(Stored(a_) == Stored(b_));
  }
  DieDuring(++position, fmt::format("*:{}:*", a_));
  EXPECT_FALSE(Stored(a_) == Stored(b_));
  other_.redis->lease = 100ms;
  ASSERT_OK(other_.Open());
  Await("the routine", [&] { return Stored(a_) == Stored(b_); });
  ExpectBothAt(other_, position);
}

TEST_F(RedisLog, IsBoundedButKeepsWhatIsUnapplied) {
  ASSERT_OK(Advance(one_, 1));
  const auto lose_writes = Checkpoint(redis_, fmt::format("*:{}:*", b_));
  FollowedCopy copy;
  ASSERT_OK(copy.Load(other_, "a"));
  DieDuring(2, "none");
  constexpr int64_t kWidth = kMiB / sizeof(float);
  ASSERT_OK(one_.Import({"wide", FloatRows(kWidth)}));
  const std::vector<MapChange> change = {{"wide", 0, {}, Filled(0, 7, kWidth, 1)}};
  for (int i = 0; i < 16; ++i) ASSERT_OK(Send(one_, change));
  EXPECT_EQ(redis_.Ask({"XLEN", redis::LogKey().name}), "6");
  EXPECT_TRUE(Stored(a_).begin()->second == Filled(0, 1, 2, 2).values.bytes());
  ExpectBothAt(other_, 2);
  EXPECT_TRUE(absl::IsAborted(copy.Follow(other_)));

  lose_writes();
  EXPECT_THAT(other_.GetAll("b", KeyRange(2, 100)),
              Fails(Reason::kStoreUnavailable, "imported again"));
  for (int i = 0; i < 5; ++i) ASSERT_OK(Send(one_, change));
  EXPECT_OK(other_.Import({"b", FloatRows(2), true}));
}

TEST_F(RedisLog, AnIdleLogEmptiesAndADeletedMapLeavesNothing) {
  one_.redis->lease = 50ms;
  ASSERT_OK(one_.Open());
  ASSERT_OK(Advance(one_, 1));
  // Its import left it a long lease.
  redis_.Ask({"HDEL", redis::CatalogKey().name, fmt::format("lease:{}", a_)});
  ASSERT_OK(one_->Delete({}, "a", 0));
  Await("trimming", [&] { return redis_.Ask({"XLEN", redis::LogKey().name}) == "0"; });
  Await("reclaiming", [&] { return Field(fmt::format("state:{}", a_)).empty(); });
  EXPECT_EQ(redis_.Ask({"DBSIZE"}), "66");
  EXPECT_OK(Send(other_, {{"b"}}, {2, 1}));
}

TEST_F(RedisLog, AFullRedisRefusesInsertsWholeButFinishesWhatIsInTheLog) {
  ASSERT_OK(Advance(one_, 1));
  DieDuring(2, "none");
  redis_.Ask({"CONFIG", "SET", "maxmemory", "1"});
  EXPECT_THAT(Advance(one_, 3), Fails(Reason::kStoreFull, "maxmemory"));
  ExpectBothAt(other_, 2);
  EXPECT_EQ(Must(one_.On("a", BatchErase, KeyRange(0, 10))), 8);
  EXPECT_OK(one_->Delete({}, "b", 0));
}

TEST_F(RedisLog, AFollowerGetsChangesOfNamesInTheSameOrderAndKnowsItsOwn) {
  FollowedCopy copy;
  ASSERT_OK(copy.Load(one_, "a"));
  const redis::Clock::time_point start = redis::Clock::now();
  Follower::Updates updates = Must(FollowerOf(one_).Read({}, copy.lsn, 1ms));
  EXPECT_TRUE(updates.entries.empty() && !updates.view && updates.lsn == copy.lsn &&
              updates.as_of > start);

  ASSERT_OK(other_.On("a", BatchInsert, Filled(0, 1, 2, 1)));
  ASSERT_OK(other_->Swap({}, std::vector<SwapPair>{{"a", "b"}}, false));
  ASSERT_OK(other_.Publish("p", {a_}));
  updates = Must(FollowerOf(one_).Read({}, copy.lsn, 1h));
  std::vector<Entry::Kind> kinds;
  kinds.reserve(updates.entries.size());
  for (const Entry& entry : updates.entries) kinds.push_back(entry.kind);
  EXPECT_EQ(kinds,
            std::vector({Entry::Kind::kWrite, Entry::Kind::kCatalog, Entry::Kind::kCatalog}));
  EXPECT_EQ(updates.view->maps.at("b").id, a_);
  EXPECT_EQ(updates.view->pipelines->at("p").active, 1);
  EXPECT_EQ(updates.lsn, FollowerOf(other_).last_written().lsn);
}

TEST_F(RedisLog, AFollowerNoticesEveryWayOfLosingHistory) {
  ASSERT_OK(one_.On("a", BatchInsert, Filled(0, kLoggedRows, 2, 7)));
  FollowedCopy copy;
  const auto expect_void = [&] {
    EXPECT_TRUE(absl::IsAborted(copy.Follow(other_)));
    ASSERT_OK(copy.Load(other_, "a"));
    EXPECT_TRUE(copy.cells == Stored(a_));
    EXPECT_OK(copy.Follow(other_));
  };
  ASSERT_OK(copy.Load(other_, "a"));

  // With no entry after the loss, one that takes the lost one's number, and one more.
  for (int entries = 0; entries < 3; ++entries) {
    const auto lose_writes = Checkpoint(redis_);
    ASSERT_OK(one_.On("a", BatchInsert, Filled(0, 1, 2, -1)));
    ASSERT_OK(copy.Follow(other_));
    lose_writes();
    for (int i = 0; i < entries; ++i) ASSERT_OK(one_.On("a", BatchInsert, Filled(1, 1, 2, 5)));
    expect_void();
  }
  redis_.Ask({"FLUSHALL"});
  EXPECT_TRUE(absl::IsAborted(copy.Follow(other_)));
}

TEST_F(RedisLog, ABackupIsOfOneMomentThoughWritesGoOn) {
  std::atomic<bool> done = false;
  std::atomic<int> steps = 0;
  const std::jthread writer([&] {
    for (float step = 1; !done; ++step, ++steps) {
      for (const char* name : {"a", "b"})
        EXPECT_OK(other_.On(name, BatchInsert, Filled(0, 1, 2, step)));
    }
  });
  Await("a write", [&] { return steps != 0; });
  for (int i = 0; i < 3; ++i) {
    const absl::StatusOr<StoreSnapshot> snapshot = one_->ScanAll({});
    EXPECT_OK(snapshot);
    if (!snapshot.ok()) break;
    const auto step_of = [&](const char* name) {
      return LoadUnaligned<float>(
          TestStore::ReadAll(*snapshot->maps.at(name)).begin()->second.data());
    };
    EXPECT_THAT(step_of("a") - step_of("b"), ::testing::AnyOf(0, 1));
  }
  done = true;
}

TEST_F(RedisLog, OneServerAtATimeSweepsAMap) {
  const Tensor keys = KeyRange(0, 1000);
  ASSERT_OK(one_.Import({"m", MapSpec{{DType::kInt64}, {DType::kInt64}}}, {{keys, keys}}));
  const std::shared_ptr<Map> map = Must(one_->Open({}, "m"));
  size_t erased = Must(map->Sweep({}, 899, 100)).erased;
  const Swept idle = Must(Must(other_->Open({}, "m"))->Sweep({}, 899, 100));
  EXPECT_TRUE(idle.pass_ended && idle.erased == 0 && !idle.oldest_kept);
  ASSERT_OK(Send(other_, {{"m"}}));
  const Swept rest = Must(map->Sweep({}, 899, 10'000));
  EXPECT_TRUE(rest.pass_ended);
  EXPECT_EQ(erased + rest.erased, 900);
  EXPECT_EQ(rest.oldest_kept, 900);
}

// Its last entry is on the shards of one of its two maps.
TEST(RedisLayout, OpensTheLogOfVersion2) {
  const TempDir files;
  std::filesystem::copy(TENSOROPS_FIXTURES "/redis-layout-2.rdb", files / "dump.rdb");
  const RedisProcess redis({"--dir", files.path()});
  TestStore store;
  store.redis = OptionsFor(redis);
  ASSERT_OK(store.Open());
  for (const char* name : {"half", "bfloat16"}) {
    EXPECT_EQ(Must(store.GetAll(name, KeyRange(1, 3), Tensor::Scalar(0.F))).values,
              Shaped<float>({3, 4}, {0, 0, 0, 0, 2, 2, 2, 2, 0, 0, 0, 0}));
    EXPECT_EQ(store.Info(name).position, 41);
    EXPECT_EQ(store.Info(name).size, 3);
  }
  EXPECT_OK(Send(store, {{"half"}, {"bfloat16"}}, {42, 41}));
  ASSERT_OK(store.On("half", BatchInsert, Filled(100, 200, 4, 1)));
  EXPECT_EQ(Must(store.On("half", BatchErase, KeyRange(100, 50))), 50);
  EXPECT_EQ(store.Info("half").size, 153);
}

// Both maps were imported with ones. The last entry, which is on no shard, sets rows 1 to 3 to two.
TEST(RedisLayout, OpensMapsThatFollowedTheLogFromTheirImport) {
  const TempDir files;
  std::filesystem::copy(TENSOROPS_FIXTURES "/redis-layout-2-batches.rdb", files / "dump.rdb");
  const RedisProcess redis({"--dir", files.path()});
  TestStore store;
  store.redis = OptionsFor(redis);
  ASSERT_OK(store.Open());
  EXPECT_EQ(Must(store.GetAll("unwritten", KeyRange(0, 3))).values, Filled(0, 3, 2, 1).values);
  EXPECT_EQ(Must(store.GetAll("written", KeyRange(0, 4))).values,
            Shaped<float>({4, 2}, {1, 1, 2, 2, 2, 2, 2, 2}));
  EXPECT_EQ(Must(store.On("unwritten", BatchErase, KeyRange(1, 5))), 2);
}

TEST_F(RedisClusterLog, ANodeThatLosesWritesLeavesNoMapHalfChanged) {
  int64_t position = 1;
  ASSERT_OK(Advance(one_, position));
  for (const RedisProcess* node : nodes_) {
    const bool has_log = node == &cluster_.PrimaryOf(redis::LogKey().name);
    for (const bool write_first : {false, true}) {
      const auto lose_writes = Checkpoint(*node);
      ASSERT_OK(Advance(one_, position + 1));
      ASSERT_OK(one_.On("a", BatchInsert, Filled(position + 2, 9, 2, -1)));
      ASSERT_OK(Advance(one_, position + 2));
      lose_writes();
      if (!has_log) position += 2;
      if (write_first) {
        ASSERT_OK(Advance(other_, ++position));
      }
      ExpectBothAt(other_, position);
      // Readers see past entries that the log has lost. Writers and the routine undo them.
      TestStore with_routine;
      if (has_log && !write_first) {
        with_routine.redis = OptionsFor(*node);
        with_routine.redis->lease = 1s;
        ASSERT_OK(with_routine.Open());
      }
      Await("a repair", [&] { return StoredCells(nodes_, a_) == StoredCells(nodes_, b_); });
    }
  }
}

TEST_F(RedisClusterLog, TheLogItselfMayBeLost) {
  const auto lose_writes = Checkpoint(cluster_.PrimaryOf(redis::LogKey().name));
  ASSERT_OK(Advance(one_, 1));
  lose_writes();
  ExpectBothAt(other_, 0);
}

// The order in the log is the model.
TEST_F(RedisClusterLog, RacingWritesEndAsTheLogSaysThroughAReshard) {
  std::atomic<bool> done = false;
  std::atomic<size_t> erased = 0;
  std::atomic<int> writes = 0;
  FollowedCopy first;
  ASSERT_OK(first.Load(one_, "a"));
  std::vector<std::jthread> writers;
  writers.reserve(4);
  for (unsigned seed = 0; seed < 4; ++seed) {
    writers.emplace_back([&, seed] {
      const TestStore& store = seed % 2 == 0 ? one_ : other_;
      std::mt19937 random(seed);
      const auto rows = [&] {
        const auto first = static_cast<int64_t>(random() % 300);
        const auto count = static_cast<int64_t>(1 + random() % 40);
        return Filled(first, count, 2, static_cast<float>(random()));
      };
      for (; !done; ++writes, std::this_thread::sleep_for(5ms)) {
        EXPECT_OK(Send(store, {{"a", 0, rows().keys, rows()}, {"b", 0, rows().keys, rows()}}));
        EXPECT_OK(store.On(seed < 2 ? "a" : "b", BatchInsert, rows()));
        const absl::StatusOr<int64_t> count = store.On("a", BatchErase, rows().keys);
        EXPECT_OK(count);
        erased += static_cast<size_t>(count.value_or(0));
      }
    });
  }
  FollowedCopy late;
  EXPECT_OK(late.Load(other_, "b"));
  for (const std::string& key : {redis::LogKey().name, redis::ShardKey(a_, 0).name}) {
    const RedisProcess& from = cluster_.PrimaryOf(key);
    const RedisProcess& to = *nodes_[&from == nodes_[0] ? 1 : 0];
    const std::string slot = from.Ask({"CLUSTER", "KEYSLOT", key});
    const std::string to_id = to.Ask({"CLUSTER", "MYID"});
    to.Ask({"CLUSTER", "SETSLOT", slot, "IMPORTING", from.Ask({"CLUSTER", "MYID"})});
    from.Ask({"CLUSTER", "SETSLOT", slot, "MIGRATING", to_id});
    for (const std::string& each : from.AskAll({"CLUSTER", "GETKEYSINSLOT", slot, "10"})) {
      from.Ask({"MIGRATE", "127.0.0.1", std::to_string(to.port()), each, "0", "30000"});
      std::this_thread::sleep_for(30ms);
    }
    EXPECT_OK(first.Follow(one_));
    for (const RedisProcess* node : {&to, &from})
      node->Ask({"CLUSTER", "SETSLOT", slot, "NODE", to_id});
    cluster_.AwaitCalm();
  }
  const int enough = writes + 40;
  Await("more writes", [&] { return writes > enough; });
  done = true;
  writers.clear();
  for (FollowedCopy* copy : {&first, &late}) {
    ASSERT_OK(copy->Follow(other_));
    EXPECT_TRUE(copy->cells == StoredCells(nodes_, copy->id));
  }
  EXPECT_EQ(erased, first.plainly_erased);
}

}  // namespace
}  // namespace tensorops
