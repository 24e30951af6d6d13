#include "core/maps/disk/base_files.h"

#include <rocksdb/sst_file_reader.h>
#include <rocksdb/sst_file_writer.h>

#include <charconv>
#include <utility>
#include <vector>

#include "core/base/status.h"
#include "core/maps/disk/database.h"
#include "core/maps/disk/ranges.h"
#include "core/maps/disk/records.h"
#include "core/runtime/thread_pool.h"

namespace tensorops::disk {
namespace {

namespace fs = std::filesystem;

// Each base in the directory, with its map's id.
std::vector<std::pair<uint64_t, fs::path>> ListBases(const fs::path& directory) {
  std::vector<std::pair<uint64_t, fs::path>> bases;
  std::error_code error;
  for (fs::directory_iterator entry(directory, error); entry != fs::directory_iterator();
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    uint64_t id = 0;
    std::from_chars(name.data(), name.data() + name.size(), id);
    if (id != 0 && name.ends_with(".sst")) bases.emplace_back(id, entry->path());
  }
  return bases;
}

class TableFileWriter final : public BaseWriter {
 public:
  TableFileWriter(fs::path path, std::string key_prefix, rocksdb::Env* env,
                  std::function<absl::Status(size_t)> check_room)
      : path_(std::move(path)),
        key_prefix_(std::move(key_prefix)),
        options_(DatabaseOptions(env)),
        check_room_(std::move(check_room)) {}

  ~TableFileWriter() override {
    if (!file_) return;
    file_.reset();
    std::error_code ignored;  // The next start deletes what no catalogue names.
    fs::remove(path_, ignored);
  }

  absl::Status Add(const Rows& rows) override {
    const std::string record = EncodeMutation({Mutation::Kind::kInsert, rows});
    RETURN_IF_ERROR(check_room_(record.size()));
    ThreadPool::GiveWay();
    if (!file_) {
      file_.emplace(rocksdb::EnvOptions(options_), options_);
      RETURN_IF_ERROR(ToStatus(file_->Open(path_)));
    }
    return ToStatus(file_->Put(ExtendKey(key_prefix_, chunks_++), record));
  }

  absl::StatusOr<uint64_t> Finish() override {
    if (!file_) return 0;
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
  const std::function<absl::Status(size_t)> check_room_;
  // Set while there is an unfinished file.
  std::optional<rocksdb::SstFileWriter> file_;
  uint64_t chunks_ = 0;
};

}  // namespace

fs::path BaseFiles::PathOf(uint64_t map_id, uint64_t generation) const {
  return directory_ / fmt::format("{}-{}.sst", map_id, generation);
}

std::unique_ptr<BaseWriter> BaseFiles::NewWriter(
    uint64_t map_id, uint64_t generation, std::function<absl::Status(size_t)> check_room) const {
  return std::make_unique<TableFileWriter>(PathOf(map_id, generation),
                                           MakeKey(kBasePrefix, {map_id, generation}), env_,
                                           std::move(check_room));
}

absl::Status BaseFiles::Replay(const StoredMap& map,
                               absl::FunctionRef<absl::Status(const Mutation&)> apply) const {
  const Checkpoint& checkpoint = map.checkpoint;
  if (checkpoint.chunks == 0) return absl::OkStatus();
  rocksdb::SstFileReader reader(DatabaseOptions(env_));
  RETURN_IF_ERROR(ToStatus(reader.Open(PathOf(map.identity.id, checkpoint.generation))));
  const std::unique_ptr<rocksdb::Iterator> records(reader.NewIterator({}));
  ASSIGN_OR_RETURN(
      const uint64_t chunks,
      ReplayRecords(*records, MakeKey(kBasePrefix, {map.identity.id, checkpoint.generation}), 0,
                    RowLayout::Of(map.identity.spec), apply));
  if (chunks == checkpoint.chunks) return absl::OkStatus();
  return Error(absl::StatusCode::kDataLoss, "it has {} of {} chunks", chunks, checkpoint.chunks);
}

std::set<uint64_t> BaseFiles::Ids() const {
  std::set<uint64_t> ids;
  for (const auto& [id, path] : ListBases(directory_)) ids.insert(id);
  return ids;
}

void BaseFiles::Discard(const Discards& discards) const {
  for (const auto& [id, path] : ListBases(directory_)) {
    const auto discard = discards.find(id);
    if (discard == discards.end()) continue;
    if (discard->second && path == PathOf(id, discard->second->generation)) continue;
    std::error_code ignored;
    fs::remove(path, ignored);
  }
}

}  // namespace tensorops::disk
