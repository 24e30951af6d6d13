#include "core/maps/disk/base_files.h"

#include <rocksdb/sst_file_reader.h>
#include <rocksdb/sst_file_writer.h>

#include <utility>

#include "core/base/status.h"
#include "core/maps/disk/database.h"
#include "core/maps/disk/files.h"
#include "core/maps/disk/record_runs.h"
#include "core/maps/disk/records.h"
#include "core/runtime/thread_pool.h"

namespace tensorops::disk {
namespace {

namespace fs = std::filesystem;

class TableFileWriter final : public BaseWriter {
 public:
  TableFileWriter(fs::path path, std::string key_prefix, rocksdb::Env* env, Volume& volume,
                  RoomFor purpose)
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
    RETURN_IF_ERROR(volume_.CheckRoom(purpose_, record.size()));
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
  const RoomFor purpose_;
  // Set while there is an unfinished file.
  std::optional<rocksdb::SstFileWriter> file_;
  uint64_t chunks_ = 0;
};

}  // namespace

fs::path BaseFiles::PathOf(uint64_t map_id, uint64_t generation) const {
  return directory_ / fmt::format("{}-{}.sst", map_id, generation);
}

std::unique_ptr<BaseWriter> BaseFiles::NewWriter(uint64_t map_id, uint64_t generation,
                                                 Volume& volume) const {
  return std::make_unique<TableFileWriter>(PathOf(map_id, generation),
                                           MakeKey(kBasePrefix, {map_id, generation}), env_, volume,
                                           generation == 0 ? RoomFor::kNewRows : RoomFor::kFold);
}

absl::Status BaseFiles::Replay(const StoredMap& map,
                               absl::FunctionRef<absl::Status(const Mutation&)> apply) const {
  const Checkpoint& checkpoint = map.checkpoint;
  if (checkpoint.chunks == 0) return absl::OkStatus();
  rocksdb::SstFileReader reader(DatabaseOptions(env_));
  RETURN_IF_ERROR(ToStatus(reader.Open(PathOf(map.record.id, checkpoint.generation))));
  const std::unique_ptr<rocksdb::Iterator> records(reader.NewIterator({}));
  ASSIGN_OR_RETURN(
      const uint64_t chunks,
      ReplayRecords(*records, MakeKey(kBasePrefix, {map.record.id, checkpoint.generation}), 0,
                    map.record.codec().layout(), apply));
  if (chunks == checkpoint.chunks) return absl::OkStatus();
  return Error(absl::StatusCode::kDataLoss, "it has {} of {} chunks", chunks, checkpoint.chunks);
}

std::set<uint64_t> BaseFiles::Ids() const {
  std::set<uint64_t> ids;
  for (const auto& [id, path] : NumberedFiles(directory_, ".sst")) ids.insert(id);
  return ids;
}

void BaseFiles::Discard(const Discards& discards) const {
  for (const auto& [id, path] : NumberedFiles(directory_, ".sst")) {
    const auto discard = discards.find(id);
    if (discard == discards.end()) continue;
    if (discard->second && path == PathOf(id, discard->second->generation)) continue;
    std::error_code ignored;
    fs::remove(path, ignored);
  }
}

}  // namespace tensorops::disk
