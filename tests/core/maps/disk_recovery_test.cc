#include <random>

#include "core/maps/disk/files.h"
#include "core/maps/disk/salvage.h"
#include "core/maps/disk/write_ahead_log.h"
#include "tests/core/maps/test_store.h"

namespace tensorops {
namespace {

namespace fs = std::filesystem;
using Code = absl::StatusCode;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

constexpr size_t kPage = 4096;
constexpr int64_t kWidth = 254;

class DiskRecovery : public ::testing::Test {
 protected:
  void SetUp() override {
    store_.disk.path = directory_ / "store";
    ASSERT_OK(store_.Open());
    ASSERT_OK(store_.Import({"m", FloatRows(kWidth)}));
  }

  // Adds rows of 1 KiB each.
  void Grow(int64_t rows) {
    ASSERT_OK(store_.On("m", BatchInsert, Filled(store_.Info("m").size, rows, kWidth, 1)));
  }
  // What a kill at this moment would leave.
  std::string Killed() {
    std::string copy = directory_ / std::to_string(++copies_);
    fs::copy(store_.disk.path, copy, fs::copy_options::recursive);
    return copy;
  }
  static fs::path Newest(const std::string& directory, std::string_view suffix) {
    return disk::NumberedFiles(directory, suffix).back().second;
  }
  static void Zero(const fs::path& path, size_t offset, size_t count) {
    std::string bytes = ReadFile(path);
    count = std::min(count, bytes.size() - offset);
    WriteFile(path, bytes.replace(offset, count, count, '\0'));
  }
  SalvageReport SalvageInto(TestStore& saved, const std::string& from) {
    const auto before = FilesUnder(from);
    saved.disk.path = from + ".saved";
    SalvageReport report = Must(Salvage(from, saved.disk.path));
    EXPECT_TRUE(FilesUnder(from) == before);
    EXPECT_OK(saved.Open());
    return report;
  }

  TempDir directory_;
  int copies_ = 0;
  TestStore store_;
};

TEST_F(DiskRecovery, AnUnwrittenPagePastSyncedIsCutOffAndOneBeforeItIsRefused) {
  Grow(20);
  const std::string synced = ReadFile(store_.disk.path + "/SYNCED");
  // The size of the log after each write, and the map's.
  std::map<size_t, int64_t> rows_at;
  std::mt19937 random(1);
  for (int write = 0; write < 5; ++write) {
    if (write != 0) Grow(write == 2 ? 40 : 1 + static_cast<int64_t>(random() % 9));
    rows_at[fs::file_size(Newest(store_.disk.path + "/db", ".log"))] = store_.Info("m").size;
  }
  // Whole pages, and pages that were on the disk up to the end of an earlier write.
  std::set<size_t> tears;
  for (size_t page = 0; page < rows_at.rbegin()->first; page += kPage) tears.insert(page);
  for (const auto& [size, rows] : rows_at) tears.insert(size);
  tears.erase(rows_at.rbegin()->first);

  for (const size_t tear : tears) {
    SCOPED_TRACE(tear);
    TestStore torn;
    torn.disk.path = Killed();
    WriteFile(torn.disk.path + "/SYNCED", synced);
    const fs::path log = Newest(torn.disk.path + "/db", ".log");
    Zero(log, tear, kPage - tear % kPage);
    const std::string bytes = ReadFile(log);
    if (tear < rows_at.begin()->first) {
      const auto files = FilesUnder(torn.disk.path);
      EXPECT_THAT(torn.Open(),
                  Fails(Code::kDataLoss, "tensorops-server salvage " + torn.disk.path));
      EXPECT_TRUE(FilesUnder(torn.disk.path) == files);
      continue;
    }
    const auto [kept_bytes, kept_rows] = *std::prev(rows_at.upper_bound(tear));
    ASSERT_OK(torn.Open());
    EXPECT_EQ(torn.Info("m").size, kept_rows);
    const auto aside = FilesUnder(torn.disk.path + "/cut");
    ASSERT_EQ(aside.size(), 1);
    EXPECT_TRUE(aside.begin()->second == bytes.substr(kept_bytes));
    ASSERT_OK(torn.On("m", BatchInsert, Filled(-1, 1, kWidth, 2)));
    ASSERT_OK(torn.Open());
    EXPECT_EQ(torn.Info("m").size, kept_rows + 1);
  }
}

TEST_F(DiskRecovery, ALogAfterOneThatLostItsEndIsCutOffToo) {
  Grow(1);
  const std::string synced = ReadFile(store_.disk.path + "/SYNCED");
  for (int write = 0; write < 2; ++write) Grow(1);
  // A store without space keeps its old log, and starts another.
  store_.disk.path = Killed();
  store_.disk.reserve_bytes = SIZE_MAX;
  const fs::path old_log = Newest(store_.disk.path + "/db", ".log").filename();
  ASSERT_OK(store_.Open());
  ASSERT_OK(store_.On("m", BatchErase, KeyRange(0, 1)));

  TestStore torn;
  torn.disk.path = Killed();
  const fs::path log = torn.disk.path / ("db" / old_log);
  fs::resize_file(log, Must(disk::ReadLog(log)).batches.back().offset);
  EXPECT_THAT(torn.Open(), Fails(Code::kDataLoss, "was acknowledged"));
  WriteFile(torn.disk.path + "/SYNCED", synced);
  ASSERT_OK(torn.Open());
  EXPECT_EQ(Must(torn.On("m", StackKeys, std::nullopt)), KeyRange(0, 2));
}

TEST_F(DiskRecovery, SalvageCopiesASoundDirectoryWhole) {
  for (const std::string& from : {std::string(TENSOROPS_FIXTURES "/format-1"), Killed()}) {
    store_.Close();
    store_.disk.path = from;
    store_.disk.path = Killed();
    TestStore saved;
    EXPECT_TRUE(SalvageInto(saved, store_.disk.path).whole());
    ASSERT_OK(store_.Open());
    EXPECT_TRUE(saved.Everything() == store_.Everything());
  }
}

TEST_F(DiskRecovery, SalvageSavesAllButTheDamagedRecordsAndNamesThem) {
  // Each record of 100 rows fills a block of a table file.
  std::vector<MapEntries> chunks;
  for (int64_t first = 0; first < 500; first += 100) {
    chunks.push_back(Filled(first, 100, kWidth, 1));
  }
  ASSERT_OK(store_.Import({"m", FloatRows(kWidth), true}, chunks));
  ASSERT_OK(store_.Import({"sound"}));
  ASSERT_OK(store_.Put("sound", Tensor::Scalar(1), Tensor::Scalar(2)));
  for (int write = 0; write < 10; ++write) {
    if (write == 5) {
      ASSERT_OK(store_.Open());  // Moves the writes so far from the log to a table file.
    }
    Grow(100);
  }
  const std::string from = Killed();
  Zero(Newest(from + "/bases", ".sst"), 150 * kKiB, kPage);
  Zero(Newest(from + "/db", ".sst"), 250 * kKiB, kPage);
  Zero(Newest(from + "/db", ".log"), 350 * kKiB, kPage);

  TestStore saved;
  const SalvageReport report = SalvageInto(saved, from);
  EXPECT_FALSE(report.whole());
  ASSERT_EQ(report.maps.size(), 2);
  EXPECT_THAT(report.maps[0].losses,
              ElementsAre("snapshot chunks 1 to 1", "writes 2 to 2", "writes 8 to 8"));
  EXPECT_THAT(report.maps[1].losses, IsEmpty());
  for (const int64_t lost : {100, 700, 1'300}) {
    ASSERT_OK(store_.On("m", BatchErase, KeyRange(lost, 100)));
  }
  EXPECT_TRUE(saved.Everything() == store_.Everything());
}

TEST_F(DiskRecovery, SalvageNeedsNoManifest) {
  Grow(10);
  store_.Close();
  fs::remove(store_.disk.path + "/db/CURRENT");
  TestStore saved;
  EXPECT_FALSE(SalvageInto(saved, store_.disk.path).whole());
  EXPECT_EQ(saved.Info("m").size, 10);
}

TEST_F(DiskRecovery, SalvageRefusesToTouchWhatItShouldNot) {
  const std::string from = Killed();
  const std::string to = directory_ / "new";
  EXPECT_THAT(Salvage(store_.disk.path, to), Fails(Code::kFailedPrecondition, "another server"));
  EXPECT_THAT(Salvage(to, from), Fails(Code::kFailedPrecondition, "cannot open"));
  EXPECT_THAT(Salvage(from + "/db", to), Fails(Code::kFailedPrecondition, "not a tensorops"));
  EXPECT_THAT(Salvage(from, from + "/"), Fails(Code::kInvalidArgument, "must not change"));
  EXPECT_THAT(Salvage(from, from + "/new"), Fails(Code::kInvalidArgument, "must not change"));
  EXPECT_THAT(Salvage(from, Killed()), Fails(Code::kInvalidArgument, "not empty"));
  WriteFile(from + "/FORMAT", "tensorops-maps 99\n");
  EXPECT_THAT(Salvage(from, to), Fails(Code::kFailedPrecondition, "newer server"));
  EXPECT_FALSE(fs::exists(to));
}

}  // namespace
}  // namespace tensorops
