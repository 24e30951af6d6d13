#include <cstring>

#include "core/maps/disk/records.h"
#include "tests/core/maps/test_store.h"

namespace tensorops {
namespace {

using Code = absl::StatusCode;

constexpr MapOptions kHalves = {.encoding = RowEncoding::kHalf};

class MapOptionsTest : public EveryStore {
 protected:
  absl::Status ImportEncoded(const std::string& name) {
    return store_.Import({name, FloatRows(3)}, {Filled(0, 100, 3, 1.0001f)}, kHalves).status();
  }
};

TEST_P(MapOptionsTest, AnEncodingChangesWhatIsStoredAndNotWhatCallersSee) {
  ASSERT_OK(ImportEncoded("m"));
  for (int round = 0; round < 30; ++round) {  // Enough for a checkpoint.
    ASSERT_OK(store_.On("m", BatchInsert, Filled(50, 50, 3, 2.0001f)));
  }
  ASSERT_OK(store_.Put("m", Tensor::Scalar<int64_t>(7), Tensor::Vector({3.0001f, 4.f, 5.f})));
  Restart();
  EXPECT_EQ(store_.Info("m").spec, FloatRows(3));
  EXPECT_EQ(store_.Info("m").options, kHalves);
  const TestStore::Contents stored = store_.Everything();
  for (const auto& [key, value] : stored.begin()->second) EXPECT_EQ(value.size(), 6);

  EXPECT_EQ(Must(store_.Get("m", Tensor::Scalar<int64_t>(7))), Tensor::Vector({3.f, 4.f, 5.f}));
  // A default is not stored, and so stays as it is.
  const Tensor keys = Shaped<int64_t>({1, 3}, {0, -1, 99});
  EXPECT_EQ(Must(store_.GetAll("m", keys, Tensor::Scalar(0.25f))).values,
            Shaped<float>({1, 3, 3}, {1, 1, 1, 0.25, 0.25, 0.25, 2, 2, 2}));
  EXPECT_EQ(Must(store_.GetAll("m", KeyRange(0, 0))).values.size(), 0);
  LookupCounts counts;
  EXPECT_EQ(
      Must(store_.On("m", BatchLookup, keys, Tensor::Scalar(0.25f), counts, Pooling())).values,
      Shaped<float>({1, 3}, {3.25, 3.25, 3.25}));

  const auto cursor = Must(Must(store_->Open({}, "m"))->Scan({}));
  OpContext context;
  float sum = 0;
  while (const auto entries = Must(NextEntries(context, *cursor, 100))) {
    for (const float value : entries->values.values<float>()) sum += value;
  }
  EXPECT_EQ(sum, 49 * 3 + 50 * 6 + 12);

  EXPECT_THAT(store_.Import({"untyped"}, {}, kHalves),
              Fails(Code::kInvalidArgument, "DT_FLOAT vectors"));
}

RUN_ON_EVERY_STORE(MapOptionsTest);

// The stores that older servers can share, each with each feature that needs version 2.
class StoredVersion : public ::testing::TestWithParam<std::tuple<std::string, std::string>> {
 protected:
  void SetUp() override {
    if (std::get<0>(GetParam()) == "disk") {
      store_.disk.path = directory_.path();
    } else {
      store_.redis = OptionsFor(redis_.emplace());
    }
    ASSERT_OK(store_.Open());
  }
  char Stored() const {
    if (redis_) return redis_->Ask({"HGET", "tensorops:{catalog}", "format"}).at(0);
    return ReadFile(directory_ / "FORMAT").at(std::strlen("tensorops-maps "));
  }

  TempDir directory_;
  std::optional<RedisProcess> redis_;
  TestStore store_;
};

TEST_P(StoredVersion, IsRaisedByTheFirstUseThatLastsAndNeverLowered) {
  const uint64_t plain = Must(store_.Import({"plain", FloatRows(3)})).map_id;
  ASSERT_OK(store_->BeginImport({}, {"dropped", FloatRows(3)}, kHalves));
  {
    const auto refused = Must(store_->BeginImport({}, {"taken", FloatRows(3)}, kHalves));
    ASSERT_OK(store_.Import({"taken"}));
    ASSERT_THAT(refused->Commit({}), Fails(Code::kAlreadyExists, ""));
  }
  ASSERT_THAT(store_.Publish("p", {Must(store_.Stage(1, "digest")), 7}),
              Fails(Reason::kMapAbsent, ""));
  ASSERT_FALSE(store_.Apply({{"plain", 0, KeyRange(0, 1)}}, {2, 1}).ok());
  ASSERT_OK(store_.Open());
  // Any map in Redis needs the second layout.
  EXPECT_EQ(Stored(), redis_ ? '2' : '1');

  const std::string& feature = std::get<1>(GetParam());
  if (feature == "pipeline") {
    ASSERT_OK(store_.Publish("p", {plain}));
    ASSERT_OK(store_.Unpublish("p", 0));
  } else if (feature == "change") {
    ASSERT_OK(store_.Apply({{"plain", 0, KeyRange(0, 1)}}));
  } else {
    ASSERT_OK(store_.Import({.map_name = "m",
                             .spec = FloatRows(3),
                             .digest = feature == "digest" ? "d" : "",
                             .position = feature == "position"},
                            {}, feature == "encoding" ? kHalves : MapOptions()));
    ASSERT_OK(store_->Delete({}, "m", 0));
  }
  ASSERT_OK(store_.Open());
  ASSERT_OK(store_.Import({"later"}));
  EXPECT_EQ(Stored(), '2');
}

INSTANTIATE_TEST_SUITE_P(, StoredVersion,
                         ::testing::Combine(::testing::Values("disk", "redis"),
                                            ::testing::Values("encoding", "digest", "pipeline",
                                                              "change", "position")));

TEST(MapRecordCodec, RefusesAnUnknownOptionButNotAnUnknownMember) {
  const auto catalog = [](const std::string& more) {
    return disk::DecodeCatalog(
        R"([{"name":"m","id":7,"created_us":1,"generation":0,"chunks":0,"log_start":0,)" + more +
        "}]");
  };
  EXPECT_OK(catalog(R"("note":1)"));
  EXPECT_THAT(catalog(R"("options":{"colour":1})"), Fails(Code::kFailedPrecondition, "colour"));
  EXPECT_THAT(catalog(R"("options":{"encoding":"int2"})"),
              Fails(Code::kFailedPrecondition, "int2"));
  EXPECT_THAT(catalog(R"("options":[])"), Fails(Code::kDataLoss, "malformed"));
  EXPECT_THAT(RecordFromText(R"({"created_us":1,"id":7,"options":{"colour":1}})"),
              Fails(Code::kFailedPrecondition, "colour"));
  EXPECT_THAT(RecordFromText("{"), Fails(Code::kDataLoss, "malformed"));
}

}  // namespace
}  // namespace tensorops
