#include "core/maps/changes.h"

#include <atomic>
#include <random>
#include <thread>

#include "core/maps/disk/database.h"
#include "core/maps/disk/records.h"
#include "core/maps/disk/salvage.h"
#include "tests/core/maps/faulty_disk.h"
#include "tests/core/maps/test_store.h"

namespace tensorops {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

constexpr int64_t kChangedRows = 300;

// Sets every row of each map to `position`. Erasing them first makes a part of it easy to see.
std::vector<MapChange> StepTo(uint64_t position, const std::vector<std::string>& names) {
  std::vector<MapChange> changes;
  changes.reserve(names.size());
  for (const std::string& name : names) {
    changes.push_back({name, 0, KeyRange(0, kChangedRows),
                       Filled(0, kChangedRows, 2, static_cast<float>(position))});
  }
  return changes;
}

// The value that fills the map, or -1 if there is not one.
float StepOf(const Map& map) {
  OpContext context;
  LookupCounts counts;
  const auto found = BatchLookup(context, map, KeyRange(0, kChangedRows), {}, counts);
  return found.ok() && IsUniform(found->values) ? found->values.values<float>()[0] : -1;
}

void ImportSteps(const TestStore& store, const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    Must(store.Import({name, FloatRows(2)}, {Filled(0, kChangedRows, 2, 0)}));
  }
}

class Changes : public EveryStore {
 protected:
  void SetUp() override {
    EveryStore::SetUp();
    ImportSteps(store_, names_);
  }

  std::vector<uint64_t> Positions() const {
    std::vector<uint64_t> positions;
    for (const MapInfo& info : Must(store_->List({}))) positions.push_back(info.position);
    return positions;
  }
  // `between` is called after the first map of each try.
  absl::StatusOr<std::vector<float>> ReadSteps(
      MapReading& reading, const std::function<void()>& between = [] {}) const {
    std::vector<float> steps;
    RETURN_IF_ERROR(reading.ReadWhole({}, [&] {
      steps.clear();
      for (const std::shared_ptr<Map>& map : reading.maps) {
        steps.push_back(StepOf(*map));
        if (steps.size() == 1) between();
      }
      return absl::OkStatus();
    }));
    return steps;
  }

  const std::vector<std::string> names_ = {"a", "b", "c"};
};

TEST_P(Changes, EraseFirstThenInsertAndStoreThePosition) {
  ASSERT_OK(store_.Apply({{"a", 0, KeyRange(2, 1'000), Filled(3, 1, 2, 7)},
                          {"b", store_.Info("b").map_id, {}, Filled(kChangedRows, 1, 2, 8)},
                          {"c"}},
                         {UINT64_MAX}));
  for (int start = 0; start < 2; ++start, Restart()) {
    EXPECT_EQ(Must(store_.GetAll("a", KeyRange(1, 4), Tensor::Scalar(-1.0f))).values,
              Shaped<float>({4, 2}, {0, 0, -1, -1, 7, 7, -1, -1}));
    EXPECT_EQ(store_.Info("a").size, 3);
    EXPECT_EQ(store_.Info("b").size, kChangedRows + 1);
    EXPECT_EQ(store_.Info("c").size, kChangedRows);
    EXPECT_THAT(Positions(), Each(UINT64_MAX));
  }
}

TEST_P(Changes, ARefusedCallChangesNothing) {
  ASSERT_OK(store_.Import({"untyped"}));
  ASSERT_OK(store_.Apply({{"b"}}, {5}));
  const auto before = store_.Everything();
  const auto with = [&](const MapChange& last, const StreamPlace& stream = {9}) {
    return store_.Apply({StepTo(9, {"a"}).front(), last}, stream);
  };
  EXPECT_THAT(with({"b"}, {5}), Fails(Reason::kPositionMismatch, "\"b\" is at position 5"));
  EXPECT_THAT(with({"b"}, {4}), Fails(Reason::kPositionMismatch, "not beyond"));
  EXPECT_THAT(with({"b"}, {6, 5}), Fails(Reason::kPositionMismatch, "\"a\" is at position 0"));
  EXPECT_THAT(with({"b"}, {6, 0}), Fails(Reason::kPositionMismatch, "0 was expected"));
  EXPECT_THAT(with({"b"}, {0, 0}), Fails(Reason::kPositionMismatch, "0 was expected"));
  EXPECT_THAT(with({"b", 1}), Fails(Reason::kMapIdMismatch, "\"b\""));
  EXPECT_THAT(with({"absent"}), Fails(Reason::kMapAbsent, "\"absent\""));
  EXPECT_THAT(with({"untyped"}), Fails(Reason::kMapUntyped, "\"untyped\""));
  EXPECT_THAT(with({"a"}), IsInvalid("changes[1].map_name is \"a\" again"));
  EXPECT_THAT(with({""}), IsInvalid("changes[1].map_name"));
  EXPECT_THAT(with({"b", 0, Tensor::Scalar(1.5f)}), IsInvalid("erase_keys"));
  EXPECT_THAT(with({"b", 0, {}, Filled(0, 1, 3, 1)}), IsInvalid("changes[1]"));
  EXPECT_THAT(with({"b", 0, KeyRange(0, kMostChangedKeys - 2 * kChangedRows + 1)}),
              Fails(Reason::kTooLarge, "262144 keys"));
  EXPECT_THAT(store_.Apply({}), IsInvalid("empty"));
  EXPECT_THAT(store_.Apply(std::vector<MapChange>(kMostChangedMaps + 1)),
              Fails(Reason::kTooLarge, "1024"));
  Restart();
  EXPECT_TRUE(store_.Everything() == before);
}

TEST_P(Changes, APositionFollowsTheContentsAndOtherWritesLeaveIt) {
  const MapInfo imported =
      Must(store_.Import({.map_name = "d", .spec = FloatRows(2), .digest = "x", .position = 40}));
  EXPECT_EQ(imported.position, 40);
  ASSERT_OK(store_.Apply(StepTo(7, {"a", "b"}), {7, 0}));
  ASSERT_OK(store_.Apply(StepTo(8, {"a"}), {0, 7}));
  ASSERT_OK(store_.On("a", BatchInsert, Filled(0, 5, 2, 1)));
  ASSERT_OK(store_.Import({"b", FloatRows(2), true}));
  ASSERT_OK(store_->Swap({}, std::vector<SwapPair>{{"c", "d"}}, false));
  Restart();
  EXPECT_THAT(Positions(), ElementsAre(7, 0, 40, 0));
  EXPECT_EQ(Must(Must(store_->Open({}, "c"))->Scan({}))->info().position, 40);
  EXPECT_EQ(store_.Info("c").digest, "x");
  ASSERT_OK(store_.Apply({{"c", 0, {}, Filled(0, 1, 2, 1)}}, {41, 40}));
  for (int start = 0; start < 2; ++start, Restart()) EXPECT_EQ(store_.Info("c").digest, "");
}

TEST_P(Changes, RowsThatWereEncodedForASwappedMapAreRefused) {
  const RowChanges stale{"a", Must(store_->Open({}, "a"))};
  ASSERT_OK(store_->Swap({}, std::vector<SwapPair>{{"a", "b"}}, false));
  EXPECT_THAT(store_->ApplyChanges({}, {&stale, 1}, {1}), Fails(Reason::kMapIdMismatch, "\"a\""));
  EXPECT_THAT(Positions(), Each(0));
}

// Redis still has the rows from before the change. A local store runs the read again.
TEST_P(Changes, AReadThatAChangeOverlapsIsOfOneMoment) {
  std::vector<uint64_t> ids;
  ids.reserve(names_.size());
  for (const std::string& name : names_) ids.push_back(store_.Info(name).map_id);
  ASSERT_OK(store_.Publish("p", ids));
  uint64_t position = 0;
  for (const bool by_name : {true, false}) {
    const auto opened = by_name ? store_->ReadNames(names_) : Must(store_->ReadVersion("p", 0));
    MapReading& reading = *opened;
    int tries = 0;
    ++position;
    const std::vector<float> steps = Must(ReadSteps(reading, [&] {
      if (++tries == 1) {
        ASSERT_OK(store_.Apply(StepTo(position, names_), {position}));
      }
    }));
    const uint64_t seen = store_->remote() ? position - 1 : position;
    EXPECT_EQ(tries, store_->remote() ? 1 : 2);
    EXPECT_THAT(steps, Each(static_cast<float>(seen)));
    EXPECT_THAT(reading.positions, ElementsAre(seen, seen, seen));
  }
}

TEST_P(Changes, AReadDoesNotMixASwappedOutMapWithALaterChange) {
  ImportSteps(store_, {"next"});
  int tries = 0;
  const std::vector<float> steps = Must(ReadSteps(*store_->ReadNames(names_), [&] {
    if (++tries != 1) return;
    ASSERT_OK(store_->Swap({}, std::vector<SwapPair>{{"next", "a"}}, false));
    ASSERT_OK(store_.Apply(StepTo(1, names_), {1}));
  }));
  EXPECT_THAT(steps, Each(store_->remote() ? 0 : 1));
}

// Writers name the maps in different orders, and race for each position.
TEST_P(Changes, ReadersAndSnapshotsNeverSeeAMixAndEachPositionIsTakenOnce) {
  const uint64_t last = store_->remote() ? 20 : 150;
  std::atomic<uint64_t> applied = 0;
  std::atomic<int> writing = 3;
  std::vector<std::jthread> threads;
  std::vector<std::string> names = names_;
  for (int writer = 0; writer < 3; ++writer) {
    std::rotate(names.begin(), names.begin() + 1, names.end());
    threads.emplace_back([&, names] {
      for (uint64_t at = 0; at < last && !HasFailure(); at = store_.Info("a").position) {
        const absl::Status status = store_.Apply(StepTo(at + 1, names), {at + 1, at});
        if (status.ok()) {
          ++applied;
        } else {
          EXPECT_THAT(status, Fails(Reason::kPositionMismatch, ""));
        }
        EXPECT_OK(store_.On(names[0], BatchInsert, Filled(-1, 1, 2, 0)));
      }
      --writing;
    });
  }
  const auto expect_whole = [&](const std::vector<float>& steps, uint64_t position) {
    EXPECT_THAT(steps, Each(static_cast<float>(position)));
  };
  threads.emplace_back([&] {
    while (writing != 0) {
      const auto reading = store_->ReadNames(names_);
      const absl::StatusOr<std::vector<float>> steps = ReadSteps(*reading);
      ASSERT_OK(steps);
      for (const uint64_t position : reading->positions) expect_whole(*steps, position);
    }
  });
  while (writing != 0) {
    const absl::StatusOr<StoreSnapshot> snapshot = store_->ScanAll({});
    ASSERT_OK(snapshot);
    std::vector<float> steps;
    for (const auto& [name, cursor] : snapshot->maps) {
      TestStore::Cells cells = TestStore::ReadAll(*cursor);
      cells.erase(std::string(8, '\xff'));
      EXPECT_EQ(cells.size(), kChangedRows);
      for (const auto& [key, value] : cells) steps.push_back(LoadUnaligned<float>(value.data()));
    }
    for (const auto& [name, cursor] : snapshot->maps) expect_whole(steps, cursor->info().position);
  }
  threads.clear();
  EXPECT_EQ(applied, last);
  Restart();
  EXPECT_THAT(Positions(), Each(last));
}

TEST_P(Changes, ASnapshotHasThePipelinesAndOutlastsLaterChanges) {
  ASSERT_OK(store_.Apply(StepTo(1, names_), {1}));
  ASSERT_OK(store_.Publish("p", {store_.Info("a").map_id}));
  ASSERT_OK(store_.Stage(1));
  const auto before = store_.Everything();
  const StoreSnapshot snapshot = Must(store_->ScanAll({}));
  ASSERT_OK(store_.Apply(StepTo(2, names_), {2}));
  ASSERT_OK(store_.Unpublish("p", 0));
  ASSERT_OK(store_->Delete({}, "b", 0));
  EXPECT_EQ(snapshot.pipelines->at("p").active, 1);
  ASSERT_EQ(snapshot.maps.size(), 3);
  for (const auto& [name, cursor] : snapshot.maps) {
    EXPECT_EQ(cursor->info().position, 1);
    EXPECT_TRUE(TestStore::ReadAll(*cursor) == before.at({name, cursor->record().id}));
  }
}

TEST_P(Changes, MatchAModelWithStringsAndRepeatedKeys) {
  using Text = std::string_view;
  const MapSpec spec{{DType::kString}, {DType::kString}};
  std::map<std::string, TestStore::Cells> model = {{"x", {}}, {"y", {}}};
  for (const auto& [name, rows] : model) ASSERT_OK(store_.Import({name, spec}));
  std::mt19937 random(1);
  const auto draw = [&](size_t count) {
    std::vector<std::string> texts(count);
    for (std::string& text : texts) {
      const size_t number = random() % 700;
      text = std::string(number % 40, 'k') + std::to_string(number);
    }
    return texts;
  };
  const auto tensor = [](const std::vector<std::string>& texts) {
    return Vec(std::vector<Text>(texts.begin(), texts.end()));
  };
  for (uint64_t position = 1; position <= 30; ++position) {
    std::vector<MapChange> changes;
    for (auto& [name, rows] : model) {
      const auto erases = draw(random() % 3 * 300);
      const auto keys = draw(random() % 3 * 300);
      const auto values = draw(keys.size());
      for (const std::string& key : erases) rows.erase(key);
      for (size_t i = 0; i < keys.size(); ++i) rows[keys[i]] = values[i];
      changes.push_back({name, 0, tensor(erases), MapEntries{tensor(keys), tensor(values)}});
    }
    ASSERT_OK(store_.Apply(changes, {position, position - 1}));
    if (position % 10 == 0) Restart();
    for (const auto& [name, rows] : model) {
      ASSERT_TRUE(TestStore::ReadAll(*Must(Must(store_->Open({}, name))->Scan({}))) == rows);
    }
  }
}

// An int64 value stands for a write time.
TEST_P(Changes, ASweepErasesWhatIsOldAPieceAtATimeAndSparesWhatIsOverwritten) {
  constexpr int64_t kRows = 2'000;
  const Tensor keys = KeyRange(0, kRows);
  ASSERT_OK(store_.Import({"m", MapSpec{{DType::kInt64}, {DType::kInt64}}}, {{keys, keys}}));
  const std::shared_ptr<Map> map = Must(store_->Open({}, "m"));
  const int64_t bytes = store_.Info("m").bytes;
  const std::jthread overwriter([&] {
    for (int64_t key = 0; key < 100; ++key) {
      EXPECT_OK(store_.Put("m", Tensor::Scalar(key), Tensor::Scalar(kRows)));
    }
  });
  Swept swept;
  int calls = 0;
  for (; !swept.pass_ended; ++calls) swept = Must(map->Sweep({}, kRows - 11, 100));
  EXPECT_GT(calls, 5);
  EXPECT_EQ(swept.oldest_kept, kRows - 10);
  ASSERT_TRUE(Soon([&] { return store_.Info("m").size == 110; }));
  EXPECT_EQ(Must(store_.GetAll("m", KeyRange(0, 100))).values,
            Vec(std::vector<int64_t>(100, kRows)));
  EXPECT_LT(store_.Info("m").bytes, bytes);
}

RUN_ON_EVERY_STORE(Changes);

TEST(LocalChanges, MemoryForEveryMapIsFoundBeforeAnyChanges) {
  const TempDir directory;
  TestStore store;
  store.disk.path = directory.path();
  store.options.max_bytes = kMiB;
  ASSERT_OK(store.Open());
  ImportSteps(store, {"a", "b"});
  const auto before = store.Everything();
  const size_t used = store->bytes_in_use();
  const auto grow = [](const std::string& name) {
    return MapChange{name, 0, {}, Filled(0, 16'000, 2, 1)};
  };
  EXPECT_THAT(store.Apply({grow("a"), grow("b")}, {1}),
              Fails(Reason::kStoreFull, "--max-map-bytes"));
  EXPECT_EQ(store->bytes_in_use(), used);
  ASSERT_OK(store.Open());
  EXPECT_TRUE(store.Everything() == before);
  EXPECT_OK(store.Apply({grow("b")}, {1}));
}

TEST(LocalChanges, APositionOutlastsTheLogThatHadIt) {
  const TempDir directory;
  TestStore store;
  store.disk.path = directory.path();
  store.options.checkpoint_slack_bytes = 0;
  ASSERT_OK(store.Open());
  ImportSteps(store, {"a"});
  ASSERT_OK(store.Apply(StepTo(6, {"a"}), {6}));
  const std::string first_snapshot = fmt::format("bases/{}-0.sst", store.Info("a").map_id);
  ASSERT_TRUE(Soon([&] { return !std::filesystem::exists(directory / first_snapshot); }));
  ASSERT_OK(store.Open());
  EXPECT_EQ(store.Info("a").position, 6);
}

// A second try holds changes off, but a change that waits for it holds up no other reader.
TEST(LocalChanges, ASlowReaderIsNotStarvedAndStopsNoOther) {
  TestStore store;
  ASSERT_OK(store.Open());
  const std::vector<std::string> names = {"a", "b"};
  ImportSteps(store, names);
  std::jthread writer;
  const auto slow = store->ReadNames(names);
  int tries = 0;
  ASSERT_OK(slow->ReadWhole({}, [&] {
    if (++tries == 1) return store.Apply(StepTo(1, names), {1});
    writer = std::jthread([&] { EXPECT_OK(store.Apply(StepTo(2, names), {2})); });
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    const auto quick = store->ReadNames(names);
    return quick->ReadWhole({}, [&] {
      EXPECT_EQ(StepOf(*quick->maps[1]), 1);
      return absl::OkStatus();
    });
  }));
  EXPECT_THAT(slow->positions, ElementsAre(1, 1));
  writer.join();
  EXPECT_EQ(store.Info("b").position, 2);
}

class SalvagedChanges : public ::testing::Test {
 protected:
  // Step n changes row n of "a" and "b". All of "c" is changed alone.
  void SetUp() override {
    store_.disk.path = directory_ / "store";
    ASSERT_OK(store_.Open());
    for (const char* name : {"a", "b", "c"}) ASSERT_OK(store_.Import({name, FloatRows(2)}));
    for (int64_t step = 1; step <= 4; ++step) {
      const MapEntries row = Filled(step, 1, 2, 1);
      const auto position = static_cast<uint64_t>(step);
      ASSERT_OK(store_.Apply({{"a", 0, {}, row}, {"b", 0, {}, row}}, {position}));
      ASSERT_OK(store_.Apply({{"c", 0, {}, row}}, {position}));
    }
    id_of_a_ = store_.Info("a").map_id;
    store_.Close();
  }

  void LoseWriteOfA(uint64_t number) const {
    const auto database = Must(disk::OpenForWriting(directory_ / "store/db", {}, nullptr));
    ASSERT_TRUE(database->Delete({}, disk::MakeKey(disk::kLogPrefix, {id_of_a_, number})).ok());
  }
  SalvageReport Save() {
    SalvageReport report = Must(Salvage(directory_ / "store", directory_ / "saved"));
    store_.disk.path = directory_ / "saved";
    EXPECT_OK(store_.Open());
    return report;
  }
  void ExpectMap(const std::string& name, uint64_t position, const Tensor& found) const {
    EXPECT_EQ(store_.Info(name).position, position) << name;
    EXPECT_EQ(Must(store_.GetAll(name, KeyRange(1, 4), Tensor::Scalar(0.0f))).found, found) << name;
  }

  TempDir directory_;
  TestStore store_;
  uint64_t id_of_a_ = 0;
};

TEST_F(SalvagedChanges, KeepTheirPositions) {
  EXPECT_TRUE(Save().whole());
  for (const char* name : {"a", "b", "c"})
    ExpectMap(name, 4, Tensor::Vector({true, true, true, true}));
}

TEST_F(SalvagedChanges, AreLeftOutOfEveryMapIfOnePartIsLostAndCanBeSentAgain) {
  LoseWriteOfA(1);
  const SalvageReport report = Save();
  EXPECT_THAT(report.maps.at(1).losses, ElementsAre(::testing::HasSubstr("write 1, since another"),
                                                    ::testing::HasSubstr("back from 4 to 1")));
  for (const char* name : {"a", "b"}) ExpectMap(name, 1, Tensor::Vector({true, false, true, true}));
  ExpectMap("c", 4, Tensor::Vector({true, true, true, true}));
}

TEST_F(SalvagedChanges, AreLeftOutIfTheLostPartLeftNoGap) {
  LoseWriteOfA(3);
  EXPECT_FALSE(Save().whole());
  for (const char* name : {"a", "b"}) ExpectMap(name, 3, Tensor::Vector({true, true, true, false}));
}

}  // namespace
}  // namespace tensorops
