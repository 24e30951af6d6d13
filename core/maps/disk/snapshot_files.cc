#include "core/maps/disk/snapshot_files.h"

#include <fcntl.h>
#include <rocksdb/sst_file_reader.h>
#include <rocksdb/sst_file_writer.h>
#include <unistd.h>

#include <future>
#include <utility>
#include <vector>

#include "core/base/bytes.h"
#include "core/base/status.h"
#include "core/maps/disk/database.h"
#include "core/maps/disk/files.h"
#include "core/maps/disk/record_runs.h"
#include "core/maps/disk/records.h"
#include "core/runtime/thread_pool.h"

namespace tensorops::disk {
namespace {

namespace fs = std::filesystem;

class TableFileWriter final : public SnapshotWriter {
 public:
  TableFileWriter(fs::path path, std::string key_prefix, rocksdb::Env* env, Volume& volume,
                  WritePurpose purpose)
      : path_(std::move(path)),
        key_prefix_(std::move(key_prefix)),
        options_(DatabaseOptions(env)),
        volume_(volume),
        purpose_(purpose) {}

  ~TableFileWriter() override {
    if (!file_) return;
    const Volume::Operation operation(volume_);
    file_.reset();
    std::error_code ignored;  // The next start deletes what no catalogue names.
    fs::remove(path_, ignored);
  }

  absl::Status Add(const Rows& rows) override {
    const std::string record = EncodeMutation({Mutation::Kind::kInsert, rows});
    RETURN_IF_ERROR(volume_.CheckSpace(purpose_, record.size()));
    ThreadPool::GiveWay();
    const Volume::Operation operation(volume_);
    if (!file_) {
      file_.emplace(rocksdb::EnvOptions(options_), options_);
      RETURN_IF_ERROR(ToStatus(file_->Open(path_)));
    }
    return ToStatus(file_->Put(ExtendKey(key_prefix_, chunks_++), record));
  }

  absl::StatusOr<uint64_t> Finish() override {
    if (!file_) return 0;
    const Volume::Operation operation(volume_);
    RETURN_IF_ERROR(ToStatus(file_->Finish()));  // This syncs the file, but not its name.
    std::unique_ptr<rocksdb::Directory> directory;
    RETURN_IF_ERROR(ToStatus(options_.env->NewDirectory(path_.parent_path(), &directory)));
    RETURN_IF_ERROR(ToStatus(directory->Fsync()));
    file_.reset();
    return chunks_;
  }

 private:
  const fs::path path_;
  const std::string key_prefix_;
  const rocksdb::Options options_;
  Volume& volume_;
  const WritePurpose purpose_;
  // Set while there is an unfinished file.
  std::optional<rocksdb::SstFileWriter> file_;
  uint64_t chunks_ = 0;
};

// Applies a snapshot's chunks on a second thread, a batch at a time, while the first reads the
// next.
//
// It also drops what has been read from the system's cache. Nothing will read it again, and the
// cache would otherwise take as much fresh memory as the rows do, which a virtual machine is slow
// to give.
class SnapshotLoader {
 public:
  SnapshotLoader(const fs::path& path, absl::FunctionRef<absl::Status(const Mutation&)> apply)
      : file_(open(path.c_str(), O_RDONLY | O_CLOEXEC)), apply_(apply) {}
  SnapshotLoader(const SnapshotLoader&) = delete;
  ~SnapshotLoader() { close(file_); }

  absl::Status Add(const Mutation& chunk) {
    constexpr size_t kBatchBytes = 4 * kMiB;
    batch_.push_back(chunk);
    read_bytes_ += chunk.rows.keys.bytes() + chunk.rows.values.bytes();
    if (read_bytes_ - started_bytes_ < kBatchBytes) return absl::OkStatus();
    started_bytes_ = read_bytes_;
    posix_fadvise(file_, 0, static_cast<off_t>(read_bytes_), POSIX_FADV_DONTNEED);
    RETURN_IF_ERROR(AwaitBatch());
    applied_ = std::async(std::launch::async,
                          [this, batch = std::exchange(batch_, {})] { return ApplyAll(batch); });
    return absl::OkStatus();
  }
  absl::Status Finish() {
    RETURN_IF_ERROR(AwaitBatch());
    return ApplyAll(batch_);
  }

 private:
  absl::Status AwaitBatch() { return applied_.valid() ? applied_.get() : absl::OkStatus(); }
  absl::Status ApplyAll(const std::vector<Mutation>& batch) const {
    for (const Mutation& chunk : batch) RETURN_IF_ERROR(apply_(chunk));
    return absl::OkStatus();
  }

  // Only for advice, so it may have failed to open.
  const int file_;
  const absl::FunctionRef<absl::Status(const Mutation&)> apply_;
  std::vector<Mutation> batch_;
  size_t read_bytes_ = 0;
  size_t started_bytes_ = 0;
  // Last, because destroying it waits for the thread.
  std::future<absl::Status> applied_;
};

}  // namespace

fs::path SnapshotFiles::PathOf(uint64_t map_id, uint64_t generation) const {
  return directory_ / fmt::format("{}-{}.sst", map_id, generation);
}

std::unique_ptr<SnapshotWriter> SnapshotFiles::NewWriter(uint64_t map_id, uint64_t generation,
                                                         Volume& volume) const {
  return std::make_unique<TableFileWriter>(
      PathOf(map_id, generation), MakeKey(kSnapshotPrefix, {map_id, generation}), env_, volume,
      generation == 0 ? WritePurpose::kNewRows : WritePurpose::kCheckpoint);
}

absl::Status SnapshotFiles::Replay(const StoredMap& map,
                                   absl::FunctionRef<absl::Status(const Mutation&)> apply) const {
  const Checkpoint& checkpoint = map.checkpoint;
  if (checkpoint.chunks == 0) return absl::OkStatus();
  const fs::path path = PathOf(map.record.id, checkpoint.generation);
  rocksdb::SstFileReader reader(DatabaseOptions(env_));
  RETURN_IF_ERROR(ToStatus(reader.Open(path)));
  SnapshotLoader loader(path, apply);
  const std::unique_ptr<rocksdb::Iterator> records(reader.NewIterator({}));
  ASSIGN_OR_RETURN(
      const LogEnd end,
      ReplayRecords(*records, MakeKey(kSnapshotPrefix, {map.record.id, checkpoint.generation}), {},
                    map.record.codec().layout(),
                    [&](const Mutation& chunk) { return loader.Add(chunk); }));
  RETURN_IF_ERROR(loader.Finish());
  const uint64_t chunks = end.next_write;
  if (chunks == checkpoint.chunks) return absl::OkStatus();
  return Error(absl::StatusCode::kDataLoss, "it has {} of {} chunks", chunks, checkpoint.chunks);
}

std::set<uint64_t> SnapshotFiles::Ids() const {
  std::set<uint64_t> ids;
  for (const auto& [id, path] : NumberedFiles(directory_, ".sst")) ids.insert(id);
  return ids;
}

void SnapshotFiles::Discard(const Discards& discards) const {
  for (const auto& [id, path] : NumberedFiles(directory_, ".sst")) {
    const auto discard = discards.find(id);
    if (discard == discards.end()) continue;
    if (discard->second && path == PathOf(id, discard->second->generation)) continue;
    std::error_code ignored;
    fs::remove(path, ignored);
  }
}

}  // namespace tensorops::disk
