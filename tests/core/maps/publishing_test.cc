#include <nlohmann/json.hpp>
#include <random>
#include <set>

#include "tests/core/maps/faulty_disk.h"
#include "tests/core/maps/test_store.h"

namespace tensorops {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using Code = absl::StatusCode;

class Publishing : public EveryStore {
 protected:
  std::vector<std::string> MapNames() const {
    std::vector<std::string> names;
    for (const MapInfo& info : Must(store_->List({}))) names.push_back(info.name);
    return names;
  }
  std::vector<int64_t> Numbers(const std::string& name) const {
    std::vector<int64_t> numbers;
    const auto pipelines = Must(store_->Pipelines({}));
    for (const PipelineVersion& one : pipelines->at(name).versions) numbers.push_back(one.number);
    return numbers;
  }
  void PublishEach(std::initializer_list<bool> activated, size_t limit = 16) const {
    for (const bool activate : activated) ASSERT_OK(store_.Publish("p", {}, "a", activate, limit));
  }
  absl::StatusOr<int64_t> RollBack(int64_t expected = 0) const {
    absl::StatusOr<int64_t> number;
    RETURN_IF_ERROR(store_->Change({}, [&](CatalogContents& catalog) {
      return (number = RollBackVersion("p", expected, catalog)).status();
    }));
    return number;
  }
  std::vector<int64_t> Prune(size_t keep) const {
    absl::StatusOr<std::vector<int64_t>> deleted;
    EXPECT_OK(store_->Change({}, [&](CatalogContents& catalog) {
      return (deleted = PruneVersions("p", keep, catalog)).status();
    }));
    return Must(deleted);
  }
  bool Exists(uint64_t id) const { return Must(store_->OpenByIds({}, {&id, 1}))[0] != nullptr; }
  // The first element of the version's first map.
  float ValueOf(const MapReading& opened) const {
    OpContext context;
    LookupCounts counts;
    return Must(LookupOne(context, *opened.maps.at(0), Tensor::Scalar<int64_t>(0), {}, counts))
        .values<float>()[0];
  }
  float ValueOf(int64_t number) const { return ValueOf(*Must(store_.OpenVersion("p", number))); }
};

TEST_P(Publishing, VersionsKeepTheirMapsThroughRollbacksAndRestarts) {
  const uint64_t first = Must(store_.Stage(1));
  EXPECT_THAT(MapNames(), IsEmpty());
  EXPECT_EQ(Must(store_.Publish("p", {first}, std::string("\0\xff", 2), false)).number, 1);
  EXPECT_THAT(store_.OpenVersion("p", 0), Fails(Code::kNotFound, "no active version"));
  EXPECT_EQ(Must(store_.Publish("p", {Must(store_.Stage(2)), first})).number, 2);
  Restart();
  EXPECT_THAT(MapNames(), ElementsAre("p.1.m0", "p.2.m0"));
  EXPECT_EQ(ValueOf(0), 2);
  EXPECT_EQ(ValueOf(1), 1);
  EXPECT_EQ(Must(store_.OpenVersion("p", 1))->version->definition->bytes(),
            std::string("\0\xff", 2));

  EXPECT_THAT(store_.Activate("p", 1, 1), Fails(Code::kAborted, "version 2 active"));
  EXPECT_THAT(store_.Activate("p", 3), Fails(Code::kNotFound, "no version 3"));
  EXPECT_THAT(store_.Activate("q", 1), Fails(Code::kNotFound, "no pipeline"));
  ASSERT_OK(store_.On("p.1.m0", BatchInsert, Filled(0, 1, 2, 5)));
  ASSERT_OK(store_.Activate("p", 1, 2));
  Restart();
  EXPECT_EQ(ValueOf(0), 5);
}

TEST_P(Publishing, AStagedMapGoesWithItsLastVersionAndNoOtherMapDoes) {
  const uint64_t own = Must(store_.Import({"own", FloatRows(2)})).map_id;
  const uint64_t shared = Must(store_.Stage(1));
  ASSERT_OK(store_.Publish("p", {shared, own, Must(store_.Stage(2)), shared}));
  ASSERT_OK(store_.Publish("p", {shared}));
  ASSERT_OK(store_.Publish("q", {shared}));
  Restart();
  EXPECT_THAT(store_.Unpublish("p", 2), Fails(Code::kFailedPrecondition, "is active"));
  ASSERT_OK(store_.Unpublish("p", 1));
  EXPECT_THAT(MapNames(), ElementsAre("own", "p.1.m0"));
  ASSERT_OK(store_.Unpublish("p", 0));
  EXPECT_THAT(store_.Unpublish("p", 0), Fails(Code::kNotFound, ""));
  EXPECT_THAT(MapNames(), ElementsAre("own", "p.1.m0"));
  const auto in_use = Must(store_.OpenVersion("q", 0));
  ASSERT_OK(store_.Unpublish("q", 0));
  EXPECT_THAT(MapNames(), ElementsAre("own"));
  EXPECT_EQ(ValueOf(*in_use), 1);
}

TEST_P(Publishing, ANumberIsNeverUsedTwice) {
  EXPECT_EQ(Must(store_.Publish("p", {}, "steps", true, 9, 7)).number, 7);
  ASSERT_OK(store_.Unpublish("p", 0));
  Restart();
  EXPECT_THAT(store_.Publish("p", {}, "steps", true, 9, 7),
              Fails(Code::kAlreadyExists, "version 7"));
  EXPECT_EQ(Must(store_.Publish("p", {})).number, 8);
  ASSERT_OK(store_.Publish("p", {}, "steps", true, 9, INT64_MAX));
  EXPECT_THAT(store_.Publish("p", {}), Fails(Code::kAlreadyExists, "higher number"));
}

TEST_P(Publishing, AtTheLimitTheOldestGoesButNeverTheActiveOne) {
  const auto publish = [&](bool activate, size_t limit) {
    return store_.Publish("p", {Must(store_.Stage(1))}, "steps", activate, limit);
  };
  ASSERT_OK(publish(true, 3));
  for (int i = 0; i < 3; ++i) ASSERT_OK(publish(false, 3));
  EXPECT_THAT(Numbers("p"), ElementsAre(1, 3, 4));
  // The one that was active stays for a rollback.
  EXPECT_THAT(Must(publish(true, 2)).dropped, ElementsAre(3, 4));
  EXPECT_THAT(publish(false, 1), Fails(Reason::kStoreFull, "--max-pipeline-versions"));
  EXPECT_THAT(MapNames(), ElementsAre("p.1.m0", "p.5.m0"));
  ASSERT_OK(publish(true, 1));
  EXPECT_THAT(MapNames(), ElementsAre("p.6.m0"));
}

TEST_P(Publishing, AtTheLimitTheRollbackTargetAndNewerVersionsOutlastTheOthers) {
  PublishEach({true, false, true, true}, 3);
  EXPECT_THAT(Numbers("p"), ElementsAre(1, 3, 4));
  PublishEach({false, false}, 4);
  EXPECT_THAT(Numbers("p"), ElementsAre(3, 4, 5, 6));
  PublishEach({false}, 3);
  EXPECT_THAT(Numbers("p"), ElementsAre(3, 4, 7));
}

TEST_P(Publishing, RollbacksRetraceTheActivations) {
  PublishEach({true, false, true, true, true});
  ASSERT_OK(store_.Activate("p", 3));
  ASSERT_OK(store_.Activate("p", 3));
  ASSERT_OK(store_.Unpublish("p", 4));
  EXPECT_THAT(RollBack(5), Fails(Code::kAborted, "version 3 active"));
  Restart();
  EXPECT_EQ(Must(RollBack(3)), 5);
  // A version that was rolled back from is not returned to.
  PublishEach({true});
  EXPECT_EQ(Must(RollBack()), 5);
  Restart();
  EXPECT_EQ(Must(RollBack()), 1);
  EXPECT_THAT(RollBack(), Fails(Code::kFailedPrecondition, "[1, 2, 3, 5, 6]"));
  ASSERT_OK(store_.Unpublish("p", 0));
  EXPECT_THAT(RollBack(), Fails(Code::kNotFound, "no pipeline"));
}

TEST_P(Publishing, PruningKeepsWhatRollbacksReachAndTheNewestCanaries) {
  PublishEach({true, true, false, true, false, false, false});
  Restart();
  EXPECT_THAT(Prune(SIZE_MAX), IsEmpty());
  EXPECT_THAT(Prune(2), ElementsAre(1, 3, 5));
  EXPECT_EQ(Must(RollBack()), 2);
  EXPECT_THAT(Prune(0), ElementsAre(4, 6, 7));
  EXPECT_THAT(Numbers("p"), ElementsAre(2));
}

TEST(StoredPipeline, WithoutAnOrderOfActivationsTheNumbersGiveIt) {
  const PipelineRecord record{{{1}, {2}, {3}, {4}}, 3, 4, {4, 1}};
  nlohmann::json stored = PipelineToJson(record);
  EXPECT_TRUE(Must(PipelineFromJson(stored)) == record);
  for (const std::vector<int>& unfit : {std::vector{3}, {5}, {1, 1}}) {
    stored["previous"] = unfit;
    EXPECT_THAT(PipelineFromJson(stored), Fails(Code::kDataLoss, "order of activations"));
  }
  stored.erase("previous");
  EXPECT_THAT(Must(PipelineFromJson(stored)).previous, ElementsAre(1, 2));
}

TEST_P(Publishing, ABoundMapCannotLoseItsName) {
  const uint64_t id = Must(store_.Import({"m", FloatRows(2)}, {Filled(0, 1, 2, 1)})).map_id;
  ASSERT_OK(store_.Import({"other", FloatRows(2)}));
  const auto begun = Must(store_->BeginImport({}, {"m", FloatRows(2), true}));
  ASSERT_OK(store_.Publish("p", {id}, "steps", false));
  const auto in_use = Fails(Reason::kMapInUse, "version 1 of pipeline \"p\" is bound to map \"m\"");
  EXPECT_THAT(begun->Commit({}), in_use);
  EXPECT_THAT(store_->BeginImport({}, {"m", FloatRows(2), true}), in_use);
  EXPECT_THAT(store_->Delete({}, "m", 0), in_use);
  for (const SwapPair& pair :
       {SwapPair{"m", "other"}, SwapPair{"other", "m"}, SwapPair{"m", "free"}}) {
    EXPECT_THAT(store_->Swap({}, {&pair, 1}, false), in_use);
  }
  EXPECT_EQ(ValueOf(1), 1);
  EXPECT_OK(store_->Delete({}, "other", 0));
  ASSERT_OK(store_.Unpublish("p", 1));
  EXPECT_OK(store_->Delete({}, "m", id));
}

TEST_P(Publishing, AStagedMapGetsANameThatIsFreeAndNotTooLong) {
  ASSERT_OK(store_.Import({"p.1.m0"}));
  const uint64_t id = Must(store_.Stage(1));
  ASSERT_OK(store_.Publish("p", {id}));
  EXPECT_EQ(store_.Info(fmt::format("p.1.m0.{}", id)).map_id, id);
  ASSERT_OK(store_.Publish(std::string(128, 'z'), {Must(store_.Stage(1)), Must(store_.Stage(2))}));
  Restart();
  EXPECT_EQ(MapNames().size(), 4);
  EXPECT_EQ(MapNames().back().size(), 128);
}

TEST_P(Publishing, TheMapsThatVersionsOwnDoNotCountAgainstTheLimit) {
  store_.options.max_maps = 2;
  if (store_.redis) store_.redis->max_maps = 2;
  ASSERT_OK(store_.Open());
  const uint64_t named = Must(store_.Import({"first"})).map_id;
  const auto late = Must(store_->BeginImport({}, {"late"}));
  for (int i = 0; i < 2; ++i) {
    ASSERT_OK(store_.Publish(
        "p", {named, Must(store_.Stage(1)), Must(store_.Stage(2)), Must(store_.Stage(3))}));
  }
  ASSERT_OK(store_.Import({"second"}));
  EXPECT_THAT(late->Commit({}), Fails(Reason::kStoreFull, "--max-maps"));
  EXPECT_THAT(store_->BeginImport({}, {"third"}), Fails(Reason::kStoreFull, "--max-maps"));
  EXPECT_OK(store_.Publish("p", {Must(store_.Stage(1))}));
}

TEST(CatalogLimits, StagedMapsAndThoseThatVersionsOwnAreLimited) {
  CatalogContents catalog;
  PipelineVersion& version = catalog.pipelines["p"].versions.emplace_back();
  version.definition = std::make_shared<PipelineDefinition>("");
  for (uint64_t id = 1; id <= NewVersion::kMostOwnedMaps; ++id) {
    const std::string name = fmt::format("{:06}", id);
    catalog.staged[id];
    catalog.maps[name].id = id;
    version.maps.push_back({"", name, id, true});
  }
  const auto stage = [](CatalogContents& next) {
    return AddImport({.map_name = "", .staged = true}, {.id = UINT64_MAX}, next);
  };
  const auto own = [](CatalogContents& next) {
    next.maps["last"].id = UINT64_MAX;
    next.pipelines["p"].versions[0].maps.push_back({"", "last", UINT64_MAX, true});
    return absl::OkStatus();
  };
  EXPECT_OK(Edited(catalog, stage, 1));
  EXPECT_THAT(Edited(catalog, stage, 0).status(), Fails(Reason::kStoreFull, "staged maps"));
  EXPECT_THAT(Edited(catalog, own, 1).status(), Fails(Reason::kStoreFull, "that versions own"));
}

TEST_P(Publishing, StagedMapsAreLimitedInTime) {
  const uint64_t in_time = Must(store_.Stage(1));
  store_->ExpireStaged();
  ASSERT_OK(store_.Publish("p", {in_time}));
  EXPECT_THAT(store_.Import({.map_name = "m", .staged = true}), IsInvalid("no map_name"));

  store_.options.staged_timeout = std::chrono::milliseconds(1);
  if (store_.redis) {
    store_.redis->staged_timeout = store_.options.staged_timeout;
    store_.redis->lease = std::chrono::milliseconds(500);
  }
  ASSERT_OK(store_.Open());
  const uint64_t late = Must(store_.Stage(1));
  EXPECT_TRUE(Soon([&] {
    store_->ExpireStaged();
    return !Exists(late);
  }));
  EXPECT_THAT(store_.Publish("p", {late}), Fails(Reason::kMapAbsent, "--staged-timeout"));
}

TEST_P(Publishing, ADigestLastsUntilTheFirstWrite) {
  for (const char* name : {"kept", "inserted", "erased"}) {
    const ImportHeader header{.map_name = name, .spec = FloatRows(2), .digest = "sha256:00"};
    EXPECT_EQ(Must(store_.Import(header, {Filled(0, 500, 2, 1), Filled(0, 5, 2, 2)})).digest,
              header.digest);
  }
  ASSERT_OK(store_.On("inserted", BatchInsert, Filled(7, 1, 2, 1)));
  ASSERT_OK(store_.On("erased", BatchErase, KeyRange(7, 1)));
  ASSERT_OK(store_->Swap({}, std::vector<SwapPair>{{"kept", "moved"}}, false));
  for (int start = 0; start < 2; ++start, Restart()) {
    std::vector<std::string> digests;
    for (const MapInfo& info : Must(store_->List({}))) digests.push_back(info.digest);
    EXPECT_THAT(digests, ElementsAre("", "", "sha256:00"));
    EXPECT_EQ(store_.Info("moved").digest, "sha256:00");
    EXPECT_THAT(Must(store_->ListByDigests({}, {"sha256:00", "sha256:01"})),
                ElementsAre(::testing::Field(&MapInfo::name, "moved")));
  }
  for (const std::string& digest : {std::string("a\n"), std::string(129, 'a')}) {
    EXPECT_THAT(store_.Import({.map_name = "m", .digest = digest}), IsInvalid("digest"));
  }
}

// Whatever is tried, each version opens with its own maps, and no staged map outlasts its versions.
TEST_P(Publishing, RandomChangesLeaveEveryVersionWhole) {
  std::mt19937 random(1);
  int refusals = 0;
  for (int step = 0; step < 60; ++step) {
    const std::string name = random() % 2 == 0 ? "p" : "q";
    const auto number = static_cast<int64_t>(random() % 8);
    std::vector<MapInfo> maps = Must(store_->List({}));
    if (maps.empty()) maps.push_back(Must(store_.Import({"own", FloatRows(2)})));
    const MapInfo& map = maps[random() % maps.size()];
    const std::vector<std::function<absl::Status()>> changes = {
        [&] {
          return store_.Publish(name, {Must(store_.Stage(1)), map.map_id}, "a", true, 3).status();
        },
        [&] { return store_.Publish(name, {map.map_id}, "b", false, 3).status(); },
        [&] { return store_.Activate(name, number); },
        [&] { return store_.Unpublish(name, number); },
        [&] { return store_->Delete({}, map.name, 0); },
        [&] {
          return store_.Import({map.name, FloatRows(2), true}).status();
        }};
    refusals += ReasonOf(changes[random() % changes.size()]()) == Reason::kMapInUse;

    std::set<std::string> needed = {"own"};
    const auto pipelines = Must(store_->Pipelines({}));
    for (const auto& [pipeline, record] : *pipelines) {
      EXPECT_LE(record.versions.size(), 3);
      EXPECT_OK(CheckVersionNumbers(record));
      for (const PipelineVersion& version : record.versions) {
        const auto opened = Must(store_.OpenVersion(pipeline, version.number));
        for (size_t i = 0; i < version.maps.size(); ++i) {
          EXPECT_EQ(opened->maps.at(i)->id(), version.maps[i].id);
          EXPECT_TRUE(Exists(version.maps[i].id));
          needed.insert(version.maps[i].name);
        }
      }
    }
    ASSERT_THAT(MapNames(), ::testing::IsSubsetOf(needed)) << "at step " << step;
  }
  EXPECT_GE(refusals, 5);
}

RUN_ON_EVERY_STORE(Publishing);

}  // namespace
}  // namespace tensorops
