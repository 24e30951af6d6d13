#include "core/maps/version_maps.h"

#include <random>
#include <set>
#include <thread>

#include "tests/core/maps/test_store.h"

namespace tensorops {
namespace {

// Each publish has the sources as its maps m0, m1 and so on, and gives their ids.
absl::StatusOr<std::vector<uint64_t>> PublishFrom(const TestStore& store, const std::string& name,
                                                  std::vector<MapSource> sources) {
  for (size_t i = 0; i < sources.size(); ++i) sources[i].alias = fmt::format("m{}", i);
  NewVersion request{name, {0, NewId(), std::make_shared<PipelineDefinition>("steps")}, true, 16};
  std::vector<uint64_t> copies;
  ASSIGN_OR_RETURN(request.version.maps, PrepareBindings({}, *store.operator->(), sources, copies));
  RETURN_IF_ERROR(store->Change(
      {}, [&](CatalogContents& catalog) { return AddVersion(request, catalog).status(); }));
  std::vector<uint64_t> ids;
  ids.reserve(request.version.maps.size());
  for (const MapBinding& map : request.version.maps) ids.push_back(map.id);
  return ids;
}

MapSource TableFrom(uint64_t id) { return {"", id, "digest"}; }

TestStore::Cells CellsOfMap(const TestStore& store, uint64_t id) {
  return TestStore::ReadAll(*Must(Must(store->OpenByIds({}, {&id, 1})).at(0)->Scan({})));
}

class VersionMaps : public EveryStore {
 protected:
  float First(const std::string& name) const {
    return Must(store_.Get(name, Tensor::Scalar<int64_t>(0))).values<float>()[0];
  }
};

TEST_P(VersionMaps, EqualTablesAreSeparateMapsThatOutlastTheirSource) {
  const uint64_t staged = Must(store_.Stage(1, "digest"));
  EXPECT_EQ(Must(PublishFrom(store_, "p", {TableFrom(staged), TableFrom(staged)}))[0], staged);
  ASSERT_OK(PublishFrom(store_, "p", {TableFrom(staged)}));
  ASSERT_OK(PublishFrom(store_, "q", {TableFrom(staged)}));
  ASSERT_OK(store_.On("p.1.m0", BatchInsert, Filled(0, 1, 2, 2)));
  ASSERT_OK(store_.On("p.2.m0", BatchInsert, Filled(0, 1, 2, 3)));
  for (int start = 0; start < 2; ++start, Restart()) {
    EXPECT_THAT((std::vector{First("p.1.m0"), First("p.1.m1"), First("p.2.m0"), First("q.1.m0")}),
                ::testing::ElementsAre(2, 1, 3, 1));
  }
  EXPECT_THAT(DescribeSharedTables(*Must(store_->Pipelines({}))), ::testing::IsEmpty());
  ASSERT_OK(store_.Unpublish("p", 0));
  Restart();
  EXPECT_EQ(First("q.1.m0"), 1);
  EXPECT_EQ(store_.Info("q.1.m0").size, 10);
  EXPECT_EQ(store_.Info("q.1.m0").digest, "digest");
}

TEST_P(VersionMaps, ACopyKeepsItsSourcesSpecOptionsAndPosition) {
  const MapSpec spec{{DType::kString}, {DType::kFloat, {2}}};
  const std::string long_key(100, 'k');
  const MapEntries entries{Vec<std::string_view>({"a", long_key}), Filled(0, 2, 2, 4).values};
  const MapOptions options{RowEncoding::kHalf, absl::Hours(1000)};
  const MapInfo source = Must(store_.Import(
      {.map_name = "m", .spec = spec, .digest = "digest", .position = 41}, {entries}, options));
  const uint64_t copy = Must(PublishFrom(store_, "p", {TableFrom(source.map_id)}))[0];
  const TestStore::Cells cells = CellsOfMap(store_, source.map_id);
  ASSERT_OK(store_->Delete({}, "m", 0));
  for (int start = 0; start < 2; ++start, Restart()) {
    const MapInfo info = store_.Info("p.1.m0");
    EXPECT_TRUE(info.spec == spec && info.options == options);
    EXPECT_EQ(info.position, 41);
    EXPECT_EQ(CellsOfMap(store_, copy), cells);
    EXPECT_EQ(Must(store_.GetAll("p.1.m0", entries.keys)).values, entries.values);
  }
}

TEST_P(VersionMaps, AMapThatIsBoundExplicitlyStaysShared) {
  const uint64_t named =
      Must(store_.Import({.map_name = "m0", .spec = FloatRows(2), .digest = "digest"})).map_id;
  const uint64_t staged = Must(store_.Stage(1, "digest"));
  const auto ids = Must(PublishFrom(store_, "p", {{}, TableFrom(staged), {"", staged, ""}}));
  EXPECT_THAT(ids, ::testing::ElementsAre(named, ::testing::Ne(staged), staged));
  EXPECT_THAT(Must(PublishFrom(store_, "q", {{"", staged, ""}, {"", named}})),
              ::testing::ElementsAre(staged, named));
  EXPECT_THAT(DescribeSharedTables(*Must(store_->Pipelines({}))),
              ::testing::ElementsAre(::testing::HasSubstr("m2 of p version 1, m0 of q version 1")));
}

TEST_P(VersionMaps, APublisherThatGivesOnlyIdsGetsSeparateMapsToo) {
  const uint64_t staged = Must(store_.Stage(1, "digest"));
  const auto first = Must(PublishFrom(store_, "p", {{"", staged}, {"", staged}}));
  const auto second = Must(PublishFrom(store_, "p", {{"", staged}}));
  EXPECT_EQ((std::set{first[0], first[1], second[0]}).size(), 3);
  // No digest leads to a map that has been written to, so it was chosen for itself.
  ASSERT_OK(store_.On("p.1.m0", BatchInsert, Filled(0, 1, 2, 2)));
  EXPECT_EQ(Must(PublishFrom(store_, "p", {{"", staged}}))[0], staged);
}

TEST_P(VersionMaps, ASourceWithoutTheDigestIsRefused) {
  const auto refused = Fails(Reason::kMapAbsent, "import its table again");
  EXPECT_THAT(PublishFrom(store_, "p", {TableFrom(Must(store_.Stage(1, "other")))}), refused);
  const uint64_t id = Must(store_.Stage(1, "digest"));
  ASSERT_OK(PublishFrom(store_, "p", {TableFrom(id)}));
  ASSERT_OK(store_.On("p.1.m0", BatchErase, KeyRange(3, 1)));
  EXPECT_THAT(PublishFrom(store_, "p", {TableFrom(id)}), refused);
  EXPECT_THAT(store_->StageCopy({}, id + 1, "digest"), refused);
}

TEST_P(VersionMaps, TwoPublishersCannotBothTakeOneStagedTable) {
  const uint64_t staged = Must(store_.Stage(1, "digest"));
  NewVersion late{"q", {0, NewId(), std::make_shared<PipelineDefinition>("steps")}};
  std::vector<uint64_t> copies;
  late.version.maps =
      Must(PrepareBindings({}, *store_.operator->(), std::vector{TableFrom(staged)}, copies));
  ASSERT_OK(PublishFrom(store_, "p", {TableFrom(staged)}));
  EXPECT_THAT(store_->Change(
                  {}, [&](CatalogContents& catalog) { return AddVersion(late, catalog).status(); }),
              Fails(Reason::kMapAbsent, "no map with the id"));
}

TEST_P(VersionMaps, ACopyThatRacesAWriteIsExactOrRefused) {
  std::mt19937 random(1);
  for (int round = 0; round < 8; ++round) {
    const ImportHeader header{
        .map_name = "m", .spec = FloatRows(2), .replace = true, .digest = "digest"};
    const uint64_t id = Must(store_.Import(header, {Filled(0, 500, 2, 1)})).map_id;
    const TestStore::Cells imported = CellsOfMap(store_, id);
    const std::chrono::microseconds delay(random() % (200U << round));
    const std::jthread writer([&] {
      std::this_thread::sleep_for(delay);
      EXPECT_OK(store_.On("m", BatchInsert, Filled(0, 500, 2, 2)));
    });
    const absl::StatusOr<uint64_t> copy = store_->StageCopy({}, id, "digest");
    if (copy.ok()) {
      EXPECT_TRUE(CellsOfMap(store_, *copy) == imported);
    } else {
      EXPECT_THAT(copy, Fails(Reason::kMapAbsent, "digest"));
    }
  }
}

RUN_ON_EVERY_STORE(VersionMaps);

// Tables of several pages, in a directory.
class SharedPages : public ::testing::Test {
 protected:
  static constexpr int64_t kWidth = 4096;
  static constexpr int64_t kRowsPerPage = 127;
  static constexpr int64_t kRows = 4 * kRowsPerPage - 20;

  // Publishes one table `count` times, in a store of `pages` pages and a little more.
  void PublishEqualTables(size_t count, size_t pages) {
    store_.disk.path = directory_.path();
    store_.options.max_bytes = pages * 2 * kMiB + 512 * kKiB;
    ASSERT_OK(store_.Open());
    const ImportHeader header{
        .map_name = "", .spec = FloatRows(kWidth), .staged = true, .digest = "digest"};
    const uint64_t id = Must(store_.Import(header, {Filled(0, kRows, kWidth, 1)})).map_id;
    ASSERT_OK(PublishFrom(store_, "p", std::vector(count, TableFrom(id))));
  }
  size_t PagesInUse() const { return store_->bytes_in_use() / (2 * kMiB); }
  absl::Status Write(const std::string& name, int64_t key, float value = 2) const {
    return store_.On(name, BatchInsert, Filled(key, 1, kWidth, value));
  }

  TempDir directory_;
  TestStore store_;
};

TEST_F(SharedPages, AreCountedOnceAlsoAfterARestart) {
  PublishEqualTables(3, 6);
  EXPECT_EQ(PagesInUse(), 4);
  ASSERT_OK(Write("p.1.m0", 0));
  ASSERT_OK(Write("p.1.m0", 1));
  EXPECT_EQ(PagesInUse(), 5);
  const auto before = store_.Everything();
  ASSERT_OK(store_.Open());
  EXPECT_EQ(PagesInUse(), 5);
  EXPECT_TRUE(store_.Everything() == before);
  ASSERT_OK(store_.Unpublish("p", 0));
  EXPECT_EQ(store_->bytes_in_use(), 0);
}

TEST_F(SharedPages, AreCopiedOnlyWithinTheLimit) {
  PublishEqualTables(2, 5);
  const auto full = Fails(Reason::kStoreFull, "--max-map-bytes");
  // The last row would move to the first page, so two pages change.
  EXPECT_THAT(store_.On("p.1.m0", BatchErase, KeyRange(0, 1)), full);
  EXPECT_THAT(store_.Apply({{"p.1.m0", 0, KeyRange(0, 1)}}), full);
  ASSERT_OK(Write("p.1.m0", 0));
  EXPECT_THAT(Write("p.1.m0", kRowsPerPage), full);
  EXPECT_THAT(Write("p.1.m1", kRows), full);
  // The other map is now that page's only holder.
  EXPECT_OK(Write("p.1.m1", 0));
  EXPECT_EQ(PagesInUse(), 5);
}

TEST_F(SharedPages, AnEqualDigestAloneSharesNothingAtARestart) {
  store_.disk.path = directory_.path();
  ASSERT_OK(store_.Open());
  ASSERT_OK(store_.Publish("p", {Must(store_.Stage(1, "v1")), Must(store_.Stage(2, "v1"))}));
  const auto before = store_.Everything();
  ASSERT_OK(store_.Open());
  EXPECT_TRUE(store_.Everything() == before);
}

TEST_F(SharedPages, RandomWritesChangeOnlyTheirOwnMap) {
  PublishEqualTables(3, 100);
  std::vector<std::map<int64_t, float>> models(3);
  for (auto& model : models) {
    for (int64_t key = 0; key < kRows; ++key) model[key] = 1;
  }
  std::mt19937 random(1);
  for (int step = 1; step <= 45; ++step) {
    const size_t which = random() % models.size();
    const std::string name = fmt::format("p.1.m{}", which);
    const auto key = static_cast<int64_t>(random() % (kRows + 40));
    if (random() % 2 == 0) {
      ASSERT_OK(Write(name, key, static_cast<float>(step)));
      models[which][key] = static_cast<float>(step);
    } else {
      ASSERT_OK(store_.On(name, BatchErase, KeyRange(key, 40)));
      models[which].erase(models[which].lower_bound(key), models[which].lower_bound(key + 40));
    }
    if (step % 15 == 3) {
      ASSERT_OK(store_.Open());
    }
    for (size_t i = 0; step % 5 == 0 && i < models.size(); ++i) {
      std::map<int64_t, float> seen;
      const uint64_t id = store_.Info(fmt::format("p.1.m{}", i)).map_id;
      for (const auto& [cell, value] : CellsOfMap(store_, id)) {
        seen[LoadUnaligned<int64_t>(cell.data())] = LoadUnaligned<float>(value.data());
      }
      ASSERT_EQ(seen, models[i]) << "map " << i << " at step " << step;
    }
  }
  ASSERT_OK(store_.Unpublish("p", 0));
  EXPECT_EQ(store_->bytes_in_use(), 0);
}

}  // namespace
}  // namespace tensorops
