#include "core/maps/disk/salvage.h"

#include <rocksdb/sst_file_reader.h>

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "core/base/bytes.h"
#include "core/base/status.h"
#include "core/maps/disk/database.h"
#include "core/maps/disk/directory.h"
#include "core/maps/disk/disk_journal.h"
#include "core/maps/disk/files.h"
#include "core/maps/disk/records.h"
#include "core/maps/disk/snapshot_files.h"

namespace tensorops::disk {
namespace {

namespace fs = std::filesystem;
using RecordVisitor = absl::FunctionRef<absl::Status(std::string_view key, std::string_view value)>;

// The two numbers that end the key of every record of rows, as one.
using KeyNumber = __uint128_t;

KeyNumber NumberOfKey(std::string_view key) {
  KeyNumber number = 0;
  for (const char byte : key) number = number << 8 | static_cast<uint8_t>(byte);
  return number;
}

// Shows the records under `prefix` in one table file, passing over blocks that cannot be read. Sets
// `damage` to the first thing that was wrong.
absl::Status ReadTable(const fs::path& path, const std::string& prefix, absl::Status& damage,
                       RecordVisitor visit) {
  rocksdb::SstFileReader reader(DatabaseOptions(nullptr));
  if (const rocksdb::Status opened = reader.Open(path); !opened.ok()) {
    damage.Update(ToStatus(opened));
    return absl::OkStatus();
  }
  std::unique_ptr<rocksdb::Iterator> records;
  const auto seek = [&](KeyNumber number) {
    records.reset(reader.NewIterator({}));
    records->Seek(ExtendKey(ExtendKey(prefix, static_cast<uint64_t>(number >> 64)),
                            static_cast<uint64_t>(number)));
    return records->status().ok();
  };
  KeyNumber bad = 0;
  for (seek(0);;) {
    for (; records->Valid() && records->key().starts_with(prefix); records->Next()) {
      RETURN_IF_ERROR(visit(records->key().ToStringView(), records->value().ToStringView()));
      bad = std::max(bad, NumberOfKey(records->key().ToStringView()));
    }
    if (records->status().ok()) return absl::OkStatus();
    damage.Update(ToStatus(records->status()));
    // Which keys the bad block had is unknown, so gallop past it and then close in on its end.
    KeyNumber step = 1;
    for (; !seek(bad + step); bad += step, step *= 2) {
      if (step > ~bad / 4) return absl::OkStatus();
    }
    KeyNumber good = bad + step;
    while (good - bad > 1) {
      const KeyNumber middle = bad + (good - bad) / 2;
      (seek(middle) ? good : bad) = middle;
    }
    seek(bad = good);
  }
}

std::optional<std::string> CatalogInTable(const fs::path& path) {
  rocksdb::SstFileReader reader(DatabaseOptions(nullptr));
  if (!reader.Open(path).ok()) return std::nullopt;
  const std::unique_ptr<rocksdb::Iterator> records(reader.NewIterator({}));
  records->Seek(kCatalogKey);
  if (!records->Valid() || records->key() != kCatalogKey) return std::nullopt;
  return records->value().ToString();
}

// Notes the gaps in a run of numbered records.
class Gaps {
 public:
  Gaps(std::string_view what, uint64_t first, SalvageReport::SavedMap& report)
      : what_(what), next_(first), report_(report) {}

  void Saved(uint64_t number) {
    End(number);
    next_ = number + 1;
    ++report_.records;
  }
  void End(uint64_t end) {
    if (end > next_) report_.losses.push_back(fmt::format("{} {} to {}", what_, next_, end - 1));
  }

 private:
  const std::string_view what_;
  uint64_t next_;
  SalvageReport::SavedMap& report_;
};

// What is readable of one map's log.
struct FoundLog {
  std::map<uint64_t, LoggedWrite> writes = {};
  // A write before this may be in the snapshot that was found.
  uint64_t snapshot_end = 0;
  // No change from this write on counts towards the map's position.
  uint64_t sound_end = 0;
};

// By map id.
using FoundLogs = std::map<uint64_t, FoundLog>;

// Whether a part of this ApplyChanges is lost, and all the others can still be left out.
bool MustBeLeftOut(const LoggedWrite& change, const FoundLogs& logs) {
  bool lost = false;
  for (const WriteAddress& part : change.parts) {
    const auto log = logs.find(part.map_id);
    if (log == logs.end()) continue;
    const auto write = log->second.writes.find(part.number);
    if (write != log->second.writes.end() && write->second.parts == change.parts) continue;
    if (part.number < log->second.snapshot_end) return false;
    lost = true;
  }
  return lost;
}

// A position promises that nothing before it is missing. So it stops at a map's first loss, and
// those of the maps that are changed along with it stop there too, to take the same replay.
void StopPositionsTogether(FoundLogs& logs) {
  const auto is_sound = [&](const WriteAddress& part) {
    const auto log = logs.find(part.map_id);
    return log == logs.end() || part.number < log->second.sound_end;
  };
  for (bool stopped = true; std::exchange(stopped, false);) {
    for (auto& [id, log] : logs) {
      for (const auto& [number, write] : log.writes) {
        if (number >= log.sound_end) break;
        if (std::all_of(write.parts.begin(), write.parts.end(), is_sound)) continue;
        log.sound_end = number;
        stopped = true;
      }
    }
  }
}

// Reads the database file by file, since through RocksDB one bad file would hide the others.
class Salvager final : private rocksdb::WriteBatch::Handler {
 public:
  Salvager(const Directory& from, Journal& to)
      : from_(from), snapshots_(from.snapshots(), nullptr), to_(to) {}

  absl::StatusOr<SalvageReport> Run() {
    OpenDatabase();
    ReadTables();
    ReadLogs();
    ASSIGN_OR_RETURN(StoredCatalog catalog, Catalog());
    std::set<uint64_t> unnamed = snapshots_.Ids();
    FoundLogs logs;
    for (StoredMap& map : catalog.maps) {
      unnamed.erase(map.record.id);
      SalvageReport::SavedMap& saved = report_.maps.emplace_back(SalvageReport::SavedMap{map.name});
      FoundLog& log = logs[map.record.id];
      ASSIGN_OR_RETURN(map.checkpoint.chunks, CopySnapshot(map, saved, log));
      FindLog(map, saved, log);
    }
    StopPositionsTogether(logs);
    for (size_t i = 0; i < catalog.maps.size(); ++i) {
      RETURN_IF_ERROR(CopyLog(catalog.maps[i], report_.maps[i], logs));
    }
    // In a sound directory these are only imports that were cut short.
    if (report_.damage.empty()) unnamed.clear();
    for (const uint64_t id : unnamed) {
      report_.damage.push_back(
          fmt::format("no readable catalogue names the map with id {}, so it was not saved", id));
    }
    for (const auto& [name, record] : PipelineRecords(catalog.pipelines)) {
      SaveVersions(name, catalog.pipelines[name]);
    }
    RETURN_IF_ERROR(to_.SaveCatalog(catalog));
    RETURN_IF_ERROR(to_.Close());
    return report_;
  }

 private:
  void Note(const fs::path& path, const absl::Status& damage) {
    if (!damage.ok())
      report_.damage.push_back(fmt::format("{}: {}", path.string(), MessageOf(damage)));
  }

  void OpenDatabase() {
    absl::StatusOr<ReadOnlyDatabase> opened = ReadOnlyDatabase::Open(from_.database(), nullptr);
    if (opened.ok()) database_ = std::move(opened->database);
    Note(from_.database(), database_
                               ? from_.CheckReachesSynced(database_->GetLatestSequenceNumber())
                               : opened.status());
  }

  void ReadTables() {
    for (const auto& [number, path] : NumberedFiles(from_.database(), ".sst")) {
      if (std::optional<std::string> catalog = CatalogInTable(path)) table_catalog_ = catalog;
      absl::Status damage;
      const auto keep = [&](std::string_view key, std::string_view value) {
        const auto [record, added] = log_.insert_or_assign(std::string(key), value);
        // A write that failed leaves its number to the next, and only RocksDB knows which is later.
        std::string latest;
        if (!added && database_ && database_->Get({}, record->first, &latest).ok()) {
          record->second = latest;
        }
        return absl::OkStatus();
      };
      for (const char prefix : {kDefinitionPrefix, kLogPrefix}) {
        ReadTable(path, MakeKey(prefix, {}), damage, keep).IgnoreError();
      }
      Note(path, damage);
    }
  }

  void ReadLogs() {
    for (const auto& [number, path] : NumberedFiles(from_.database(), ".log")) {
      absl::StatusOr<LogContents> log = ReadLog(path);
      Note(path, log.status());
      if (!log.ok()) continue;
      if (log->bad_offset) {
        Note(path, Error(absl::StatusCode::kDataLoss, "there is a bad record at byte {}",
                         *log->bad_offset));
      }
      for (LoggedBatch& batch : log->batches) {
        Note(path, ToStatus(rocksdb::WriteBatch(std::move(batch.bytes)).Iterate(this)));
      }
    }
  }

  void Put(const rocksdb::Slice& key, const rocksdb::Slice& value) override {
    if (key == kCatalogKey) {
      logged_catalog_ = value.ToString();
    } else {
      log_[key.ToString()] = value.ToString();
    }
  }
  void Delete(const rocksdb::Slice& key) override { log_.erase(key.ToString()); }
  // The catalogue tells as well where each log starts.
  rocksdb::Status DeleteRangeCF(uint32_t, const rocksdb::Slice&, const rocksdb::Slice&) override {
    return rocksdb::Status::OK();
  }

  absl::StatusOr<StoredCatalog> Catalog() {
    if (logged_catalog_) return DecodeCatalog(*logged_catalog_);
    if (std::string latest; database_ && database_->Get({}, kCatalogKey, &latest).ok()) {
      return DecodeCatalog(latest);
    }
    if (!table_catalog_) {
      return Error(absl::StatusCode::kDataLoss,
                   "no copy of the catalogue in {} is readable, and without it rows have no types",
                   from_.database().string());
    }
    report_.damage.emplace_back("the catalogue that was found may not be the latest");
    return DecodeCatalog(*table_catalog_);
  }

  // Gives the number of chunks in the copy.
  absl::StatusOr<uint64_t> CopySnapshot(const StoredMap& map, SalvageReport::SavedMap& saved,
                                        FoundLog& log) {
    const uint64_t id = map.record.id;
    const fs::path named = snapshots_.PathOf(id, map.checkpoint.generation);
    // A checkpoint whose catalogue is lost has replaced the named snapshot by one with more of the
    // log in it.
    fs::path path = named;
    if (std::error_code error; !fs::exists(named, error) && !report_.damage.empty()) {
      for (const auto& [owner, other] : NumberedFiles(from_.snapshots(), ".sst")) {
        if (owner == id) path = other;
      }
    }
    log.snapshot_end = path == named ? map.checkpoint.log_start : UINT64_MAX;
    if (path == named && map.checkpoint.chunks == 0) return 0;

    ASSIGN_OR_RETURN(const std::unique_ptr<SnapshotWriter> copy, to_.NewSnapshot(id, 0));
    Gaps gaps("snapshot chunks", 0, saved);
    absl::Status damage;
    const auto add = [&](std::string_view key, std::string_view value) {
      const absl::StatusOr<Mutation> chunk = DecodeMutation(value, map.record.codec().layout());
      damage.Update(chunk.status());
      if (!chunk.ok()) return absl::OkStatus();
      gaps.Saved(static_cast<uint64_t>(NumberOfKey(key)));
      return copy->Add(chunk->rows);
    };
    RETURN_IF_ERROR(ReadTable(path, MakeKey(kSnapshotPrefix, {id}), damage, add));
    if (path == named) {
      gaps.End(map.checkpoint.chunks);
    } else if (!damage.ok()) {
      saved.losses.emplace_back("part of its snapshot");
    }
    return copy->Finish();
  }

  // `saved` has the losses of the snapshot so far. Rows that lack part of that are at no position.
  void FindLog(StoredMap& map, SalvageReport::SavedMap& saved, FoundLog& log) {
    const bool has_snapshot = saved.losses.empty();
    if (!has_snapshot && std::exchange(map.checkpoint.position, 0) != 0) {
      saved.losses.emplace_back("its position");
    }
    const std::string prefix = MakeKey(kLogPrefix, {map.record.id});
    Gaps gaps("writes", map.checkpoint.log_start, saved);
    log.sound_end = map.checkpoint.log_start;
    for (auto record = log_.lower_bound(ExtendKey(prefix, map.checkpoint.log_start));
         record != log_.end() && record->first.starts_with(prefix); record = log_.erase(record)) {
      absl::StatusOr<LoggedWrite> write = DecodeWrite(record->second, map.record.codec().layout());
      const auto number = static_cast<uint64_t>(NumberOfKey(record->first));
      if (!write.ok()) {
        saved.losses.push_back(fmt::format("write {}, which is malformed", number));
        continue;
      }
      gaps.Saved(number);
      log.writes[number] = *std::move(write);
      if (has_snapshot && number == log.sound_end) ++log.sound_end;
    }
  }

  // As plain writes, numbered afresh. `map` becomes the copy's.
  absl::Status CopyLog(StoredMap& map, SalvageReport::SavedMap& saved, const FoundLogs& logs) {
    const FoundLog& log = logs.at(map.record.id);
    uint64_t position = map.checkpoint.position;
    uint64_t latest = position;
    uint64_t copied = 0;
    for (const auto& [number, write] : log.writes) {
      latest = std::max(latest, write.position);
      if (MustBeLeftOut(write, logs)) {
        --saved.records;
        saved.losses.push_back(
            fmt::format("write {}, since another map has lost its part of that change", number));
        continue;
      }
      if (number < log.sound_end) position = std::max(position, write.position);
      for (const Mutation& mutation : write.mutations) {
        if (mutation.rows.keys.size() == 0) continue;
        RETURN_IF_ERROR(to_.Append(map.record.id, copied++, std::array{&mutation}));
      }
    }
    if (position != latest) {
      saved.losses.push_back(fmt::format(
          "its position, which goes back from {} to {}; send the changes after that again", latest,
          position));
    }
    // A digest holds until a map's first write.
    if (map.checkpoint.log_start != 0 || !log.writes.empty() || !saved.losses.empty() ||
        !report_.damage.empty()) {
      map.record.digest.clear();
    }
    map.checkpoint = {.chunks = map.checkpoint.chunks, .position = position};
    return absl::OkStatus();
  }

  // Leaves out the versions whose definitions are lost. Their maps stay.
  void SaveVersions(const std::string& name, PipelineRecord& record) {
    if (record.versions.empty()) return;
    SalvageReport::SavedPipeline& saved = report_.pipelines.emplace_back();
    saved.name = name;
    for (PipelineVersion& version : std::exchange(record.versions, {})) {
      const auto bytes = log_.find(DefinitionKey(version.definition_id));
      if (bytes == log_.end()) {
        saved.lost_versions.push_back(version.number);
        if (record.active == version.number) record.active = 0;
        std::erase(record.previous, version.number);
        continue;
      }
      version.definition = std::make_shared<PipelineDefinition>(bytes->second);
      record.versions.push_back(std::move(version));
    }
    saved.versions = record.versions.size();
  }

  const Directory& from_;
  const SnapshotFiles snapshots_;
  Journal& to_;
  // Null if it does not open.
  std::unique_ptr<rocksdb::DB> database_;
  // The writes to maps, and the definitions of pipelines.
  std::map<std::string, std::string> log_;
  std::optional<std::string> table_catalog_;
  std::optional<std::string> logged_catalog_;
  SalvageReport report_;
};

absl::Status CheckTarget(const fs::path& from, const fs::path& to) {
  std::error_code error;
  if (const fs::path way = fs::relative(fs::absolute(to, error), fs::absolute(from, error), error);
      !way.empty() && *way.begin() != "..") {
    return InvalidArgument("{} lies in {}, which must not change", to.string(), from.string());
  }
  for (const fs::directory_entry& entry : fs::directory_iterator(to, error)) {
    if (entry.path().filename() != "lost+found")
      return InvalidArgument("{} is not empty", to.string());
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace tensorops::disk

namespace tensorops {

bool SalvageReport::whole() const {
  return damage.empty() &&
         std::all_of(maps.begin(), maps.end(),
                     [](const SavedMap& map) { return map.losses.empty(); }) &&
         std::all_of(pipelines.begin(), pipelines.end(),
                     [](const SavedPipeline& one) { return one.lost_versions.empty(); });
}

absl::StatusOr<SalvageReport> Salvage(const std::string& from, const std::string& to) {
  ASSIGN_OR_RETURN(const auto source, disk::Directory::OpenDamaged(from));
  RETURN_IF_ERROR(disk::CheckTarget(from, to));
  // The catalogue is synced and comes last, so until then the copy has no maps at all.
  ASSIGN_OR_RETURN(const auto target, OpenDiskJournal({.path = to, .sync_writes = false}));
  RETURN_IF_ERROR(target->StartWriting());
  absl::StatusOr<SalvageReport> report = disk::Salvager(*source, *target).Run();
  RETURN_IF_ERROR(WithContext(fmt::format("{} holds no maps, so remove it", to), report.status()));
  return report;
}

}  // namespace tensorops
