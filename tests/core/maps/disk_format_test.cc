#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <random>
#include <thread>

#include "core/maps/disk/salvage.h"
#include "tests/core/maps/faulty_disk.h"
#include "tests/core/maps/test_store.h"

namespace tensorops {
namespace {

namespace fs = std::filesystem;
using Code = absl::StatusCode;
using Text = std::string_view;

size_t BytesUnder(const fs::path& directory) {
  size_t total = 0;
  for (const auto& [name, bytes] : FilesUnder(directory)) total += bytes.size();
  return total;
}

class DiskFormat : public ::testing::Test {
 protected:
  void SetUp() override {
    store_.disk.path = directory_ / "store";
    ASSERT_OK(store_.Open());
  }

  // What a kill at this moment would leave.
  std::string CopyFiles(const std::string& from) {
    std::string copy = directory_ / std::to_string(++copies_);
    fs::copy(from, copy, fs::copy_options::recursive);
    return copy;
  }

  static absl::Status OpenUnchanged(const std::string& path) {
    const auto before = FilesUnder(path);
    TestStore store;
    store.disk.path = path;
    absl::Status status = store.Open();
    EXPECT_TRUE(FilesUnder(path) == before);
    return status;
  }

  TempDir directory_;
  int copies_ = 0;
  TestStore store_;
};

TEST_F(DiskFormat, RefusesASecondServerANewerFormatAndAStrangersDirectory) {
  EXPECT_THAT(OpenUnchanged(store_.disk.path), Fails(Code::kFailedPrecondition, "another server"));
  store_.Close();
  WriteFile(store_.disk.path + "/FORMAT", "tensorops-maps 4\n");
  EXPECT_THAT(OpenUnchanged(store_.disk.path),
              Fails(Code::kFailedPrecondition, "format version 4"));
  fs::remove(store_.disk.path + "/FORMAT");
  fs::remove(store_.disk.path + "/LOCK");
  EXPECT_THAT(OpenUnchanged(store_.disk.path), Fails(Code::kFailedPrecondition, "not empty"));
}

// As a server on another machine appears over NFS, where a directory's lock excludes nothing.
TEST_F(DiskFormat, TheLockFileAloneKeepsOutASecondServerAndSalvage) {
  ASSERT_OK(store_.Import({"m", FloatRows(4)}, {Filled(0, 200, 4, 1)}));
  const int own_lock = open((store_.disk.path + "/LOCK").c_str(), O_RDWR | O_CLOEXEC);
  EXPECT_NE(flock(own_lock, LOCK_SH | LOCK_NB), 0);
  store_.Close();
  ASSERT_EQ(flock(own_lock, LOCK_EX | LOCK_NB), 0);
  const auto refused = Fails(Code::kFailedPrecondition, "another server");
  EXPECT_THAT(OpenUnchanged(store_.disk.path), refused);
  EXPECT_THAT(Salvage(store_.disk.path, directory_ / "saved"), refused);
  close(own_lock);
  EXPECT_OK(store_.Open());
}

TEST_F(DiskFormat, AFirstStartThatWasCutShortBeginsAgain) {
  store_.Close();
  fs::rename(store_.disk.path + "/FORMAT", store_.disk.path + "/FORMAT.new");
  EXPECT_OK(store_.Open());
}

// Some damage hits bytes that nothing reads. All other damage must be refused, never half-opened.
TEST_F(DiskFormat, DamageToAnyFileIsRefusedOrHarmless) {
  ASSERT_OK(store_.Import({"m", FloatRows(4)}, {Filled(0, 200, 4, 1), Filled(200, 200, 4, 2)}));
  for (int i = 0; i < 40; ++i) {
    if (i % 20 == 10) {
      ASSERT_OK(store_.Publish("p", {store_.Info("m").map_id}, std::string(500, 'x')));
    }
    if (i == 20) {
      ASSERT_OK(store_.Open());  // Moves the writes so far from the log to a table file.
    }
    ASSERT_OK(store_.On("m", BatchInsert, Filled(1000 + i, 1, 4, 3)));
  }
  const auto whole = store_.Everything();
  const std::string pristine = CopyFiles(store_.disk.path);
  std::mt19937 random(1);
  int refusals = 0;
  int salvages = 0;
  for (const auto& [name, bytes] : FilesUnder(pristine)) {
    for (int kind = 0; kind < 12 && !bytes.empty(); ++kind) {
      const size_t position = random() % bytes.size();
      SCOPED_TRACE(name + ", kind " + std::to_string(kind) + ", at " + std::to_string(position));
      TestStore damaged;
      damaged.disk.path = CopyFiles(pristine);
      const std::string path = damaged.disk.path + "/" + name;
      std::string changed = bytes;
      if (kind < 4) {
        changed.resize(kind == 1 ? 0 : position);
      } else {
        changed.replace(
            position, 4,
            std::string(std::min<size_t>(4, bytes.size() - position), kind % 2 ? '\x7f' : 0));
      }
      WriteFile(path, changed);
      if (kind == 0) fs::remove(path);

      const auto files = FilesUnder(damaged.disk.path);
      if (const absl::Status status = damaged.Open(); status.ok()) {
        EXPECT_TRUE(damaged.Everything() == whole);
      } else {
        ++refusals;
        EXPECT_THAT(std::string(status.message()), ::testing::ContainsRegex("damaged|FORMAT"));
        // Salvage claims to have saved everything only if it has, and invents nothing.
        TestStore saved;
        saved.disk.path = damaged.disk.path + ".saved";
        if (const auto report = Salvage(damaged.disk.path, saved.disk.path); report.ok()) {
          ++salvages;
          ASSERT_OK(saved.Open());
          EXPECT_TRUE(!report->whole() || saved.Everything() == whole);
          for (const auto& [map, rows] : saved.Everything()) {
            if (map.first == "p" && !report->damage.empty()) continue;  // It may be an older one.
            const TestStore::Cells& all = whole.at(map);
            EXPECT_TRUE(std::includes(all.begin(), all.end(), rows.begin(), rows.end()));
          }
        }
        EXPECT_TRUE(FilesUnder(damaged.disk.path) == files);
      }
    }
  }
  EXPECT_GE(refusals, 50);
  EXPECT_EQ(salvages, refusals);
}

TEST_F(DiskFormat, SalvageKeepsPipelinesAndOnlyTheDigestsThatHold) {
  store_.options.checkpoint_slack_bytes = 0;
  ASSERT_OK(store_.Open());
  ASSERT_OK(store_.Publish("p", {Must(store_.Stage(1, "kept"))}, "in a table file"));
  ASSERT_OK(store_.Open());
  ASSERT_OK(store_.Publish("p", {Must(store_.Stage(2, "stale"))}, "in the log", false));
  // The checkpoint leaves no write in the log.
  ASSERT_OK(store_.On("p.2.m0", BatchInsert, Filled(0, 10, 2, 3)));
  const std::string folded =
      fmt::format("{}/bases/{}-1.sst", store_.disk.path, store_.Info("p.2.m0").map_id);
  ASSERT_TRUE(Soon([&] { return fs::exists(folded); }));
  const auto whole = store_.Everything();
  store_.Close();

  TestStore saved;
  saved.disk.path = directory_ / "saved";
  const SalvageReport report = Must(Salvage(store_.disk.path, saved.disk.path));
  EXPECT_TRUE(report.whole());
  EXPECT_EQ(report.pipelines.at(0).versions, 2);
  ASSERT_OK(saved.Open());
  EXPECT_TRUE(saved.Everything() == whole);
  EXPECT_EQ(saved.Info("p.1.m0").digest, "kept");
  EXPECT_EQ(saved.Info("p.2.m0").digest, "");
}

TEST_F(DiskFormat, ARestartDiscardsWhatWasStaged) {
  const uint64_t id = Must(store_.Stage(1));
  ASSERT_FALSE(fs::is_empty(store_.disk.path + "/bases"));
  TestStore killed;
  killed.disk.path = CopyFiles(store_.disk.path);
  ASSERT_OK(killed.Open());
  EXPECT_TRUE(fs::is_empty(killed.disk.path + "/bases"));
  EXPECT_THAT(killed.Publish("p", {id}), Fails(Reason::kMapAbsent, "imported again"));
}

TEST_F(DiskFormat, AbandonedAndDeletedMapsLeaveNothing) {
  const size_t empty = BytesUnder(store_.disk.path) + 100'000;
  const MapEntries entries = Filled(0, 10'000, 64, 1);
  Budget budget;
  auto import = Must(store_->BeginImport({}, {"m", FloatRows(64)}));
  for (int i = 0; i < 3; ++i)
    ASSERT_OK(import->Add({}, Must(EncodeEntries(import->codec(), entries, budget))));
  ASSERT_GT(BytesUnder(store_.disk.path), 2 * kMiB);

  TestStore killed;
  killed.disk.path = CopyFiles(store_.disk.path);
  ASSERT_OK(killed.Open());
  EXPECT_LT(BytesUnder(killed.disk.path), empty);

  ASSERT_OK(store_.Import({"m", FloatRows(64)}));
  EXPECT_THAT(import->Commit({}), Fails(Code::kAlreadyExists, ""));
  killed.disk.path = CopyFiles(store_.disk.path);  // With a snapshot that no catalogue names.
  ASSERT_OK(killed.Open());
  EXPECT_LT(BytesUnder(killed.disk.path), empty);
  import.reset();
  EXPECT_LT(BytesUnder(store_.disk.path), empty);

  ASSERT_OK(store_.Import({"m", FloatRows(64), true}, {entries}));
  ASSERT_OK(store_.On("m", BatchInsert, entries));
  ASSERT_OK(store_->Delete({}, "m", 0));
  EXPECT_LT(BytesUnder(store_.disk.path), empty);
}

TEST_F(DiskFormat, CheckpointsDropOverwrittenRows) {
  store_.options.checkpoint_slack_bytes = 0;
  ASSERT_OK(store_.Open());
  ASSERT_OK(store_.Import({"m", FloatRows(64)}));
  int round = 0;
  const auto overwrite = [&] {
    EXPECT_OK(store_.On("m", BatchInsert, Filled(0, 4'000, 64, static_cast<float>(++round))));
  };
  while (round < 30) overwrite();
  // Checkpoints run in the background, and each write gives them another chance to catch up.
  while (BytesUnder(store_.disk.path) > 8 * kMiB && round < 200) {
    overwrite();
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
  EXPECT_LT(round, 200);
  ASSERT_OK(store_.Open());
  EXPECT_EQ(Must(store_.GetAll("m", KeyRange(0, 4'000))).values,
            Filled(0, 4'000, 64, static_cast<float>(round)).values);
}

// The directory is as a killed server left it, and must never be regenerated.
TEST_F(DiskFormat, OpensFormatVersion1) {
  store_.disk.path = CopyFiles(TENSOROPS_FIXTURES "/format-1");
  for (int start = 0; start < 2; ++start) {
    ASSERT_OK(store_.Open());
    std::vector<std::string> names;
    for (const MapInfo& info : Must(store_->List({}))) names.push_back(info.name);
    EXPECT_THAT(names,
                ::testing::ElementsAre("empty", "folded", "items", "pairs", "untyped", "words"));

    EXPECT_EQ(store_.Info("empty").size, 0);
    EXPECT_EQ(store_.Info("items").spec, FloatRows(2));
    EXPECT_EQ(store_.Info("items").size, 4);
    EXPECT_EQ(store_.Info("items").map_id, 14089669828246096357ULL);
    EXPECT_EQ(absl::ToUnixMicros(store_.Info("items").create_time), 1798205896151260);
    EXPECT_EQ(Must(store_.GetAll("items", Tensor::Vector<int64_t>({1, 3, -4, INT64_MAX}))).values,
              Shaped<float>({4, 2}, {10, 11, 3, 3.5, 4, 4.5, 5, 5.5}));
    EXPECT_EQ(Must(store_.GetAll("folded", KeyRange(0, 3))).values,
              Shaped<float>({3, 1}, {9, 8, 8}));
    EXPECT_EQ(Must(store_.GetAll("words", Tensor::Vector<Text>({"", Text("a\0b", 3)}))).values,
              Tensor::Vector<Text>({"nothing", "a value too long to lie inline"}));
    EXPECT_EQ(Must(store_.Get("pairs", Tensor::Vector<Text>({"ab", "c"}))), Tensor::Scalar(true));
    EXPECT_EQ(Must(store_.Get("untyped", Tensor::Scalar(7))), Shaped<Text>({1, 2}, {"x", "yz"}));
    EXPECT_EQ(Must(store_.Get("untyped", Tensor::Scalar(Text("k")))), Tensor::Vector({1.5, -0.0}));
  }
}

}  // namespace
}  // namespace tensorops
