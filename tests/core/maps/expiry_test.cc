#include <absl/time/clock.h>

#include <atomic>
#include <random>

#include "core/maps/live_rows.h"
#include "core/maps/sweeper.h"
#include "tests/core/maps/test_store.h"

namespace tensorops {
namespace {

// Rows are given their ages through their write times, so no test waits for the clock.
class ExpiryTest : public EveryStore {
 protected:
  static constexpr absl::Duration kLife = absl::Hours(1);

  // Row i has expired if `expired[i]`.
  void ImportAged(const std::optional<MapSpec>& spec, const std::vector<MapEntries>& rows,
                  const std::vector<bool>& expired, RowEncoding encoding = RowEncoding::kNone) {
    const auto import =
        Must(store_->BeginImport({}, {"m", spec, true, 0, true}, {encoding, kLife}));
    auto is_expired = expired.begin();
    for (const MapEntries& batch : rows) {
      std::vector<int64_t> times(spec ? batch.keys.size() : 1);
      for (int64_t& time : times) {
        time = absl::ToUnixMicros(start_ - (*is_expired++ ? kLife : kLife / 2));
      }
      Budget budget;
      const TransferredEntries entries = {batch.keys, batch.values, false, Vec(times)};
      ASSERT_OK(import->Add({}, Must(EncodeTransferred(import->codec(), entries, budget))));
    }
    ASSERT_OK(import->Commit({}));
  }

  // Key -> write time.
  std::map<int64_t, int64_t> Exported() {
    const auto cursor = Must(Must(store_->Open({}, "m"))->Scan({}));
    OpContext context;
    std::map<int64_t, int64_t> rows;
    while (const auto entries = Must(NextEntries(context, *cursor, 500))) {
      for (size_t i = 0; i < entries->keys.size(); ++i) {
        rows[entries->keys.values<int64_t>()[i]] = entries->write_times->values<int64_t>()[i];
      }
    }
    EXPECT_EQ(std::ssize(rows), cursor->info().size);
    return rows;
  }

  const absl::Time start_ = absl::Now();
};

TEST_P(ExpiryTest, AnExpiredRowIsAbsentFromEveryRead) {
  for (const RowEncoding encoding : {RowEncoding::kNone, RowEncoding::kHalf, RowEncoding::kInt8}) {
    ImportAged(FloatRows(2), {Filled(0, 4, 2, 3)}, {false, true, false, true}, encoding);
    Restart();
    EXPECT_EQ(store_.Info("m").options, (MapOptions{encoding, kLife}));
    const Tensor gone = Tensor::Scalar<int64_t>(1);
    EXPECT_THAT(store_.Get("m", gone), Fails(Reason::kKeyAbsent, ""));
    EXPECT_FALSE(Must(store_.On("m", HasKey, gone)));
    EXPECT_EQ(Must(store_.Get("m", Tensor::Scalar<int64_t>(2))), Vec<float>({3, 3}));
    const LookupResult all = Must(store_.GetAll("m", KeyRange(0, 3), Tensor::Scalar(0.5f)));
    EXPECT_EQ(all.values, Shaped<float>({3, 2}, {3, 3, 0.5, 0.5, 3, 3}));
    LookupCounts counts;
    EXPECT_EQ(
        Must(store_.On("m", BatchLookup, KeyRange(0, 4), Tensor::Scalar(0.5f), counts, Pooling()))
            .values,
        Vec<float>({7, 7}));
    EXPECT_EQ(counts.misses, 2U);
    EXPECT_EQ(Must(store_.On("m", StackKeys, std::nullopt)).size(), 2U);
    const int64_t written = absl::ToUnixMicros(start_ - kLife / 2);
    EXPECT_EQ(Exported(), (std::map<int64_t, int64_t>{{0, written}, {2, written}}));

    EXPECT_THAT(store_.On("m", EraseOne, gone), Fails(Reason::kKeyAbsent, ""));
    EXPECT_EQ(Must(store_.On("m", BatchErase, Vec<int64_t>({2, 2, 3}))), 1U);
    ASSERT_OK(store_.Put("m", gone, Vec<float>({8, 8})));
    EXPECT_GE(Exported().at(1), absl::ToUnixMicros(start_));
  }
}

// Redis then has no space for a copy, and reads the rows in place.
TEST_P(ExpiryTest, AnExportAndABackupOfALargeMapHaveOnlyLiveRows) {
  constexpr int64_t kRows = 1000;
  std::vector<bool> expired(kRows);
  for (size_t row = 0; row < expired.size(); row += 4) expired[row] = true;
  ImportAged(FloatRows(64), {Filled(0, kRows, 64, 1)}, expired);
  for (const size_t room : {64 * kKiB, 64 * kMiB}) {
    if (store_.redis) store_.redis->max_bytes = room;
    Restart();
    EXPECT_EQ(Exported().size(), 750);
    const StoreSnapshot backup = Must(store_->ScanAll({}));
    EXPECT_EQ(backup.maps.at("m")->info().size, 750);
    EXPECT_EQ(TestStore::ReadAll(*backup.maps.at("m")).size(), 750);
  }
}

TEST_P(ExpiryTest, ValuesOfAnyLengthExpireToo) {
  const Tensor keys = KeyRange(0, 3);
  const std::string long_text(100, 'x');
  const Tensor texts = Vec<std::string_view>({"", "old", long_text});
  ImportAged(MapSpec{{DType::kInt64}, {DType::kString}}, {{keys, texts}}, {false, true, false});
  EXPECT_EQ(Must(store_.GetAll("m", keys, Tensor::Scalar<std::string_view>("?"))).values,
            Vec<std::string_view>({"", "?", long_text}));

  ImportAged(std::nullopt, {{keys, texts}, {texts, keys}}, {false, true});
  EXPECT_EQ(Must(store_.Get("m", keys)), texts);
  EXPECT_FALSE(Must(store_.On("m", HasKey, texts)));
  OpContext context;
  const auto cursor = Must(Must(store_->Open({}, "m"))->Scan({}));
  EXPECT_EQ(Must(NextEntries(context, *cursor, 1))->values, texts);
  EXPECT_FALSE(Must(NextEntries(context, *cursor, 1)));
}

TEST_P(ExpiryTest, ARowLivesForExactlyItsTime) {
  ImportAged(FloatRows(1), {Filled(0, 1, 1, 1)}, {false});
  const auto map = Must(store_->Open({}, "m"));
  const auto is_live = [&](absl::Time now) {
    OpContext context;
    return Must(HasKey(context, *LiveRows(*map, now), Tensor::Scalar<int64_t>(0)));
  };
  EXPECT_TRUE(is_live(start_ + kLife / 2 - absl::Microseconds(1)));
  EXPECT_FALSE(is_live(start_ + kLife / 2));
}

TEST_P(ExpiryTest, SweepsRemoveJustTheExpiredRowsAndSpareAnExportUnderWay) {
  constexpr int64_t kRows = 3000;
  std::mt19937 random(5);
  std::vector<bool> expired(kRows);
  std::generate(expired.begin(), expired.end(), [&] { return random() % 3 != 0; });
  const int64_t live = std::count(expired.begin(), expired.end(), false);
  ImportAged(FloatRows(4), {Filled(0, kRows, 4, 1)}, expired);
  const auto before = Exported();
  const auto cursor = Must(Must(store_->Open({}, "m"))->Scan({}));
  {
    const Sweeper sweeper(*store_.operator->());
    const absl::Time deadline = absl::Now() + absl::Minutes(1);
    while (store_.Info("m").size != live && absl::Now() < deadline) {
      absl::SleepFor(absl::Milliseconds(5));
    }
  }
  EXPECT_EQ(store_.Info("m").size, live);
  EXPECT_EQ(std::ssize(TestStore::ReadAll(*cursor)), live);
  EXPECT_EQ(Exported(), before);
}

TEST_P(ExpiryTest, SweepsGoOnAfterTheClockIsSetBack) {
  constexpr absl::Duration kShortLife = absl::Milliseconds(1);
  ASSERT_OK(store_.Import({"m", FloatRows(1)}, {}, {.time_to_live = kShortLife}));
  const std::shared_ptr<Map> map = Must(store_->Open({}, "m"));
  std::atomic<int> hours_back = 0;
  const auto clock = [&] { return absl::Now() - absl::Hours(hours_back.load()); };
  const Sweeper sweeper(*store_.operator->(), clock);
  for (; hours_back < 2; ++hours_back) {
    const MapEntries row = Filled(0, 1, 1, 1);
    const Tensor time = Vec<int64_t>({absl::ToUnixMicros(clock())});
    Budget budget;
    const Rows rows =
        Must(EncodeTransferred(map->record().codec(), {row.keys, row.values, false, time}, budget));
    ASSERT_OK(map->Write({}, {Mutation::Kind::kInsert, rows}));
    Await("a sweep", [&] { return store_.Info("m").size == 0; });
  }
}

TEST(SweepClock, AJumpForwardCountsOnlyOnceTheRowsFromBeforeItHaveExpired) {
  SweepClock clock;
  const auto sweep_minute = [&](int wall_minute, int steady_minute) {
    const absl::Time time = clock.Now(
        absl::UnixEpoch() + absl::Minutes(wall_minute),
        SweepClock::Steady::time_point(std::chrono::minutes(steady_minute)), absl::Minutes(10));
    return absl::ToUnixSeconds(time) / 60;
  };
  EXPECT_EQ(sweep_minute(1000, 0), 1000);
  EXPECT_EQ(sweep_minute(1061, 1), 1001);
  EXPECT_EQ(sweep_minute(1071, 11), 1011);
  EXPECT_EQ(sweep_minute(1072, 12), 1072);
  EXPECT_EQ(sweep_minute(900, 13), 900);
}

TEST(SweepClock, NoJumpsExpireARowEarlyOrPutSweepsAheadOfTheWallClock) {
  constexpr int kLifeSeconds = 20;
  std::mt19937 random(3);
  SweepClock clock;
  std::vector<absl::Time> write_times;
  absl::Time wall = absl::FromUnixSeconds(1'800'000'000);
  for (int second = 0; second < 3000; ++second, wall += absl::Seconds(1)) {
    if (random() % 15 == 0) wall += absl::Seconds(static_cast<int>(random() % 7200) - 3600);
    write_times.push_back(wall);
    const absl::Time time =
        clock.Now(wall, SweepClock::Steady::time_point(std::chrono::seconds(second)),
                  absl::Seconds(kLifeSeconds));
    ASSERT_LE(time, wall);
    for (int written = std::max(0, second - kLifeSeconds + 1); written <= second; ++written) {
      ASSERT_GT(write_times[written], time - absl::Seconds(kLifeSeconds));
    }
  }
}

TEST_P(ExpiryTest, RefusesTimesThatMakeNoSense) {
  for (const absl::Duration time : {absl::ZeroDuration(), -kLife, absl::InfiniteDuration()}) {
    EXPECT_THAT(store_.Import({"m"}, {}, {.time_to_live = time}), IsInvalid("time_to_live is"));
  }
  const auto import = Must(store_->BeginImport({}, {"m", FloatRows(1)}, {.time_to_live = kLife}));
  const MapEntries rows = Filled(0, 2, 1, 1);
  Budget budget;
  EXPECT_THAT(
      EncodeTransferred(import->codec(), {rows.keys, rows.values, false, KeyRange(0, 1)}, budget),
      IsInvalid("for each of 2 rows"));
}

RUN_ON_EVERY_STORE(ExpiryTest);

}  // namespace
}  // namespace tensorops
