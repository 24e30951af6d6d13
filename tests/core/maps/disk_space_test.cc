#include <random>
#include <thread>

#include "tests/core/maps/faulty_disk.h"
#include "tests/core/maps/test_store.h"

namespace tensorops {
namespace {

constexpr int64_t kRowWidth = 254;
constexpr size_t kRowBytes = 1024;
// It must cover what a checkpoint and an import have buffered, which the disk does not show yet.
constexpr size_t kReserve = 4 * kMiB;
constexpr size_t kSlack = 512 * kKiB;

// A small disk, with a reserve and a slack that are small in proportion.
class DiskSpace : public ::testing::Test {
 protected:
  void SetUp() override {
    disk_->root = directory_.path();
    disk_->capacity = 1024 * kMiB;
    store_.options.checkpoint_slack_bytes = kSlack;
    store_.disk = {.path = directory_ / "store",
                   .reserve_bytes = kReserve,
                   .repair_interval = {},
                   .env = env_.get()};
    ASSERT_OK(store_.Open());
  }

  absl::Status Import(const std::string& name, int64_t rows) {
    std::vector<MapEntries> chunks;
    for (int64_t first = 0; first < rows; first += 100) {
      chunks.push_back(Filled(first, 100, kRowWidth, 0));
    }
    return store_.Import({name, FloatRows(kRowWidth), true}, chunks).status();
  }
  absl::Status Write(const std::string& name, int64_t first, float value = 1) {
    return store_.On(name, BatchInsert, Filled(first, 100, kRowWidth, value));
  }
  size_t Free() { return disk_->capacity - std::min<size_t>(disk_->capacity, disk_->Used()); }
  void ExpectSameAfterRestart() {
    const auto served = store_.Everything();
    ASSERT_OK(store_.Open());
    EXPECT_TRUE(store_.Everything() == served);
  }

  TempDir directory_;
  std::shared_ptr<FaultyDisk> disk_ = std::make_shared<FaultyDisk>();
  std::unique_ptr<rocksdb::Env> env_ = rocksdb::NewCompositeEnv(disk_);
  TestStore store_;
};

TEST_F(DiskSpace, OverwritesNeverFillADiskOfTheStatedSize) {
  const std::map<std::string, int64_t> maps = {{"a", 6'000}, {"b", 3'000}, {"c", 500}};
  for (const auto& [name, rows] : maps) ASSERT_OK(Import(name, rows));
  const size_t needed = store_->disk_health()->needed_bytes;
  EXPECT_EQ(needed, 9'500 * kRowBytes * 9 / 8 + 6'000 * kRowBytes + 3 * (kSlack / 16 + kMiB) +
                        2 * kReserve);
  disk_->capacity = needed;
  {
    std::vector<std::jthread> writers;
    writers.reserve(maps.size());
    for (const auto& map : maps) {
      writers.emplace_back([&] {
        std::mt19937 random(1);
        for (int i = 0; i < 200; ++i) {
          const auto first = static_cast<int64_t>(random() % (map.second - 100));
          ASSERT_OK(Write(map.first, first, static_cast<float>(i)));
        }
      });
    }
  }
  EXPECT_OK(Import("a", 6'000));  // The same space serves to replace a map.
  ExpectSameAfterRestart();
}

TEST_F(DiskSpace, BuffersAreLargeOnlyWhileSpaceIsAmple) {
  const auto buffers_become = [&](size_t bytes) {
    return Soon([&] {
      std::filesystem::path newest;
      for (const auto& file : std::filesystem::directory_iterator(directory_ / "store/db")) {
        const std::filesystem::path& path = file.path();
        if (path.filename().string().starts_with("OPTIONS-") && !path.has_extension()) {
          newest = std::max(newest, path);
        }
      }
      return ReadFile(newest).find(fmt::format(" write_buffer_size={}\n", bytes)) !=
             std::string::npos;
    });
  };
  ASSERT_OK(Import("m", 1'000));
  for (const size_t capacity : {8192 * kMiB, 1024 * kMiB}) {
    disk_->capacity = capacity;
    EXPECT_TRUE(buffers_become(capacity > 4096 * kMiB ? kReserve / 4 : kReserve / 16));
    for (int i = 0; i < 10; ++i) ASSERT_OK(Write("m", 0, static_cast<float>(i)));
  }
  ExpectSameAfterRestart();
}

TEST_F(DiskSpace, WritersThatOutrunACheckpointWaitForIt) {
  constexpr int64_t kRows = 2'000;
  ASSERT_OK(Import("m", kRows));
  disk_->hold_snapshots = true;
  std::atomic<size_t> written = 0;
  std::jthread writer([&] {
    for (int i = 0; i < 200; ++i, written += 100 * kRowBytes) ASSERT_OK(Write("m", 0));
  });
  const size_t allowed = kRows * kRowBytes + kSlack;
  EXPECT_TRUE(Soon([&] { return written > allowed; }));
  std::this_thread::sleep_for(std::chrono::milliseconds(200));
  EXPECT_LE(written, allowed + 100 * kRowBytes);
  disk_->hold_snapshots = false;
  writer.join();
  EXPECT_LE(disk_->most_used, 3 * kRows * kRowBytes + kSlack + 2 * kReserve);
  ExpectSameAfterRestart();
}

TEST_F(DiskSpace, ErasesStopShortOfTheSpaceThatADeletionNeeds) {
  disk_->capacity = 12 * kMiB;
  ASSERT_OK(Import("m", 0));
  int64_t rows = 0;
  absl::Status status;
  while ((status = Write("m", rows)).ok()) rows += 100;
  EXPECT_THAT(status, Fails(Reason::kStoreFull, "delete a map"));
  EXPECT_GT(rows * kRowBytes, 7 * kMiB);
  // Absent keys free nothing.
  int erases = 0;
  while ((status = store_.On("m", BatchErase, KeyRange(rows, 10'000)).status()).ok()) ++erases;
  EXPECT_GT(erases, 0);
  EXPECT_THAT(MessageOf(status), ::testing::HasSubstr("disk is full"));

  ExpectSameAfterRestart();
  ASSERT_OK(store_->Delete({}, "m", 0));
  EXPECT_GT(Free(), 9 * kMiB);
  ASSERT_OK(Import("m", 100));
  EXPECT_OK(Write("m", 0));
  ExpectSameAfterRestart();
}

TEST_F(DiskSpace, ErasingMostOfAMapFreesAFullDisk) {
  ASSERT_OK(Import("m", 6'000));
  disk_->capacity = disk_->Used() + kReserve;
  ASSERT_THAT(Write("m", 0), Fails(Reason::kStoreFull, ""));
  ASSERT_OK(store_.On("m", BatchErase, KeyRange(500, 5'500)));
  EXPECT_OK(Write("m", 0));
  EXPECT_GT(Free(), 5 * kMiB);
  ExpectSameAfterRestart();
}

TEST_F(DiskSpace, AMapCanBeDeletedFromADiskThatOthersHaveFilled) {
  for (const bool killed : {false, true}) {
    SCOPED_TRACE(killed);
    disk_->capacity = 1024 * kMiB;
    ASSERT_OK(Import("large", 6'000));
    ASSERT_OK(Import("small", 100));
    // More in the write-ahead log than the ballast has space to flush.
    for (int i = 0; i < 2; ++i) ASSERT_OK(Write("small", 100 + 100 * i));
    if (killed) {
      std::filesystem::copy(store_.disk.path, directory_ / "copy",
                            std::filesystem::copy_options::recursive);
      store_.Close();
      std::filesystem::remove_all(std::exchange(store_.disk.path, directory_ / "copy"));
    }
    disk_->capacity = disk_->Used();
    if (killed) {
      ASSERT_OK(store_.Open());
    }
    EXPECT_THAT(Write("small", 0), Fails(Reason::kStoreFull, ""));
    ASSERT_OK(store_->Delete({}, "large", 0));
    // The deletion sets off a flush, and if that meets the disk still full, one write pays for it.
    if (const absl::Status first = Write("small", 0); !first.ok()) {
      EXPECT_THAT(first, Fails(Reason::kStoreUnavailable, "full"));
    }
    EXPECT_OK(Write("small", 0));
    EXPECT_EQ(store_.Info("small").size, 300);
    EXPECT_TRUE(std::filesystem::exists(store_.disk.path + "/BALLAST"));
    ExpectSameAfterRestart();
  }
}

TEST_F(DiskSpace, HealthFollowsTheDiskWithoutAnyWrite) {
  ASSERT_OK(Import("m", 1'000));
  disk_->capacity = 100 * kMiB;
  EXPECT_TRUE(Soon([&] {
    const DiskHealth health = *store_->disk_health();
    return health.used_bytes == disk_->Used() && health.free_bytes == Free();
  }));
}

}  // namespace
}  // namespace tensorops
