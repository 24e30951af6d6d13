#include <thread>

#include "tests/core/maps/faulty_disk.h"
#include "tests/core/maps/test_store.h"

namespace tensorops {
namespace {

class DiskFaults : public ::testing::Test {
 protected:
  void SetUp() override {
    store_.disk = {.path = directory_ / "store",
                   .keep_ballast = false,
                   .repair_interval = {},
                   .env = env_.get()};
    ASSERT_OK(store_.Open());
    ASSERT_OK(store_.Import({"m", FloatRows(4)}, {Filled(0, 100, 4, 1)}));
  }

  TestStore::Contents AfterPowerLoss() {
    const TempDir scratch;
    TestStore copy;
    copy.disk.path = scratch / "store";
    disk_->CopySynced(store_.disk.path, copy.disk.path);
    const absl::Status opened = copy.Open();
    EXPECT_OK(opened);
    return opened.ok() ? copy.Everything() : TestStore::Contents();
  }

  TempDir directory_;
  std::shared_ptr<FaultyDisk> disk_ = std::make_shared<FaultyDisk>();
  std::unique_ptr<rocksdb::Env> env_ = rocksdb::NewCompositeEnv(disk_);
  TestStore store_;
};

std::vector<std::function<absl::Status()>> EveryKindOfWrite(TestStore& store) {
  return {
      [&] { return store.On("m", BatchInsert, Filled(50, 100, 4, 2)); },
      [&] { return store.On("m", BatchErase, KeyRange(0, 10)).status(); },
      [&] {
        return store.Import({"m", FloatRows(4), true}, {Filled(5, 20, 4, 3)}).status();
      },
      [&] {
        return store
            .Import({.map_name = "other", .spec = FloatRows(4), .replace = true, .position = 3})
            .status();
      },
      [&] {
        return store.Apply(
            {{"m", 0, KeyRange(5, 3), Filled(7, 30, 4, 5)}, {"other", 0, {}, Filled(0, 9, 4, 5)}},
            {4});
      },
      [&] {
        return store->Swap({}, std::vector<SwapPair>{{"m", "other"}}, false);
      },
      [&] { return store->Delete({}, "other", 0); },
      [&] {
        ASSIGN_OR_RETURN(const uint64_t id, store.Stage(4));
        return store.Publish("p", {id}, "first").status();
      },
      [&] { return store.Publish("p", {store.Info("m").map_id}, "second", false).status(); },
      [&] { return store.Activate("p", 2); },
      [&] { return store.Publish("p", {}, "in place of the first", true, 2).status(); },
      [&] {
        ASSIGN_OR_RETURN(const uint64_t source, store.Stage(5, "digest"));
        ASSIGN_OR_RETURN(const uint64_t copy, store->StageCopy({}, source, "digest"));
        return store.Publish("p", {copy}).status();
      },
      [&] { return store.Unpublish("p", 0); },
  };
}

TEST_F(DiskFaults, EveryAcknowledgedWriteSurvivesPowerLoss) {
  for (const auto& write : EveryKindOfWrite(store_)) {
    ASSERT_OK(write());
    EXPECT_TRUE(AfterPowerLoss() == store_.Everything());
  }
}

TEST_F(DiskFaults, WithoutSyncPowerLossCostsOnlyTheLatestWrites) {
  store_.disk.sync_writes = false;
  ASSERT_OK(store_.Open());
  const auto before = store_.Everything();
  ASSERT_OK(store_.On("m", BatchInsert, Filled(50, 100, 4, 2)));
  EXPECT_TRUE(AfterPowerLoss() == before);

  // A lost import is still damage, and its snapshot must not be taken for an orphan.
  ASSERT_OK(store_.Import({"n", FloatRows(4)}, {Filled(0, 5, 4, 2)}));
  TestStore copy;
  copy.disk.path = directory_ / "copy";
  disk_->CopySynced(store_.disk.path, copy.disk.path);
  for (const auto& file : std::filesystem::directory_iterator(directory_ / "copy/db")) {
    if (file.path().extension() == ".log") std::filesystem::resize_file(file, 0);
  }
  EXPECT_THAT(copy.Open(), Fails(absl::StatusCode::kDataLoss, "was acknowledged"));
}

TEST_F(DiskFaults, AFailedWriteChangesNothingAtWhateverStepTheDiskFails) {
  int failures = 0;
  for (const auto& write : EveryKindOfWrite(store_)) {
    for (int step = 0;; ++step, ++failures) {
      SCOPED_TRACE(step);
      const auto before = store_.Everything();
      disk_->operations_left = step;
      const absl::Status status = write();
      disk_->operations_left = -1;
      if (!status.ok()) {
        EXPECT_THAT(ReasonOf(status),
                    ::testing::AnyOf(Reason::kStoreFull, Reason::kStoreUnavailable))
            << status;
        ASSERT_TRUE(store_.Everything() == before);
      }
      // The next write repairs the store, and must not bring the failed one back.
      ASSERT_OK(store_.Import({"marker", {}, true}));
      const auto served = store_.Everything();
      ASSERT_OK(store_.Open());
      ASSERT_TRUE(store_.Everything() == served);
      if (status.ok()) break;
    }
  }
  EXPECT_GE(failures, 12);
}

TEST_F(DiskFaults, AFailedCompactionFailsALaterWriteAndLosesNothing) {
  disk_->full_for_compactions = true;
  // Each start leaves a file, and four of them call for a compaction.
  for (int start = 0; start < 5; ++start) ASSERT_OK(store_.Open());
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  int64_t rows = 100;
  absl::Status status;
  while ((status = store_.On("m", BatchInsert, Filled(rows, 1, 4, 2))).ok()) {
    ++rows;
    ASSERT_LT(std::chrono::steady_clock::now(), deadline) << "no compaction has failed";
  }
  EXPECT_THAT(MessageOf(status), ::testing::HasSubstr("disk is full"));
  EXPECT_EQ(store_.Info("m").size, rows);

  disk_->full_for_compactions = false;
  ASSERT_OK(store_.Import({"marker", {}, true}));
  const auto served = store_.Everything();
  ASSERT_OK(store_.Open());
  EXPECT_TRUE(store_.Everything() == served);
}

TEST_F(DiskFaults, AReplacementWhoseSyncFailedLeavesEitherMapWhole) {
  const auto import = Must(store_->BeginImport({}, {"m", FloatRows(4), true}));
  disk_->syncs_fail = true;
  EXPECT_THAT(import->Commit({}), Fails(Reason::kStoreUnavailable, "injected"));
  EXPECT_EQ(store_.Info("m").size, 100);
  // As if the process died now, with the unsynced catalogue in the log.
  TestStore copy;
  copy.disk.path = directory_ / "copy";
  std::filesystem::copy(store_.disk.path, copy.disk.path, std::filesystem::copy_options::recursive);
  ASSERT_OK(copy.Open());
  EXPECT_THAT(copy.Info("m").size, ::testing::AnyOf(0, 100));
}

TEST_F(DiskFaults, AFullDiskFailsWritesKeepsReadsAndHeals) {
  const auto before = store_.Everything();
  disk_->full = true;
  // The write that meets the full disk may have reached it. Later ones are not attempted.
  EXPECT_THAT(store_.On("m", BatchInsert, Filled(0, 5, 4, 2)),
              Fails(Reason::kStoreUnavailable, "full"));
  for (int attempt = 0; attempt < 3; ++attempt) {
    EXPECT_THAT(store_.On("m", BatchInsert, Filled(0, 5, 4, 2)), Fails(Reason::kStoreFull, "full"));
  }
  EXPECT_TRUE(store_.Everything() == before);
  ASSERT_OK(store_.Open());
  EXPECT_TRUE(store_.Everything() == before);
  disk_->full = false;
  EXPECT_OK(store_.On("m", BatchInsert, Filled(0, 5, 4, 2)));
}

TEST_F(DiskFaults, TheLastFreeSpaceIsKeptForDeleting) {
  store_.disk.reserve_bytes = SIZE_MAX;
  ASSERT_OK(store_.Open());
  EXPECT_THAT(store_.On("m", BatchInsert, Filled(0, 5, 4, 2)), Fails(Reason::kStoreFull, "kept"));
  EXPECT_THAT(store_.Import({"n", FloatRows(4)}, {Filled(0, 5, 4, 2)}),
              Fails(Reason::kStoreFull, ""));
  {
    // Their inserts queue behind each erase, and so share a group with the next one.
    const auto keep_inserting = [&](const std::stop_token& stop) {
      while (!stop.stop_requested())
        EXPECT_FALSE(store_.On("m", BatchInsert, Filled(0, 5, 4, 2)).ok());
    };
    const std::jthread inserters[] = {std::jthread(keep_inserting), std::jthread(keep_inserting)};
    for (int key = 0; key < 100; ++key) EXPECT_OK(store_.On("m", BatchErase, KeyRange(key, 1)));
  }
  EXPECT_OK(store_->Delete({}, "m", 0));
}

TEST_F(DiskFaults, WritersShareASyncThatReadersNeverWaitFor) {
  constexpr int kWriters = 16;
  const int syncs_before = disk_->log_syncs;
  disk_->hold_log_syncs = true;
  std::atomic<int> started = 0;
  std::vector<std::jthread> writers;
  writers.reserve(kWriters);
  for (int i = 0; i < kWriters; ++i) {
    writers.emplace_back([&, i] {
      ++started;
      EXPECT_OK(store_.On("m", BatchInsert, Filled(1000 + i, 1, 4, 2)));
    });
  }
  while (started < kWriters || disk_->log_syncs == syncs_before) std::this_thread::yield();
  EXPECT_EQ(store_.Everything().begin()->second.size(), 100);
  std::this_thread::sleep_for(std::chrono::milliseconds(200));  // For the last ones to queue.
  disk_->hold_log_syncs = false;
  writers.clear();
  EXPECT_EQ(store_.Info("m").size, 100 + kWriters);
  EXPECT_LE(disk_->log_syncs - syncs_before, kWriters / 2);
}

// Every kind of read, and the dropping of all that it took. It hangs if one waits for the disk.
void ReadInEveryWay(const TestStore& store) {
  for (const MapInfo& info : Must(store->List({}))) {
    const std::shared_ptr<Map> map = Must(store->OpenAll({}, {&info.name, 1})).front();
    EXPECT_EQ(store.Info(info.name).map_id, map->id());
    EXPECT_EQ(TestStore::ReadAll(*Must(map->Scan({}))).size(), info.size);
    const Tensor keys = Must(store.On(info.name, StackKeys, std::nullopt));
    if (info.size == 0) continue;
    EXPECT_OK(store.GetAll(info.name, keys));
    LookupCounts counts;
    EXPECT_OK(store.On(info.name, BatchLookup, keys, std::nullopt, counts, Pooling()));
  }
}

TEST_F(DiskFaults, NoReadWaitsForAStalledWriteAndHealthShowsIt) {
  for (const auto& write : EveryKindOfWrite(store_)) {
    std::atomic<bool> done = false;
    disk_->stalled = true;
    std::jthread writer([&] {
      EXPECT_OK(write());
      done = true;
    });
    EXPECT_TRUE(Soon([&] { return store_->disk_health()->oldest_operation.count() > 0.05; }));
    ReadInEveryWay(store_);
    EXPECT_FALSE(done);
    disk_->stalled = false;
    writer.join();
    EXPECT_TRUE(Soon([&] { return store_->disk_health()->oldest_operation.count() == 0; }));
  }
}

TEST_F(DiskFaults, NoReadWaitsForAStalledCheckpointAndHealthShowsIt) {
  store_.options.checkpoint_slack_bytes = 0;
  ASSERT_OK(store_.Open());
  disk_->hold_snapshots = true;
  EXPECT_OK(store_.On("m", BatchInsert, Filled(0, 100, 4, 2)));
  EXPECT_TRUE(Soon([&] { return disk_->held != 0; }));
  EXPECT_TRUE(Soon([&] { return store_->disk_health()->oldest_operation.count() > 0.05; }));
  ReadInEveryWay(store_);
  disk_->hold_snapshots = false;
}

TEST_F(DiskFaults, TheLastReaderOfADeletedMapLeavesTheDiskToAnotherThread) {
  std::shared_ptr<Map> map = Must(store_->Open({}, "m"));
  std::unique_ptr<MapCursor> cursor = Must(map->Scan({}));
  ASSERT_OK(store_->Delete({}, "m", 0));
  EXPECT_TRUE(std::filesystem::is_empty(directory_ / "store/bases"));
  OpContext context;
  ASSERT_OK(BatchInsert(context, *map, Filled(0, 5, 4, 2)));  // Leaves a log to be discarded.
  disk_->stalled = true;
  map.reset();
  EXPECT_EQ(TestStore::ReadAll(*cursor).size(), 100);
  cursor.reset();
  EXPECT_TRUE(Soon([&] { return store_->bytes_in_use() == 0; }));
  disk_->stalled = false;
}

TEST_F(DiskFaults, CloseMakesWritesDurableOrSaysThatItCouldNot) {
  store_.disk.sync_writes = false;
  ASSERT_OK(store_.Open());
  ASSERT_OK(store_.On("m", BatchInsert, Filled(50, 100, 4, 2)));
  EXPECT_OK(store_->Close());
  EXPECT_TRUE(AfterPowerLoss() == store_.Everything());
  EXPECT_THAT(store_.On("m", BatchErase, KeyRange(0, 1)),
              Fails(Reason::kStoreUnavailable, "closed"));

  for (std::atomic<bool>* fault : {&disk_->syncs_fail, &disk_->full}) {
    ASSERT_OK(store_.Open());
    ASSERT_OK(store_.On("m", BatchInsert, Filled(50, 100, 4, 3)));
    *fault = true;
    EXPECT_THAT(MessageOf(store_->Close()), ::testing::HasSubstr("could not flush"));
    *fault = false;
  }
}

}  // namespace
}  // namespace tensorops
