#include "tests/core/maps/test_store.h"

namespace tensorops {
namespace {

using ::testing::AnyOf;
using ::testing::ElementsAre;
using ::testing::UnorderedElementsAre;
using Code = absl::StatusCode;
using Text = std::string_view;

using MapContract = EveryStore;
RUN_ON_EVERY_STORE(MapContract);

TEST_P(MapContract, AnUntypedKeyIsItsDTypeShapeAndBytes) {
  ASSERT_OK(store_.Import({"m"}));
  const std::vector<Tensor> keys = {Tensor::Scalar<int32_t>(7),
                                    Tensor::Scalar<int64_t>(7),
                                    Tensor::Vector<int64_t>({7}),
                                    Tensor::Scalar(0.0F),
                                    Tensor::Scalar(-0.0F),
                                    Tensor::Scalar(NAN),
                                    Tensor::Scalar(Text("a")),
                                    Tensor::Scalar(Text("a\0", 2)),
                                    Tensor::Vector<Text>({"ab", "c"}),
                                    Tensor::Vector<Text>({"a", "bc"}),
                                    Shaped<float>({0}, {}),
                                    Shaped<float>({0, 3}, {})};
  const auto value_of = [&](size_t i) { return keys[(i + 1) % keys.size()]; };
  for (size_t i = 0; i < keys.size(); ++i) ASSERT_OK(store_.Put("m", keys[i], value_of(i)));
  Restart();
  EXPECT_EQ(store_.Info("m").size, keys.size());
  for (size_t i = 0; i < keys.size(); ++i) EXPECT_EQ(Must(store_.Get("m", keys[i])), value_of(i));
  EXPECT_THAT(store_.Get("m", keys[0], DType::kFloat),
              IsInvalid("value_dtype is DT_FLOAT, but the map holds DT_INT64"));
}

TEST_P(MapContract, AnAbsentKeyOfAnyShapeGivesAShortError) {
  ASSERT_OK(store_.Import({"m"}));
  for (const Tensor& key : {Shaped<int32_t>({0}, {}), Shaped({15, 8}, std::vector<double>(120)),
                            Tensor::Scalar<Text>(std::string(kMiB, '\n'))}) {
    for (const absl::Status& status :
         {store_.Get("m", key).status(), store_.On("m", EraseOne, key)}) {
      EXPECT_THAT(status, Fails(Reason::kKeyAbsent, "is not in the map"));
      EXPECT_EQ(status.code(), Code::kNotFound);
      EXPECT_LT(status.message().size(), 400);
    }
    EXPECT_FALSE(Must(store_.On("m", HasKey, key)));
  }
}

TEST_P(MapContract, ATypedMapRefusesWhatDoesNotFit) {
  ASSERT_OK(store_.Import({"m", MapSpec{{DType::kUint8}, {DType::kFloat, {2}}}}));
  const Tensor value = Tensor::Vector({1.F, 2.F});
  ASSERT_OK(store_.Put("m", Tensor::Scalar<int64_t>(200), value));
  EXPECT_EQ(Must(store_.Get("m", Tensor::Scalar<int16_t>(200))), value);

  EXPECT_THAT(store_.Get("m", Tensor::Scalar<int8_t>(-56)), IsInvalid("-56, which the map's key"));
  EXPECT_THAT(store_.Get("m", Tensor::Scalar(456)), IsInvalid("DT_UINT8 cannot hold"));
  EXPECT_THAT(store_.Get("m", Tensor::Scalar(200.F)), IsInvalid("key is DT_FLOAT, but the map"));
  EXPECT_THAT(store_.Get("m", Tensor::Vector({200})), IsInvalid("shape [1], but the map needs []"));
  EXPECT_THAT(store_.Put("m", Tensor::Scalar(1), Tensor::Vector({1., 2.})),
              IsInvalid("value is DT_DOUBLE"));
  const Tensor two_values = Filled(0, 2, 2, 0).values;
  EXPECT_THAT(store_.On("m", BatchInsert, MapEntries{Tensor::Vector({1, 256}), two_values}),
              IsInvalid("keys: element 1 is 256"));
  EXPECT_THAT(store_.On("m", BatchInsert, MapEntries{Tensor::Vector({1}), two_values}),
              IsInvalid("values has the shape [2, 2], but keys of the shape [1] need [1, 2]"));
  EXPECT_EQ(store_.Info("m").size, 1);
}

TEST_P(MapContract, BatchLookupKeepsOrderRepeatsAndShape) {
  ASSERT_OK(store_.Import({"m", FloatRows(1)}));
  ASSERT_OK(
      store_.On("m", BatchInsert,
                MapEntries{Tensor::Vector({1, 2, 3, 1}), Shaped<float>({4, 1}, {9, 20, 30, 10})}));
  const Tensor keys = Tensor::Vector({3, 1, 3, 99, 2});
  const LookupResult result = Must(store_.GetAll("m", keys, Tensor::Scalar(-1.F)));
  EXPECT_EQ(result.values, Shaped<float>({5, 1}, {30, 10, 30, -1, 20}));
  EXPECT_THAT(result.found.values<bool>(), ElementsAre(1, 1, 1, 0, 1));
  EXPECT_EQ(result.map_id, store_.Info("m").map_id);

  EXPECT_THAT(store_.GetAll("m", keys), Fails(Reason::kKeyAbsent, "keys[3] is DT_INT64 [] {99}"));
  EXPECT_THAT(store_.GetAll("m", keys, Tensor::Scalar(0)), IsInvalid("default_value is DT_INT32"));
  EXPECT_THAT(store_.GetAll("m", keys, Tensor::Vector({1.F, 2.F})), IsInvalid("default_value has"));
  EXPECT_EQ(Must(store_.GetAll("m", Shaped<int>({2, 1}, {1, 2}))).values.shape(), Shape({2, 1, 1}));
  EXPECT_EQ(Must(store_.GetAll("m", Shaped<int>({3, 0}, {}))).values.shape(), Shape({3, 0, 1}));
  EXPECT_EQ(Must(store_.On("m", BatchErase, Tensor::Vector({1, 1, 99, 3}))), 2);
}

TEST_P(MapContract, StringKeysAndValuesMayHaveShapes) {
  ASSERT_OK(store_.Import({"m", MapSpec{{DType::kString, {2}}, {DType::kString, {2}}}}));
  const std::string long_text(100, 'x');
  const Tensor keys = Shaped<Text>({2, 2}, {"ab", "c", "a", "bc"});
  ASSERT_OK(store_.On("m", BatchInsert,
                      MapEntries{keys, Shaped<Text>({2, 2}, {"", long_text, "p", "q"})}));
  Restart();
  EXPECT_EQ(Must(store_.GetAll("m", Shaped<Text>({3, 2}, {"a", "bc", "abc", "", "ab", "c"}),
                               Tensor::Scalar(Text("?"))))
                .values,
            Shaped<Text>({3, 2}, {"p", "q", "?", "?", "", long_text}));
  EXPECT_THAT(Must(store_.On("m", StackKeys, std::nullopt)).values<Text>(),
              UnorderedElementsAre("ab", "c", "a", "bc"));
  EXPECT_THAT(store_.GetAll("m", Tensor::Vector<Text>({"a"})), IsInvalid("ends with [2]"));
}

TEST_P(MapContract, StackKeysNeedsKeysOfOneKind) {
  ASSERT_OK(store_.Import({"typed", FloatRows(1)}));
  EXPECT_EQ(Must(store_.On("typed", StackKeys, std::nullopt)), Shaped<int64_t>({0}, {}));
  EXPECT_THAT(store_.On("typed", StackKeys, DType::kInt32), IsInvalid("key_dtype is DT_INT32"));

  ASSERT_OK(store_.Import({"m"}));
  EXPECT_THAT(store_.On("m", StackKeys, std::nullopt), Fails(Code::kFailedPrecondition, "empty"));
  ASSERT_OK(store_.Put("m", Tensor::Vector({1, 2}), Tensor()));
  ASSERT_OK(store_.Put("m", Tensor::Vector({3, 4}), Tensor()));
  const Tensor keys = Must(store_.On("m", StackKeys, DType::kInt32));
  EXPECT_EQ(keys.shape(), Shape({2, 2}));
  EXPECT_THAT(keys.values<int>(), UnorderedElementsAre(1, 2, 3, 4));
  ASSERT_OK(store_.Put("m", Tensor::Scalar(5), Tensor()));
  EXPECT_THAT(
      store_.On("m", StackKeys, std::nullopt),
      AnyOf(IsInvalid("DT_INT32 [2] and DT_INT32 []"), IsInvalid("DT_INT32 [] and DT_INT32 [2]")));

  EXPECT_THAT(store_.GetAll("m", keys), Fails(Reason::kMapUntyped, ""));
  EXPECT_THAT(store_.On("m", BatchErase, keys), Fails(Reason::kMapUntyped, ""));
  EXPECT_THAT(store_.On("m", BatchInsert, MapEntries{keys, keys}), Fails(Reason::kMapUntyped, ""));
}

TEST_P(MapContract, NamesAndSpecsAreChecked) {
  for (const std::string& name : {std::string(), std::string("a/b"), std::string(129, 'a')}) {
    EXPECT_THAT(store_.Import({name}), IsInvalid("1 to 128 of the characters"));
    EXPECT_THAT(store_->Open({}, name), IsInvalid("map_name is"));
  }
  EXPECT_OK(store_.Import({std::string(128, 'a')}));
  EXPECT_OK(store_.Import({".."}));
  EXPECT_THAT(store_.Import({".."}), Fails(Code::kAlreadyExists, "\"..\""));
  EXPECT_THAT(store_.Import({"m", FloatRows(0)}), IsInvalid("spec.value is DT_FLOAT [0]"));
  EXPECT_THAT(store_.Import({"m", FloatRows(-1)}), IsInvalid("spec.value"));
  EXPECT_THAT(store_.Import({"m", FloatRows(int64_t{1} << 40)}), IsInvalid("at most"));
  EXPECT_THAT(store_.Import({"m", MapSpec{{DType::kInt8, Shape(254, 1)}, {}}}),
              IsInvalid("none for a batch"));
  EXPECT_THAT(store_->Open({}, "m"), Fails(Reason::kMapAbsent, "\"m\""));
}

TEST_P(MapContract, AnImportIsUnseenUntilItsCommitAndChecksAgainThen) {
  const MapInfo first = Must(store_.Import({"m", FloatRows(2)}, {Filled(0, 5, 2, 1)}));
  const std::shared_ptr<Map> old_map = Must(store_->Open({}, "m"));
  ImportHeader header{"m", FloatRows(2), /*replace=*/true, first.map_id};
  const auto slow = Must(store_->BeginImport({}, header));
  EXPECT_EQ(store_.Info("m").map_id, first.map_id);

  const MapInfo second = Must(store_.Import(header, {Filled(0, 3, 2, 2), Filled(2, 2, 2, 3)}));
  EXPECT_NE(second.map_id, first.map_id);
  EXPECT_EQ(second.size, 4);
  EXPECT_THAT(slow->Commit({}), Fails(Reason::kMapIdMismatch, std::to_string(first.map_id)));
  EXPECT_EQ(Must(old_map->Describe({})).size, 5);
  EXPECT_EQ(Must(store_.Get("m", Tensor::Scalar(2))), Tensor::Vector({3.F, 3.F}));

  header = {"m", FloatRows(3), /*replace=*/true};
  EXPECT_THAT(store_.Import(header), Fails(Reason::kSpecChange, "DT_FLOAT [2] to"));
  header.allow_spec_change = true;
  EXPECT_OK(store_.Import(header));
  EXPECT_THAT(store_.Import({"new", {}, true, 5}), Fails(Reason::kMapIdMismatch, "does not exist"));
}

TEST_P(MapContract, SwapsAreAllOrNothing) {
  const MapInfo a = Must(store_.Import({"a", FloatRows(1)}));
  const MapInfo b = Must(store_.Import({"b", FloatRows(1)}));
  ASSERT_OK(store_.Import({"c"}));
  const auto swap = [&](const std::vector<SwapPair>& pairs, bool allow_spec_change = false) {
    return store_->Swap({}, pairs, allow_spec_change);
  };
  const auto before = store_.Everything();
  EXPECT_THAT(swap({{"a", "b"}, {"none", "c"}}), Fails(Reason::kMapAbsent, "\"none\""));
  EXPECT_THAT(swap({{"a", "b"}, {"c", "a"}}), IsInvalid("pairs[1].second_name is \"a\" again"));
  EXPECT_THAT(swap({{"a", "c"}}), Fails(Reason::kSpecChange, "untyped"));
  EXPECT_THAT(swap({{"none", "a", a.map_id}}), Fails(Reason::kMapIdMismatch, ""));
  EXPECT_EQ(store_.Everything(), before);

  EXPECT_OK(swap({{"a", "b", a.map_id}, {"c", "d"}}));
  EXPECT_THAT(swap({{"a", "b", a.map_id}}), Fails(Reason::kMapIdMismatch, ""));
  Restart();
  EXPECT_EQ(store_.Info("a").map_id, b.map_id);
  EXPECT_EQ(store_.Info("b").create_time, a.create_time);
  EXPECT_THAT(store_->Open({}, "c"), Fails(Reason::kMapAbsent, ""));
  EXPECT_OK(swap({{"a", "d"}}, /*allow_spec_change=*/true));

  EXPECT_THAT(store_->Delete({}, "b", b.map_id), Fails(Reason::kMapIdMismatch, ""));
  EXPECT_OK(store_->Delete({}, "b", a.map_id));
  EXPECT_THAT(store_->Delete({}, "b", 0), Fails(Reason::kMapAbsent, ""));
}

TEST_P(MapContract, OpenAllGivesNullForAnUnusedName) {
  const MapInfo a = Must(store_.Import({"a", FloatRows(1)}));
  const auto maps = Must(store_->OpenAll({}, std::vector<std::string>{"none", "a", "a"}));
  ASSERT_EQ(maps.size(), 3);
  EXPECT_EQ(maps[0], nullptr);
  EXPECT_EQ(maps[1]->id(), a.map_id);
  EXPECT_EQ(maps[2]->spec(), a.spec);
  EXPECT_TRUE(Must(store_->OpenAll({}, {})).empty());
}

TEST_P(MapContract, TheNumberOfMapsIsLimited) {
  store_.options.max_maps = 2;
  if (store_.redis) store_.redis->max_maps = 2;
  ASSERT_OK(store_.Open());
  ASSERT_OK(store_.Import({"first"}));
  const auto late = Must(store_->BeginImport({}, {"late"}));
  ASSERT_OK(store_.Import({"second"}));
  EXPECT_THAT(late->Commit({}), Fails(Reason::kStoreFull, "--max-maps"));
  EXPECT_THAT(store_->BeginImport({}, {"third"}), Fails(Reason::kStoreFull, "--max-maps"));
  EXPECT_OK(store_.Import({"second", {}, /*replace=*/true}));
  EXPECT_OK(store_->Swap({}, std::vector<SwapPair>{{"second", "renamed"}}, false));
  EXPECT_OK(store_->Delete({}, "first", 0));
  EXPECT_OK(store_.Import({"third"}));
  EXPECT_THAT(store_.Import({"fourth"}), Fails(Reason::kStoreFull, "--max-maps"));
}

TEST_P(MapContract, ABatchMayBeLargeAndRepeatItsKeys) {
  constexpr int64_t kRows = 40'000;
  std::vector<int64_t> keys(kRows);
  std::vector<float> values(kRows);
  for (int64_t i = 0; i < kRows; ++i) keys[i] = i % 2 == 0 ? 0 : i;
  std::iota(values.begin(), values.end(), 0);
  ASSERT_OK(store_.Import({"m", FloatRows(1)}));
  ASSERT_OK(store_.On("m", BatchInsert, MapEntries{Vec(keys), Shaped({kRows, 1}, values)}));
  for (int64_t i = 0; i < kRows; i += 2) values[i] = kRows - 2;
  EXPECT_EQ(Must(store_.GetAll("m", Vec(keys))).values, Shaped({kRows, 1}, values));
  EXPECT_EQ(Must(store_.On("m", BatchErase, Vec(keys))), kRows / 2 + 1);
}

TEST_P(MapContract, AnEmptyKeyOrValueIsLikeAnyOther) {
  ASSERT_OK(store_.Import({"m", MapSpec{{DType::kString}, {DType::kString}}}));
  const Tensor empty = Tensor::Scalar(Text());
  EXPECT_FALSE(Must(store_.On("m", HasKey, empty)));
  ASSERT_OK(store_.Put("m", empty, empty));
  EXPECT_TRUE(Must(store_.On("m", HasKey, empty)));
  EXPECT_EQ(Must(store_.Get("m", empty)), empty);
  EXPECT_EQ(store_.Everything().begin()->second, TestStore::Cells({{"", ""}}));
}

TEST_P(MapContract, PastALimitWritesFailAndOldDataServes) {
  if (store_.redis) GTEST_SKIP() << "Redis has a limit of its own, which redis_test.cc tries.";
  store_.options.max_bytes = 5 * kMiB;
  ASSERT_OK(store_.Open());
  ASSERT_OK(store_.Import({"m", FloatRows(64)}, {Filled(0, 10'000, 64, 1)}));
  const size_t used = store_->bytes_in_use();
  EXPECT_EQ(used, store_.Info("m").bytes);

  EXPECT_THAT(store_.On("m", BatchInsert, Filled(5'000, 20'000, 64, 2)),
              Fails(Reason::kStoreFull, "--max-map-bytes"));
  EXPECT_THAT(store_.Import({"m", FloatRows(64), true}, {Filled(0, 10'000, 64, 2)}),
              Fails(Reason::kStoreFull, "--max-map-bytes"));
  EXPECT_EQ(store_->bytes_in_use(), used);
  EXPECT_EQ(Must(store_.GetAll("m", KeyRange(0, 10'000))).values, Filled(0, 10'000, 64, 1).values);
  EXPECT_OK(store_.On("m", BatchInsert, Filled(0, 10'000, 64, 3)));

  ASSERT_OK(store_.Import({"second"}));
  EXPECT_THAT(store_.Put("second", Tensor(), Vec(std::vector<float>(kMiB))),
              Fails(Reason::kStoreFull, ""));

  EXPECT_EQ(Must(store_.On("m", BatchErase, KeyRange(0, 10'000))), 10'000);
  EXPECT_LT(store_.Info("m").bytes, 1000);
}

TEST_P(MapContract, AScanSharesTheTableAndCopiesOnlyWhatIsWritten) {
  if (store_.redis) GTEST_SKIP() << "A scan of Redis shares no pages with the map.";
  store_.options.checkpoint_slack_bytes.reset();
  ASSERT_OK(store_.Open());
  ASSERT_OK(store_.Import({"m", FloatRows(1024)}, {Filled(0, 2'000, 1024, 1)}));
  const size_t used = store_->bytes_in_use();
  const auto expected = store_.Everything().begin()->second;
  auto cursor = Must(Must(store_->Open({}, "m"))->Scan({}));
  EXPECT_EQ(store_->bytes_in_use(), used);
  ASSERT_OK(store_.On("m", BatchInsert, Filled(0, 1, 1024, 2)));
  EXPECT_EQ(store_->bytes_in_use(), used + 2 * kMiB);
  ASSERT_OK(store_->Delete({}, "m", 0));
  EXPECT_TRUE(TestStore::ReadAll(*cursor) == expected);
  cursor.reset();
  ASSERT_OK(store_.Import({"other"}));  // Deleting it waits for all earlier freeing.
  ASSERT_OK(store_->Delete({}, "other", 0));
  EXPECT_EQ(store_->bytes_in_use(), 0);
}

TEST_P(MapContract, ScansCannotPileUpCopiesPastTheLimit) {
  if (store_.redis) GTEST_SKIP() << "A scan of Redis shares no pages with the map.";
  store_.options = {.max_bytes = 3 * kMiB};
  ASSERT_OK(store_.Open());
  const auto put = [&](char letter) {
    return store_.Put("m", Tensor::Scalar(1), Tensor::Scalar<Text>(std::string(2 * kMiB, letter)));
  };
  ASSERT_OK(store_.Import({"m"}));
  ASSERT_OK(put('a'));
  auto first = Must(Must(store_->Open({}, "m"))->Scan({}));
  EXPECT_OK(put('b'));
  EXPECT_GT(store_->bytes_in_use(), 4 * kMiB);
  const auto second = Must(Must(store_->Open({}, "m"))->Scan({}));
  EXPECT_THAT(put('c'), Fails(Reason::kStoreFull, "exports"));
  first.reset();
  EXPECT_OK(put('c'));
}

}  // namespace
}  // namespace tensorops
