#include <absl/time/clock.h>

#include <atomic>
#include <csignal>
#include <future>
#include <random>
#include <thread>

#include "core/maps/sweeper.h"
#include "tests/core/maps/test_store.h"

namespace tensorops {
namespace {

using namespace std::chrono_literals;

// `server_` mirrors the maps that start with m, and those of the pipeline p. `other_` mirrors none.
class Mirrors : public ::testing::Test {
 protected:
  static constexpr int64_t kRows = 200;
  static constexpr float kAbsent = -1;

  struct Seen {
    // Of each map in turn, a value for each key.
    std::vector<float> values;
    std::vector<uint64_t> positions;
    bool mirrored = false;
  };

  void SetUp() override {
    server_.redis = other_.redis = OptionsFor(redis_);
    // So only what a test does can make it fall back.
    server_.mirror = {{"m*", "p.*"}, 1h};
    ASSERT_OK(other_.Open());
    Load(other_, "m", 0);
  }

  static void Load(const TestStore& store, const std::string& name, float value,
                   int64_t rows = kRows) {
    Must(store.Import({name, FloatRows(2), true}, {Filled(0, rows, 2, value)}));
  }
  static absl::Status Fill(const TestStore& store, float value, int64_t rows = kRows) {
    return store.On("m", BatchInsert, Filled(0, rows, 2, value));
  }

  static absl::StatusOr<Seen> Read(MapReading& reading) {
    Seen seen;
    OpContext context;
    RETURN_IF_ERROR(reading.AwaitVersion(context));
    RETURN_IF_ERROR(reading.ReadWhole(context, [&] {
      seen.values.clear();
      for (const std::shared_ptr<Map>& map : reading.maps) {
        if (map == nullptr) return absl::NotFoundError("no such map");
        LookupCounts counts;
        ASSIGN_OR_RETURN(const LookupResult rows, BatchLookup(context, *map, KeyRange(0, kRows),
                                                              Tensor::Scalar(kAbsent), counts));
        const std::span<const float> values = rows.values.values<float>();
        seen.values.insert(seen.values.end(), values.begin(), values.end());
      }
      return absl::OkStatus();
    }));
    seen.positions = reading.positions;
    seen.mirrored = reading.in_memory();
    return seen;
  }
  absl::StatusOr<Seen> ReadNames(const std::vector<std::string>& names = {"m"}) const {
    return Read(*server_->ReadNames(names));
  }
  absl::StatusOr<Seen> ReadPublished() const {
    ASSIGN_OR_RETURN(const auto reading, server_->ReadVersion("p", 0));
    return Read(*reading);
  }

  void ExpectAll(float value, bool mirrored, const std::string& name = "m") const {
    const Seen seen = Must(ReadNames({name}));
    EXPECT_THAT(seen.values, ::testing::Each(value));
    EXPECT_EQ(seen.mirrored, mirrored);
  }
  void AwaitMirrorEqualToRedis(const std::vector<std::string>& names = {"m"}) const {
    Await("a mirror that is equal to Redis", [&] {
      const absl::StatusOr<Seen> ours = ReadNames(names);
      const absl::StatusOr<Seen> truth = Read(*other_->ReadNames(names));
      return ours.ok() && truth.ok() && ours->mirrored && ours->values == truth->values &&
             ours->positions == truth->positions;
    });
  }

  MirrorHealth health() const { return server_->mirror_health().value(); }
  size_t MapsThatAre(MirrorState state) const {
    return health().maps.at(static_cast<size_t>(state));
  }
  size_t Fallbacks(MirrorState cause) const {
    return health().fallbacks.at(static_cast<size_t>(cause));
  }

  // Redis goes on, but the server cannot read its log.
  void CutOffTheLog() const {
    redis_.Ask({"CONFIG", "RESETSTAT"});
    redis_.Ask({"ACL", "SETUSER", "default", "-xread"});
    Await("a refusal", [&] { return redis_.Says({"INFO", "errorstats"}, "NOPERM"); });
  }
  void RestoreTheLog() const { redis_.Ask({"ACL", "SETUSER", "default", "+@all"}); }

  RedisProcess redis_;
  TestStore other_;
  TestStore server_;
};

TEST_F(Mirrors, LookupsNeedNeitherRedisNorAThreadThatMayWait) {
  Load(other_, "plain", 5);
  ASSERT_OK(other_.Publish("p", {Must(other_.Stage(7))}));
  ASSERT_OK(server_.Open());
  EXPECT_EQ(MapsThatAre(MirrorState::kServing), 2);
  const auto in_memory = [&](const std::vector<std::string>& names) {
    return server_->ReadNames(names)->in_memory();
  };

  redis_.Signal(SIGSTOP);
  EXPECT_THAT(Must(ReadNames()).values, ::testing::Each(0));
  EXPECT_EQ(Must(ReadPublished()).values.front(), 7);
  EXPECT_TRUE(in_memory({"m"}));
  EXPECT_FALSE(in_memory({"plain"}));
  EXPECT_FALSE(in_memory({"m", "plain"}));
  EXPECT_FALSE(in_memory({"m.absent"}));
  EXPECT_FALSE(Must(server_->ReadVersion("p", 2))->in_memory());
  redis_.Signal(SIGCONT);

  ExpectAll(5, false, "plain");
  EXPECT_THAT(health().fallbacks, ::testing::ElementsAre(0, 0, 0, 0, 0, 1));
}

TEST_F(Mirrors, AServerReadsItsOwnWritesOfEveryKind) {
  Load(other_, "m.spare", 0);
  ASSERT_OK(server_.Open());
  std::mt19937 random(1);
  const std::vector<std::string> names = {"m", "m.spare"};
  size_t mirrored = 0;
  for (uint64_t step = 1; step <= 60; ++step) {
    const auto value = static_cast<float>(step);
    const auto first = static_cast<int64_t>(random() % kRows);
    const MapEntries rows = Filled(first, 30, 2, value);
    switch (random() % 9) {
      case 0:
        Load(server_, "m", value);
        break;
      case 1:
        ASSERT_OK(server_->Swap({}, std::vector<SwapPair>{{"m", "m.spare"}}, false));
        break;
      case 2:
        ASSERT_OK(server_.Publish("p", {Must(server_.Stage(value))}));
        EXPECT_EQ(Must(ReadPublished()).values.front(), value);
        break;
      case 3:
      case 4:
        ASSERT_OK(server_.On("m", BatchErase, rows.keys));
        break;
      case 5:
      case 6:
        ASSERT_OK(server_.Apply({{"m", 0, KeyRange(first / 2, 30), rows}}, {step}));
        break;
      default:
        ASSERT_OK(server_.On("m", BatchInsert, rows));
    }
    const Seen ours = Must(ReadNames(names));
    const Seen truth = Must(Read(*other_->ReadNames(names)));
    ASSERT_EQ(ours.values, truth.values) << step;
    ASSERT_EQ(ours.positions, truth.positions) << step;
    mirrored += ours.mirrored;
    if (!ours.mirrored) AwaitMirrorEqualToRedis(names);
  }
  EXPECT_GT(mirrored, 10);
  ASSERT_OK(server_->Delete({}, "m", 0));
  EXPECT_THAT(ReadNames(), Fails(absl::StatusCode::kNotFound, "no such map"));
  EXPECT_EQ(health().reloads, 0);
}

TEST_F(Mirrors, AWriteThatTheMirrorCannotGetSendsLookupsToRedis) {
  ASSERT_OK(server_.Open());
  CutOffTheLog();
  ASSERT_OK(Fill(other_, 1));
  ExpectAll(0, true);
  ASSERT_OK(Fill(server_, 2));
  ExpectAll(2, false);
  EXPECT_EQ(Fallbacks(MirrorState::kBehind), 1);
  RestoreTheLog();
  AwaitMirrorEqualToRedis();
  EXPECT_EQ(health().reloads, 0);
}

TEST_F(Mirrors, NoAnswerIsStalerThanAllowed) {
  server_.mirror.max_staleness = 300ms;
  ASSERT_OK(server_.Open());
  CutOffTheLog();
  ASSERT_OK(Fill(other_, 1));
  std::this_thread::sleep_for(300ms);
  ExpectAll(1, false);
  EXPECT_GE(health().lag, 300ms);
  RestoreTheLog();
  AwaitMirrorEqualToRedis();

  redis_.Kill();
  std::this_thread::sleep_for(300ms);
  EXPECT_THAT(ReadNames(), Fails(Reason::kStoreUnavailable, ""));
}

TEST_F(Mirrors, AStartWaitsUntilEachMapIsLoadedOrHasFallenBack) {
  {
    // A map joins the log only once a replica confirms writes.
    const RedisProcess replica(ReplicaOf(redis_));
    redis_.AwaitReplica();
    replica.Signal(SIGSTOP);
    std::future<absl::Status> opened = std::async([&] { return server_.Open(); });
    EXPECT_EQ(opened.wait_for(200ms), std::future_status::timeout);
    replica.Signal(SIGCONT);
    ASSERT_OK(opened.get());
    ExpectAll(0, true);
  }
  redis_.Ask({"ACL", "SETUSER", "default", "-hlen"});
  ASSERT_OK(server_.Open());
  EXPECT_EQ(MapsThatAre(MirrorState::kFailed), 1);
  ExpectAll(0, false);
  EXPECT_EQ(Fallbacks(MirrorState::kFailed), 1);
  RestoreTheLog();
  AwaitMirrorEqualToRedis();
}

TEST_F(Mirrors, AMapIsReadFromRedisWhileItLoads) {
  ASSERT_OK(server_.Open());
  float value = 0;
  Await("a lookup during a load", [&] {
    Load(server_, "m", ++value, 20'000);
    EXPECT_THAT(Must(ReadNames()).values, ::testing::Each(value));
    return Fallbacks(MirrorState::kLoading) != 0;
  });
  // These meet the load, or else the mirror.
  for (int i = 0; i < 20; ++i) ASSERT_OK(other_.On("m", BatchInsert, Filled(i, 1, 2, -5)));
  AwaitMirrorEqualToRedis();
}

TEST_F(Mirrors, AMapThatDoesNotFitFallsBackAndReturnsWhenItDoes) {
  constexpr int64_t kTooMany = 70'000;
  Load(other_, "m.large", 3, kTooMany);
  server_.redis->max_bytes = kMiB;
  ASSERT_OK(server_.Open());
  ExpectAll(3, false, "m.large");
  ExpectAll(0, true);
  EXPECT_EQ(Fallbacks(MirrorState::kTooLarge), 1);
  ASSERT_OK(other_->Delete({}, "m.large", 0));

  ASSERT_OK(Fill(server_, 1, kTooMany));
  ExpectAll(1, false);
  Await("the room", [&] { return MapsThatAre(MirrorState::kTooLarge) == 1; });
  ASSERT_OK(other_.On("m", BatchErase, KeyRange(10, kTooMany)));
  AwaitMirrorEqualToRedis();
  EXPECT_EQ(health().reloads, 1);
}

TEST_F(Mirrors, ATrimmedLogIsNoticed) {
  ASSERT_OK(server_.Open());
  for (const char* kept : {"1", "0"}) {
    CutOffTheLog();
    ASSERT_OK(other_.On("m", BatchInsert, Filled(0, 5, 2, kept[0])));
    ASSERT_OK(other_.On("m", BatchInsert, Filled(5, 5, 2, kept[0])));
    redis_.Ask({"XTRIM", "tensorops:{catalog}:log", "MAXLEN", kept});
    RestoreTheLog();
    AwaitMirrorEqualToRedis();
  }
  EXPECT_EQ(health().reloads, 2);
}

TEST_F(Mirrors, LostWritesAreNoticedEvenIfOthersTakeTheirNumbers) {
  ASSERT_OK(server_.Open());
  for (int later_writes = 0; later_writes < 3; ++later_writes) {
    const auto lose_writes = Checkpoint(redis_);
    ASSERT_OK(Fill(server_, 9));
    AwaitMirrorEqualToRedis();
    CutOffTheLog();
    lose_writes();
    for (int i = 0; i < later_writes; ++i) ASSERT_OK(Fill(other_, 1, 5));
    RestoreTheLog();
    AwaitMirrorEqualToRedis();
  }
  EXPECT_EQ(health().reloads, 3);
}

TEST_F(Mirrors, ARestartOfRedisIsNoticed) {
  redis_.Ask({"SAVE"});
  ASSERT_OK(server_.Open());
  ASSERT_OK(Fill(server_, 1));
  AwaitMirrorEqualToRedis();
  redis_.Kill();
  ExpectAll(1, true);
  redis_.Restart();
  AwaitMirrorEqualToRedis();
  ExpectAll(0, true);

  redis_.Ask({"FLUSHALL"});
  Await("the map's absence", [&] { return absl::IsNotFound(ReadNames().status()); });
  Load(other_, "m", 2);
  AwaitMirrorEqualToRedis();
}

TEST_F(Mirrors, NoReadMixesTheTwoSidesOfASwapAPublishOrAnApplyChanges) {
  const std::vector<std::string> live = {"m", "m.2"};
  for (const char* name : {"m.2", "m.spare", "m.spare2"}) Load(other_, name, 0);
  ASSERT_OK(other_.Publish("p", {Must(other_.Stage(0)), Must(other_.Stage(0))}));
  ASSERT_OK(server_.Open());
  std::atomic<size_t> mirrored = 0;
  const std::jthread reader([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      for (const absl::StatusOr<Seen>& seen : {ReadNames(live), ReadPublished()}) {
        ASSERT_OK(seen);
        const auto middle = seen->values.begin() + std::ssize(seen->values) / 2;
        ASSERT_TRUE(std::equal(seen->values.begin(), middle, middle));
        ASSERT_EQ(seen->positions[0], seen->positions[1]);
        mirrored += seen->mirrored;
      }
    }
  });
  std::mt19937 random(2);
  for (uint64_t step = 1; step <= 100; ++step) {
    const auto value = static_cast<float>(step);
    const MapEntries rows = Filled(0, kRows, 2, value);
    if (const auto kind = random() % 10; kind == 0) {
      ASSERT_OK(other_.Publish("p", {Must(other_.Stage(value)), Must(other_.Stage(value))}));
    } else if (kind < 5) {
      ASSERT_OK(other_->Swap({}, std::vector<SwapPair>{{"m", "m.spare"}, {"m.2", "m.spare2"}}, {}));
    } else {
      ASSERT_OK(other_.Apply({{"m", 0, rows.keys, rows}, {"m.2", 0, {}, rows}}, {step}));
    }
    // The server then meets many entries at once.
    if (step == 40) CutOffTheLog();
    if (step == 70) RestoreTheLog();
  }
  AwaitMirrorEqualToRedis(live);
  EXPECT_GT(mirrored, 0);
}

TEST_F(Mirrors, ACopyGivesBackTheMemoryOfItsExpiredRows) {
  ASSERT_OK(other_.Import({"m", FloatRows(2), true}, {}, {.time_to_live = absl::Milliseconds(1)}));
  ASSERT_OK(server_.Open());
  ASSERT_OK(Fill(other_, 1, 20'000));
  const std::string name = "m";
  const std::shared_ptr<Map> copy = server_->ReadNames({&name, 1})->maps.at(0);
  Await("the rows", [&] { return Must(copy->Describe({})).size == 20'000; });
  const size_t full = server_->bytes_in_use();
  absl::SleepFor(absl::Milliseconds(1));
  ExpectAll(kAbsent, true);

  const Sweeper sweeper(*server_.operator->());
  Await("the sweeps",
        [&] { return Must(copy->Describe({})).size == 0 && other_.Info("m").size == 0; });
  EXPECT_LT(server_->bytes_in_use(), full / 2);
}

}  // namespace
}  // namespace tensorops
