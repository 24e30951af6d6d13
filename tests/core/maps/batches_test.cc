#include <atomic>
#include <random>
#include <thread>

#include "core/maps/changes.h"
#include "tests/core/maps/test_store.h"

namespace tensorops {
namespace {

constexpr int64_t kBatchRows = 600;

class Batches : public EveryStore {
 protected:
  void SetUp() override {
    EveryStore::SetUp();
    ASSERT_OK(store_.Import({"m", FloatRows(2)}, {Filled(0, kBatchRows, 2, 0)}));
  }

  // The distinct values that two lookups of one read find, with -1 for an absent row. `between` is
  // called between them in the first try.
  absl::StatusOr<std::set<float>> ReadInHalves(const std::function<void()>& between = [] {}) const {
    const std::string name = "m";
    const auto reading = store_->ReadNames({&name, 1});
    std::set<float> seen;
    bool first_try = true;
    RETURN_IF_ERROR(reading->ReadWhole({}, [&] {
      seen.clear();
      for (const int64_t first : {int64_t{0}, kBatchRows / 2}) {
        OpContext context;
        LookupCounts counts;
        ASSIGN_OR_RETURN(const LookupResult found,
                         BatchLookup(context, *reading->maps[0], KeyRange(first, kBatchRows / 2),
                                     Tensor::Scalar(-1.F), counts));
        for (const float value : found.values.values<float>()) seen.insert(value);
        if (std::exchange(first_try, false)) between();
      }
      return absl::OkStatus();
    }));
    return seen;
  }

  void ExpectWholeExport() const {
    const auto cursor = Must(Must(store_->Open({}, "m"))->Scan({}));
    const TestStore::Cells cells = TestStore::ReadAll(*cursor);
    EXPECT_EQ(cursor->info().size, cells.size());
    EXPECT_THAT(cells.size(), ::testing::AnyOf(0, kBatchRows));
    for (const auto& [key, value] : cells) ASSERT_EQ(value, cells.begin()->second);
  }
};

TEST_P(Batches, AReadThatOneOverlapsSeesAllOfItOrNone) {
  const auto insert = [&] { ASSERT_OK(store_.On("m", BatchInsert, Filled(0, kBatchRows, 2, 1))); };
  const auto erase = [&] { ASSERT_OK(store_.On("m", BatchErase, KeyRange(0, kBatchRows))); };
  EXPECT_THAT(Must(ReadInHalves(insert)), ::testing::SizeIs(1));
  EXPECT_THAT(Must(ReadInHalves(erase)), ::testing::SizeIs(1));
  EXPECT_THAT(Must(ReadInHalves(insert)), ::testing::SizeIs(1));
  EXPECT_THAT(Must(ReadInHalves()), ::testing::ElementsAre(1));
}

// The writers never pause, and stop only once the readers have done.
TEST_P(Batches, ThatRaceAreWholeForLookupsAndExportsAndFailNone) {
  std::atomic<bool> done = false;
  std::vector<std::jthread> writers;
  writers.reserve(3);
  for (unsigned seed = 0; seed < 3; ++seed) {
    writers.emplace_back([&, seed] {
      for (std::mt19937 random(seed); !done;) {
        if (random() % 4 == 0) {
          EXPECT_THAT(store_.On("m", BatchErase, KeyRange(0, kBatchRows)).value_or(1),
                      ::testing::AnyOf(0, kBatchRows));
        }
        const auto value = static_cast<float>(random() % 1'000'000);
        EXPECT_OK(store_.On("m", BatchInsert, Filled(0, kBatchRows, 2, value)));
      }
    });
  }
  for (int read = 0; read < 30; ++read) {
    EXPECT_THAT(ReadInHalves().value_or(std::set<float>()), ::testing::SizeIs(1));
    if (read % 15 == 7) ExpectWholeExport();
  }
  done = true;
  writers.clear();
  Restart();
  ExpectWholeExport();
}

TEST_P(Batches, MayBeLargerThanAnApplyChanges) {
  constexpr int64_t kManyRows = kMostChangedKeys + 1;
  ASSERT_OK(store_.On("m", BatchInsert, Filled(0, kManyRows, 2, 1)));
  EXPECT_EQ(store_.Info("m").size, kManyRows);
  EXPECT_EQ(Must(store_.On("m", BatchErase, KeyRange(1, kManyRows))), kManyRows - 1);

  constexpr int64_t kWidth = kMiB / sizeof(float);
  constexpr int64_t kWideRows = kMostChangedBytes / kMiB + 1;
  ASSERT_OK(store_.Import({"wide", FloatRows(kWidth)}));
  ASSERT_OK(store_.On("wide", BatchInsert, Filled(0, kWideRows, kWidth, 1)));
  EXPECT_EQ(store_.Info("wide").size, kWideRows);
}

RUN_ON_EVERY_STORE(Batches);

}  // namespace
}  // namespace tensorops
