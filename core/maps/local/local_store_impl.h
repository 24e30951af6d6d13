#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/base/mutex.h"
#include "core/maps/local/checkpoint_scheduler.h"
#include "core/maps/local/local_map.h"
#include "core/maps/local/local_store.h"
#include "core/runtime/thread_pool.h"

// The store that OpenLocalStore gives. Its members are in local_store*.cc, by job.
namespace tensorops::local {

struct Entry {
  std::shared_ptr<LocalMap> map;
  Checkpoint checkpoint;
};

using Catalog = std::map<std::string, Entry, std::less<>>;

struct StagedEntry {
  Entry entry;
  std::chrono::steady_clock::time_point deadline;
};

class LocalStore final : public MapStore {
 public:
  LocalStore(const LocalStoreOptions& options, std::unique_ptr<Journal> journal);
  ~LocalStore() override { StopCheckpoints(); }

  absl::Status Recover(const Cancellation& cancellation);

  absl::StatusOr<std::shared_ptr<Map>> Open(const OpContext&, std::string_view name) const override;
  absl::StatusOr<std::vector<std::shared_ptr<Map>>> OpenAll(
      const OpContext&, std::span<const std::string> names) const override;
  absl::StatusOr<std::vector<std::shared_ptr<Map>>> OpenByIds(
      const OpContext&, std::span<const uint64_t> ids) const override;
  absl::StatusOr<std::vector<std::shared_ptr<Map>>> OpenExpiring(const OpContext&) const override;
  absl::StatusOr<std::shared_ptr<const PipelineRecords>> Pipelines(
      const OpContext&) const override {
    return CurrentPipelines();
  }
  absl::StatusOr<std::shared_ptr<const TableRecords>> Tables(const OpContext&) const override {
    return CurrentTables();
  }
  absl::StatusOr<std::vector<MapInfo>> List(const OpContext& context) const override;
  std::unique_ptr<MapReading> ReadNames(std::span<const std::string> names) const override;
  absl::StatusOr<std::unique_ptr<MapReading>> ReadVersion(std::string_view name,
                                                          int64_t number) const override;
  absl::StatusOr<StoreSnapshot> ScanAll(const OpContext&) override;
  absl::Status ApplyChanges(const OpContext&, std::span<const RowChanges> changes,
                            const StreamPlace& stream) override;
  size_t bytes_in_use() const override { return memory_.used(); }
  Quota& memory() override { return memory_; }
  absl::StatusOr<std::unique_ptr<MapImport>> BeginImport(const OpContext&,
                                                         const ImportHeader& header,
                                                         const MapOptions& options) override;
  absl::StatusOr<uint64_t> StageCopy(const OpContext& context, uint64_t id,
                                     const std::string& digest) override;
  absl::Status Change(const OpContext&, CatalogEdit edit, std::span<const std::string>) override {
    return ApplyEdit(edit, nullptr);
  }
  void ExpireStaged() override;
  std::optional<DiskHealth> disk_health() const override;
  absl::Status Close() override;

 private:
  class Import;
  class Reading;

  std::shared_ptr<LocalMap> NewMap(MapRecord record);
  absl::StatusOr<std::unique_ptr<Import>> NewImport(const ImportHeader& header,
                                                    const MapOptions& options);
  void AwaitReaper();
  CatalogContents Contents() const ABSL_SHARED_LOCKS_REQUIRED(catalog_mutex_);
  std::map<uint64_t, Entry> EntriesById() const ABSL_SHARED_LOCKS_REQUIRED(catalog_mutex_);
  absl::Status ApplyEdit(CatalogEdit edit, const Entry* import);
  absl::StatusOr<std::vector<uint64_t>> StoreEdit(CatalogEdit edit, const Entry* import);
  absl::Status Save(Catalog catalog, std::shared_ptr<const PipelineRecords> pipelines,
                    std::shared_ptr<const TableRecords> tables)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(change_mutex_);
  std::shared_ptr<const PipelineRecords> CurrentPipelines() const;
  std::shared_ptr<const TableRecords> CurrentTables() const;
  Catalog CopyCatalog() const;
  CheckpointScheduler::Maps AllMaps() const;
  void AwaitSpace(LocalMap* writer, size_t bytes);
  void CheckpointIfDue(LocalMap& map);
  absl::Status WriteCheckpoint(LocalMap& map, std::atomic<size_t>& written);
  void StopCheckpoints();

  const LocalStoreOptions options_;
  const std::unique_ptr<Journal> journal_;
  Quota memory_;
  const LocalMap::Host host_;
  Cancellation closing_;
  // Frees maps, so that a reader who happens to be the last user of one does not have to.
  ThreadPool reaper_{"map-reaper", 1, ThreadPool::Priority::kBackground};

  // Held from reading the catalogue until the changed one is stored, and shared by those who need
  // the names to stay as they are. Readers never need it.
  SharedMutex change_mutex_ ABSL_ACQUIRED_BEFORE(catalog_mutex_);
  mutable SharedMutex catalog_mutex_;
  Catalog catalog_ ABSL_GUARDED_BY(catalog_mutex_);
  std::shared_ptr<const PipelineRecords> pipelines_ ABSL_GUARDED_BY(catalog_mutex_);
  std::shared_ptr<const TableRecords> tables_ ABSL_GUARDED_BY(catalog_mutex_);
  std::atomic<uint64_t> renamings_ = 0;
  // By id. The stored catalogue lacks them, so a start discards their snapshots.
  std::map<uint64_t, StagedEntry> staged_ ABSL_GUARDED_BY(catalog_mutex_);

  // Last, because its tasks use everything above.
  std::optional<CheckpointScheduler> checkpoints_;
};

}  // namespace tensorops::local
