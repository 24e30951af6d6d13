#include "core/maps/disk/disk_journal.h"

#include <absl/algorithm/container.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <future>
#include <set>
#include <thread>
#include <utility>

#include "core/base/bytes.h"
#include "core/base/mutex.h"
#include "core/base/status.h"
#include "core/maps/changes.h"
#include "core/maps/disk/database.h"
#include "core/maps/disk/directory.h"
#include "core/maps/disk/record_runs.h"
#include "core/maps/disk/records.h"
#include "core/maps/disk/snapshot_files.h"
#include "core/maps/disk/volume.h"

namespace tensorops::disk {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

absl::Status LoadDefinitions(rocksdb::DB& database, PipelineRecords& pipelines) {
  PipelineDefinitions definitions;
  for (const auto& [id, absent] : DefinitionsOf(pipelines)) {
    std::string bytes;
    const rocksdb::Status read = database.Get({}, DefinitionKey(id), &bytes);
    if (read.IsNotFound()) continue;
    RETURN_IF_ERROR(ToStatus(read));
    definitions[id] = std::make_shared<PipelineDefinition>(std::move(bytes));
  }
  return AttachDefinitions(definitions, pipelines);
}

class DiskJournal final : public Journal {
 public:
  DiskJournal(DiskOptions options, std::unique_ptr<Directory> directory)
      : options_(std::move(options)),
        directory_(std::move(directory)),
        snapshots_(directory_->snapshots(), options_.env),
        volume_(options_) {}
  ~DiskJournal() override;

  absl::StatusOr<StoredCatalog> LoadCatalog() override;
  absl::StatusOr<LogEnd> Replay(const StoredMap& map,
                                absl::FunctionRef<absl::Status(const Mutation&)> apply) override;
  absl::Status StartWriting() override;

  absl::StatusOr<std::unique_ptr<SnapshotWriter>> NewSnapshot(uint64_t map_id,
                                                              uint64_t generation) override;
  absl::Status Append(uint64_t map_id, uint64_t first_number,
                      std::span<const Mutation* const> mutations) override;
  absl::Status AppendChanges(std::span<const LoggedChange> parts, uint64_t position) override;
  absl::Status SaveCatalog(const StoredCatalog& catalog) override;
  void Discard(uint64_t map_id, std::optional<Checkpoint> keep) override;
  absl::Status Close() override;

  size_t FreeBytes(WritePurpose purpose) override { return volume_.FreeBytes(purpose); }
  std::optional<DiskHealth> health() const override { return volume_.health(); }

 private:
  // Why the database must be reopened before the next write, and what is to be put right then.
  struct Fault {
    absl::Status cause = absl::OkStatus();
    Clock::time_point next_repair = {};
    std::vector<std::string> failed_records = {};
    // The pipeline definitions that a failed write may have deleted.
    PipelineDefinitions kept_definitions = {};
    Discards discards = {};
  };

  // Records for the logs, which are stored all or none.
  struct LogBatch {
    absl::Status Add(WriteAddress address, const std::string& record) {
      keys.push_back(MakeKey(kLogPrefix, {address.map_id, address.number}));
      return ToStatus(records.Put(keys.back(), record));
    }

    rocksdb::WriteBatch records;
    std::vector<std::string> keys;
    bool inserts = false;
    int stored_version = 1;
  };

  absl::Status Log(LogBatch& batch);
  absl::Status Write(rocksdb::DB& database, rocksdb::WriteBatch& batch, bool sync);
  // Runs `change` on a sound database. If it fails, `note` tells the fault what to put right.
  absl::Status Change(
      absl::FunctionRef<absl::Status(rocksdb::DB&)> change,
      absl::FunctionRef<void(Fault&)> note = [](Fault&) {});
  absl::Status RunDiscards(rocksdb::DB& database, const Discards& discards, bool compact);
  absl::Status RepairIfDue();
  void LeaveCrampedModeIfDue();
  absl::Status Reopen(const Fault& fault, const std::string& catalog, bool cramped)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(database_mutex_);
  absl::Status CutTornEnd() ABSL_EXCLUSIVE_LOCKS_REQUIRED(database_mutex_);
  void Watch(const std::future<void>& stop);
  absl::Status Damaged(const absl::Status& cause) const { return directory_->Damaged(cause); }

  const DiskOptions options_;
  const std::unique_ptr<Directory> directory_;
  const SnapshotFiles snapshots_;
  Volume volume_;

  // Shared by all that use the database; exclusive to reopen it.
  SharedMutex database_mutex_ ABSL_ACQUIRED_BEFORE(state_mutex_);
  std::unique_ptr<rocksdb::DB> database_ ABSL_GUARDED_BY(database_mutex_);
  // How far the database had come when it was last closed.
  uint64_t last_sequence_ ABSL_GUARDED_BY(database_mutex_) = 0;
  // What loading passed over, until it has been cut off.
  TornEnd torn_end_ ABSL_GUARDED_BY(database_mutex_);
  // Whether the database is open in the mode that needs no space, and takes no new rows.
  std::atomic<bool> cramped_ = false;

  Mutex state_mutex_;
  // The catalogue that is being served.
  std::string catalog_ ABSL_GUARDED_BY(state_mutex_) = EncodeCatalog({});
  PipelineDefinitions definitions_ ABSL_GUARDED_BY(state_mutex_);
  // Set until writing starts, too: opening for writing is the first repair.
  std::optional<Fault> fault_ ABSL_GUARDED_BY(state_mutex_) = Fault{};
  // Until then the database stays cramped, so that deletions can run between faults.
  Clock::time_point cramped_until_ ABSL_GUARDED_BY(state_mutex_);
  bool closed_ ABSL_GUARDED_BY(state_mutex_) = false;

  std::promise<void> stop_watching_;
  // Last, because it uses everything above.
  std::jthread watcher_;
};

DiskJournal::~DiskJournal() {
  stop_watching_.set_value();
  if (const absl::Status closed = Close(); !closed.ok()) spdlog::error("{}", MessageOf(closed));
}

absl::Status DiskJournal::Close() {
  const Volume::Operation operation(volume_);
  {
    Lock state_lock(state_mutex_);
    if (std::exchange(closed_, true) || !watcher_.joinable()) return absl::OkStatus();
    if (fault_) fault_->next_repair = {};
  }
  RepairIfDue().IgnoreError();  // If it failed, there is still a fault.
  Lock lock(database_mutex_);
  Lock state_lock(state_mutex_);
  absl::Status status = fault_ ? fault_->cause : ToStatus(database_->SyncWAL());
  if (status.ok()) {
    directory_->RecordSyncedSequence(database_->GetLatestSequenceNumber());
    directory_->PersistSyncedSequence();
    // An empty write-ahead log makes the next start quick.
    rocksdb::FlushOptions at_once;
    at_once.allow_write_stall = true;
    if (!cramped_) status = ToStatus(database_->Flush(at_once));
  }
  fault_ = Fault{.cause = Error(Reason::kStoreUnavailable, "the store is closed"),
                 .next_repair = Clock::time_point::max()};
  return WithContext("could not flush the store", status);
}

void DiskJournal::Watch(const std::future<void>& stop) {
  pthread_setname_np(pthread_self(), "disk-watcher");
  while (stop.wait_for(std::chrono::seconds(1)) == std::future_status::timeout) {
    const Volume::Operation operation(volume_);
    directory_->PersistSyncedSequence();
    volume_.Measure();
    ReaderLock lock(database_mutex_);
    // If this fails, so will the next write, which says why.
    if (database_ && !cramped_) SetWorkingBytes(*database_, volume_.WorkingBytes()).IgnoreError();
  }
}

absl::StatusOr<StoredCatalog> DiskJournal::LoadCatalog() {
  if (!directory_->initialised()) return StoredCatalog();
  Lock lock(database_mutex_);
  auto opened = ReadOnlyDatabase::Open(directory_->database(), options_.env);
  if (!opened.ok()) return Damaged(opened.status());
  database_ = std::move(opened->database);
  torn_end_ = std::move(opened->torn_end);
  RETURN_IF_ERROR(Damaged(directory_->CheckReachesSynced(database_->GetLatestSequenceNumber())));

  std::string catalog;
  RETURN_IF_ERROR(Damaged(ToStatus(database_->Get({}, kCatalogKey, &catalog))));
  absl::StatusOr<StoredCatalog> stored = DecodeCatalog(catalog);
  absl::StatusOr<std::set<uint64_t>> ids = LoggedIds(*database_);
  RETURN_IF_ERROR(Damaged(stored.ok() ? ids.status() : stored.status()));
  RETURN_IF_ERROR(Damaged(LoadDefinitions(*database_, stored->pipelines)));

  // A crash can leave snapshots and logs that the catalogue does not name.
  ids->merge(snapshots_.Ids());
  Lock state_lock(state_mutex_);
  catalog_ = std::move(catalog);
  definitions_ = DefinitionsOf(stored->pipelines);
  for (const uint64_t id : *ids) fault_->discards[id] = std::nullopt;
  for (const StoredMap& map : stored->maps) fault_->discards[map.record.id] = map.checkpoint;
  return stored;
}

absl::StatusOr<LogEnd> DiskJournal::Replay(const StoredMap& map,
                                           absl::FunctionRef<absl::Status(const Mutation&)> apply) {
  const auto damaged = [&](std::string_view part, const absl::Status& cause) {
    return Damaged(WithContext(fmt::format("the {} of map {}", part, Quoted(map.name)), cause));
  };
  RETURN_IF_ERROR(damaged("snapshot", snapshots_.Replay(map, apply)));
  ReaderLock lock(database_mutex_);
  const std::unique_ptr<rocksdb::Iterator> records(database_->NewIterator({}));
  absl::StatusOr<LogEnd> end = ReplayRecords(*records, MakeKey(kLogPrefix, {map.record.id}),
                                             {map.checkpoint.log_start, map.checkpoint.position},
                                             map.record.codec().layout(), apply);
  return end.ok() ? end : damaged("log", end.status());
}

absl::Status DiskJournal::StartWriting() {
  const absl::Status status = RepairIfDue();
  if (ReasonOf(status) == Reason::kStoreFull || status.ok()) {
    volume_.Measure();
    watcher_ = std::jthread([this, stop = stop_watching_.get_future()] { Watch(stop); });
  }
  if (ReasonOf(status) != Reason::kStoreFull || !directory_->initialised()) return status;
  // Everything is loaded, so a full disk need not keep the server from answering reads. Unnamed
  // snapshots may be what has filled it; they can go once the catalogue that was read is surely on
  // the disk.
  RETURN_IF_ERROR(directory_->SyncEverything());
  Lock state_lock(state_mutex_);
  snapshots_.Discard(fault_->discards);
  return absl::OkStatus();
}

// Loading has made sure that all of this lies past SYNCED. But a power cut can leave that behind by
// a second or so, and then only the disk's honesty says that these writes were not acknowledged.
absl::Status DiskJournal::CutTornEnd() {
  if (torn_end_.parts.empty()) return absl::OkStatus();
  const absl::Status kept = KeepAside(torn_end_, directory_->cut());
  // Bytes that hold no whole write are not worth a store that cannot free space.
  if (torn_end_.stranded_batches != 0) RETURN_IF_ERROR(kept);
  const TornEnd::Part& first = torn_end_.parts.front();
  spdlog::warn(
      "cutting {} at byte {}, where it is torn, as by a power cut; every write known to have been "
      "synced comes before that; {}",
      first.log.string(), first.offset,
      kept.ok() ? "the cut bytes are in " + directory_->cut().string()
                : fmt::format("the cut bytes could not be kept: {}", MessageOf(kept)));
  if (torn_end_.stranded_batches != 0) {
    spdlog::error(
        "{} whole batches of writes lay after the tear, and are dropped with it; with "
        "--sync-writes=true a power cut does not do that, so suspect the disk, and that writes "
        "acknowledged just before the server ended are lost",
        torn_end_.stranded_batches);
  }
  RETURN_IF_ERROR(CutOff(torn_end_, directory_->database()));
  torn_end_ = {};
  return absl::OkStatus();
}

absl::Status DiskJournal::Reopen(const Fault& fault, const std::string& catalog, bool cramped) {
  if (database_) last_sequence_ = std::max(last_sequence_, database_->GetLatestSequenceNumber());
  database_.reset();
  std::error_code error;  // Whatever needs one of these will fail, with the cause.
  fs::create_directory(directory_->snapshots(), error);
  fs::create_directory(directory_->database(), error);
  volume_.TrimBallast();
  RETURN_IF_ERROR(CutTornEnd());
  if (cramped) {
    // The old logs stay in use, so they must be durable, and not end with part of a failed write.
    ASSIGN_OR_RETURN(const TornEnd failed_write, FindTornEnd(directory_->database()));
    RETURN_IF_ERROR(CutOff(failed_write.stranded_batches == 0 ? failed_write : TornEnd(),
                           directory_->database()));
  }
  cramped_ = cramped;
  const WriteMode mode{.create = !directory_->initialised(),
                       .working_bytes = volume_.WorkingBytes(),
                       .cramped = cramped};
  ASSIGN_OR_RETURN(database_, OpenForWriting(directory_->database(), mode, options_.env));
  if (database_->GetLatestSequenceNumber() < last_sequence_) {
    return Error(Reason::kStoreUnavailable,
                 "the store's disk has lost writes; export the maps, which are whole in memory");
  }
  // A write that failed may still have reached the log, and so have been recovered just now.
  rocksdb::WriteBatch undo;
  undo.Put(kCatalogKey, catalog);
  for (const std::string& key : fault.failed_records) undo.Delete(key);
  for (const auto& [id, definition] : fault.kept_definitions) {
    undo.Put(DefinitionKey(id), definition->bytes());
  }
  RETURN_IF_ERROR(Write(*database_, undo, true));
  RETURN_IF_ERROR(directory_->MarkInitialised());
  return RunDiscards(*database_, fault.discards, !cramped);
}

absl::Status DiskJournal::RepairIfDue() {
  {
    Lock state_lock(state_mutex_);
    if (!fault_) return absl::OkStatus();
    if (Clock::now() < fault_->next_repair) return fault_->cause;
  }
  const Volume::Operation operation(volume_);
  Lock lock(database_mutex_);
  Lock state_lock(state_mutex_);
  if (!fault_) return absl::OkStatus();
  if (Clock::now() < fault_->next_repair) return fault_->cause;
  absl::Status status = fault_->cause;
  const bool has_space =
      ReasonOf(status) != Reason::kStoreFull && FreeBytes(WritePurpose::kNewRows) != 0;
  if (has_space) status = Reopen(*fault_, catalog_, /*cramped=*/false);
  if (!has_space || ReasonOf(status) == Reason::kStoreFull) {
    if (!status.ok()) cramped_until_ = Clock::now() + options_.repair_interval;
    status = Reopen(*fault_, catalog_, /*cramped=*/true);
  }
  if (status.ok()) {
    if (!fault_->cause.ok()) spdlog::info("the store takes writes again");
    fault_.reset();
  } else {
    spdlog::error("the store takes no writes: {}", MessageOf(status));
    fault_->cause = status;
    fault_->next_repair = Clock::now() + options_.repair_interval;
  }
  return status;
}

void DiskJournal::LeaveCrampedModeIfDue() {
  if (!cramped_ || FreeBytes(WritePurpose::kNewRows) == 0) return;
  {
    Lock state_lock(state_mutex_);
    if (fault_ || Clock::now() < cramped_until_) return;
  }
  Lock lock(database_mutex_);
  Lock state_lock(state_mutex_);
  if (!cramped_ || fault_ || Clock::now() < cramped_until_) return;
  const absl::Status status = Reopen({}, catalog_, /*cramped=*/false);
  if (!status.ok()) fault_ = Fault{.cause = status};
}

absl::Status DiskJournal::Change(absl::FunctionRef<absl::Status(rocksdb::DB&)> change,
                                 absl::FunctionRef<void(Fault&)> note) {
  const Volume::Operation operation(volume_);
  RepairIfDue().IgnoreError();  // If it failed, there is still a fault.
  ReaderLock lock(database_mutex_);
  absl::Status status = [&] {
    Lock state_lock(state_mutex_);
    return fault_ ? fault_->cause : absl::OkStatus();
  }();
  const bool attempted = status.ok();
  if (attempted) status = change(*database_);
  if (status.ok()) return status;

  Lock state_lock(state_mutex_);
  if (!fault_) {
    spdlog::error("a write to the store failed: {}", MessageOf(status));
    fault_ = Fault{.cause = status, .next_repair = Clock::now() + options_.repair_interval};
  }
  note(*fault_);
  // Even on a full disk, what was attempted may have reached the log, and a crash would keep it.
  return attempted ? MakeStatus(Reason::kStoreUnavailable, MessageOf(status)) : status;
}

absl::Status DiskJournal::Write(rocksdb::DB& database, rocksdb::WriteBatch& batch, bool sync) {
  rocksdb::WriteOptions options;
  options.sync = sync;
  const uint64_t before = database.GetLatestSequenceNumber();
  RETURN_IF_ERROR(ToStatus(database.Write(options, &batch)));
  // RocksDB publishes a sequence number only after its write, so if all are synced, the latest is.
  // Otherwise this sync has covered only what came before it.
  if (sync) {
    directory_->RecordSyncedSequence(options_.sync_writes ? database.GetLatestSequenceNumber()
                                                          : before + batch.Count());
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<SnapshotWriter>> DiskJournal::NewSnapshot(uint64_t map_id,
                                                                         uint64_t generation) {
  // A discard that waits for a repair must not come after this snapshot, and take it for a stale
  // one.
  RETURN_IF_ERROR(RepairIfDue());
  return snapshots_.NewWriter(map_id, generation, volume_);
}

absl::Status DiskJournal::Append(uint64_t map_id, uint64_t first_number,
                                 std::span<const Mutation* const> mutations) {
  LogBatch batch;
  for (const Mutation* mutation : mutations) {
    RETURN_IF_ERROR(batch.Add({map_id, first_number++}, EncodeMutation(*mutation)));
    batch.inserts |= mutation->kind == Mutation::Kind::kInsert;
  }
  return Log(batch);
}

absl::Status DiskJournal::AppendChanges(std::span<const LoggedChange> parts, uint64_t position) {
  std::vector<WriteAddress> addresses;
  addresses.reserve(parts.size());
  for (const LoggedChange& part : parts) addresses.push_back(part.address);
  LogBatch batch;
  batch.stored_version = kStoredVersionOfChanges;
  for (const LoggedChange& part : parts) {
    RETURN_IF_ERROR(
        batch.Add(part.address, EncodeChange(part.erases, part.inserts, position, addresses)));
    batch.inserts |= part.inserts.keys.size() != 0;
  }
  return Log(batch);
}

absl::Status DiskJournal::Log(LogBatch& batch) {
  const Volume::Operation operation(volume_);
  RETURN_IF_ERROR(volume_.CheckSpace(batch.inserts ? WritePurpose::kNewRows : WritePurpose::kErase,
                                     kCopiesOfALoggedWrite * batch.records.GetDataSize()));
  RETURN_IF_ERROR(RepairIfDue());
  LeaveCrampedModeIfDue();
  RETURN_IF_ERROR(RepairIfDue());
  if (batch.inserts && cramped_) {
    return Error(
        Reason::kStoreFull,
        "the store's disk is full, or was a moment ago; delete a map, or enlarge the disk");
  }
  RETURN_IF_ERROR(directory_->RaiseFormatTo(batch.stored_version));
  bool attempted = false;
  return Change(
      [&](rocksdb::DB& database) {
        attempted = true;
        return Write(database, batch.records, options_.sync_writes);
      },
      [&](Fault& fault) {
        if (attempted) absl::c_move(batch.keys, std::back_inserter(fault.failed_records));
      });
}

absl::Status DiskJournal::SaveCatalog(const StoredCatalog& catalog) {
  std::string encoded = EncodeCatalog(catalog);
  rocksdb::WriteBatch batch;
  batch.Put(kCatalogKey, encoded);
  PipelineDefinitions definitions = DefinitionsOf(catalog.pipelines);
  PipelineDefinitions dropped = [&] {
    Lock state_lock(state_mutex_);
    return definitions_;
  }();
  std::vector<std::string> added;
  for (const auto& [id, definition] : definitions) {
    if (dropped.erase(id) != 0) continue;
    batch.Put(added.emplace_back(DefinitionKey(id)), definition->bytes());
  }
  for (const auto& [id, definition] : dropped) batch.Delete(DefinitionKey(id));

  const Volume::Operation operation(volume_);
  if (!added.empty()) {
    RETURN_IF_ERROR(
        volume_.CheckSpace(WritePurpose::kNewRows, kCopiesOfALoggedWrite * batch.GetDataSize()));
  }
  volume_.TrimBallast();
  int version = StoredVersionOf(catalog.pipelines, catalog.tables);
  for (const StoredMap& map : catalog.maps) {
    version = std::max(version, map.record.stored_version());
    if (map.checkpoint.position != 0) version = std::max(version, kStoredVersionOfChanges);
  }
  RETURN_IF_ERROR(directory_->RaiseFormatTo(version));
  bool attempted = false;
  return Change(
      [&](rocksdb::DB& database) {
        attempted = true;
        RETURN_IF_ERROR(Write(database, batch, true));
        Lock state_lock(state_mutex_);
        catalog_ = std::move(encoded);
        definitions_ = std::move(definitions);
        return absl::OkStatus();
      },
      [&](Fault& fault) {
        if (!attempted) return;
        absl::c_move(added, std::back_inserter(fault.failed_records));
        fault.kept_definitions.merge(dropped);
      });
}

absl::Status DiskJournal::RunDiscards(rocksdb::DB& database, const Discards& discards,
                                      bool compact) {
  snapshots_.Discard(discards);
  for (const auto& [id, keep] : discards) RETURN_IF_ERROR(TrimLog(database, id, keep, compact));
  volume_.TrimBallast();
  return absl::OkStatus();
}

// During a fault the stored catalogue may name what the served one does not, so this must wait.
void DiskJournal::Discard(uint64_t map_id, std::optional<Checkpoint> keep) {
  Change(
      [&](rocksdb::DB& database) {
        return RunDiscards(database, {{map_id, keep}}, /*compact=*/true);
      },
      [&](Fault& fault) { fault.discards[map_id] = keep; })
      .IgnoreError();
}

}  // namespace
}  // namespace tensorops::disk

namespace tensorops {

absl::StatusOr<std::unique_ptr<Journal>> OpenDiskJournal(const DiskOptions& options) {
  ASSIGN_OR_RETURN(std::unique_ptr<disk::Directory> directory, disk::Directory::Open(options.path));
  return std::make_unique<disk::DiskJournal>(options, std::move(directory));
}

}  // namespace tensorops
