#include "core/maps/local/local_store.h"

#include <algorithm>
#include <future>
#include <map>
#include <set>
#include <utility>

#include "core/base/status.h"
#include "core/maps/local/fold_scheduler.h"
#include "core/maps/local/local_map.h"
#include "core/maps/local/local_reading.h"
#include "core/maps/map_rules.h"
#include "core/runtime/thread_pool.h"

namespace tensorops {
namespace {

struct Entry {
  std::shared_ptr<LocalMap> map;
  Checkpoint checkpoint;
};

using Catalog = std::map<std::string, Entry, std::less<>>;

struct StagedEntry {
  Entry entry;
  std::chrono::steady_clock::time_point deadline;
};

bool SameMaps(const CatalogContents::Named& left, const CatalogContents::Named& right) {
  return std::equal(left.begin(), left.end(), right.begin(), right.end(),
                    [](const auto& one, const auto& other) {
                      return one.first == other.first && one.second.id == other.second.id;
                    });
}

Entry* EntryOf(Catalog& catalog, const LocalMap& map) {
  for (auto& [name, entry] : catalog) {
    if (entry.map.get() == &map) return &entry;
  }
  return nullptr;
}

class LocalStore final : public MapStore {
 public:
  LocalStore(const LocalStoreOptions& options, std::unique_ptr<Journal> journal);
  ~LocalStore() override { StopFolding(); }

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
  absl::StatusOr<std::vector<MapInfo>> List(const OpContext& context) const override;
  std::unique_ptr<MapReading> ReadNames(std::span<const std::string> names) const override;
  absl::StatusOr<std::unique_ptr<MapReading>> ReadVersion(std::string_view name,
                                                          int64_t number) const override;
  absl::StatusOr<StoreSnapshot> ScanAll(const OpContext&) override;
  absl::Status ApplyChanges(const OpContext&, std::span<const RowChanges> changes,
                            const StreamPlace& place) override;
  size_t bytes_in_use() const override { return memory_.used(); }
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
  absl::Status Save(Catalog catalog, std::shared_ptr<const PipelineRecords> pipelines)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(change_mutex_);
  std::shared_ptr<const PipelineRecords> CurrentPipelines() const;
  Catalog CopyCatalog() const;
  FoldScheduler::Maps AllMaps() const;
  void MakeRoom(LocalMap* writer, size_t bytes);
  void FoldIfDue(LocalMap& map);
  absl::Status Fold(LocalMap& map, std::atomic<size_t>& written);
  void StopFolding();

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
  std::atomic<uint64_t> renamings_ = 0;
  // By id. The stored catalogue lacks them, so a start discards their bases.
  std::map<uint64_t, StagedEntry> staged_ ABSL_GUARDED_BY(catalog_mutex_);

  // Last, because its tasks use everything above.
  std::optional<FoldScheduler> folds_;
};

LocalStore::LocalStore(const LocalStoreOptions& options, std::unique_ptr<Journal> journal)
    : options_(options),
      journal_(std::move(journal)),
      memory_(options.max_bytes),
      host_{*journal_, memory_, [this](LocalMap& map, size_t bytes) { MakeRoom(&map, bytes); },
            [this](LocalMap& map) { FoldIfDue(map); }} {
  if (!options.fold_slack_bytes) return;
  folds_.emplace(*options.fold_slack_bytes,
                 FoldScheduler::Host{*journal_, memory_, [this] { return AllMaps(); },
                                     std::bind_front(&LocalStore::Fold, this)});
}

class LocalStore::Import final : public MapImport {
 public:
  Import(LocalStore& store, ImportHeader header, MapRecord record, std::unique_ptr<BaseWriter> base)
      : store_(store),
        header_(std::move(header)),
        map_(store.NewMap(std::move(record))),
        base_(std::move(base)) {
    map_->set_position(header_.position);
  }

  ~Import() override {
    if (map_->published) return;
    base_.reset();
    map_.reset();
    store_.AwaitReaper();
  }

  RowCodec codec() const override { return map_->codec(); }

  absl::Status Add(const OpContext&, const Rows& rows) override {
    if (rows.keys.size() == 0) return absl::OkStatus();
    store_.MakeRoom(nullptr, StoredBytes(rows));
    RETURN_IF_ERROR(map_->Load(rows));
    return base_->Add(rows);
  }

  // In place of Add. The copy gets a base of its own, so that it outlasts the source's files.
  absl::Status CopyFrom(const OpContext& context, LocalMap& source) {
    RETURN_IF_ERROR(map_->ShareRowsOf(source));
    return ForEachBatch(context, *map_->TakeCut().cursor, [&](const Rows& rows) {
      store_.MakeRoom(nullptr, StoredBytes(rows));
      return base_->Add(rows);
    });
  }

  absl::StatusOr<MapInfo> Commit(const OpContext&) override {
    ASSIGN_OR_RETURN(const uint64_t chunks, base_->Finish());
    map_->Settle();
    MapInfo info = map_->Info();
    info.name = header_.map_name;
    const Entry entry{map_, {.chunks = chunks, .position = header_.position}};
    RETURN_IF_ERROR(store_.ApplyEdit(
        [&](CatalogContents& catalog) { return AddImport(header_, map_->record(), catalog); },
        &entry));
    return info;
  }

 private:
  LocalStore& store_;
  const ImportHeader header_;
  std::shared_ptr<LocalMap> map_;
  std::unique_ptr<BaseWriter> base_;
};

std::shared_ptr<LocalMap> LocalStore::NewMap(MapRecord record) {
  const auto reap = [this](LocalMap* map) {
    const uint64_t id = map->id();
    const bool published = map->published;
    delete map;
    if (!published) journal_->Discard(id, std::nullopt);
  };
  return {new LocalMap(std::move(record), host_),
          [this, reap](LocalMap* map) { reaper_.Submit([reap, map] { reap(map); }); }};
}

// Lets a call that dropped a map's last reference return with the room already free.
void LocalStore::AwaitReaper() {
  const auto reached = std::make_shared<std::promise<void>>();
  const std::future<void> future = reached->get_future();
  reaper_.Submit([reached] { reached->set_value(); });
  future.wait();
}

absl::Status LocalStore::Recover(const Cancellation& cancellation) {
  ASSIGN_OR_RETURN(StoredCatalog catalog, journal_->LoadCatalog());
  {
    Lock lock(catalog_mutex_);
    pipelines_ = std::make_shared<const PipelineRecords>(std::move(catalog.pipelines));
  }
  // Copies of one table shared its memory, and might not fit otherwise.
  std::map<std::string, std::vector<LocalMap*>> by_digest;
  for (const StoredMap& stored : catalog.maps) {
    const std::shared_ptr<LocalMap> map = NewMap(stored.record);
    map->published = true;
    ASSIGN_OR_RETURN(const LogEnd end, journal_->Replay(stored, [&](const Mutation& mutation) {
      map->Restore(mutation);
      return cancellation.Check();
    }));
    map->Settle();
    if (!stored.record.digest.empty()) {
      std::vector<LocalMap*>& copies = by_digest[stored.record.digest];
      for (LocalMap* const other : copies) map->ShareEqualPages(*other);
      copies.push_back(map.get());
    }
    map->set_next_write(end.next_write);
    map->set_position(end.position);
    Lock lock(catalog_mutex_);
    catalog_[stored.name] = {map, stored.checkpoint};
  }
  RETURN_IF_ERROR(journal_->StartWriting());
  for (const std::shared_ptr<LocalMap>& map : AllMaps()) FoldIfDue(*map);
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<Map>> LocalStore::Open(const OpContext&,
                                                      std::string_view name) const {
  {
    ReaderLock lock(catalog_mutex_);
    if (const auto entry = catalog_.find(name); entry != catalog_.end()) return entry->second.map;
  }
  RETURN_IF_ERROR(CheckMapName("map_name", name));
  return MapAbsent(name);
}

absl::StatusOr<std::vector<std::shared_ptr<Map>>> LocalStore::OpenAll(
    const OpContext&, std::span<const std::string> names) const {
  std::vector<std::shared_ptr<Map>> maps;
  maps.reserve(names.size());
  ReaderLock lock(catalog_mutex_);
  for (const std::string& name : names) {
    const auto entry = catalog_.find(name);
    maps.push_back(entry == catalog_.end() ? nullptr : entry->second.map);
  }
  return maps;
}

absl::StatusOr<std::vector<std::shared_ptr<Map>>> LocalStore::OpenByIds(
    const OpContext&, std::span<const uint64_t> ids) const {
  std::vector<std::shared_ptr<Map>> maps;
  maps.reserve(ids.size());
  ReaderLock lock(catalog_mutex_);
  std::map<uint64_t, Entry> entries = EntriesById();
  for (const uint64_t id : ids) maps.push_back(entries[id].map);
  return maps;
}

absl::StatusOr<std::vector<std::shared_ptr<Map>>> LocalStore::OpenExpiring(const OpContext&) const {
  std::vector<std::shared_ptr<Map>> maps;
  ReaderLock lock(catalog_mutex_);
  for (const auto& [name, entry] : catalog_) {
    if (entry.map->record().options.time_to_live) maps.push_back(entry.map);
  }
  return maps;
}

std::shared_ptr<const PipelineRecords> LocalStore::CurrentPipelines() const {
  ReaderLock lock(catalog_mutex_);
  return pipelines_;
}

// Of the maps that `open` adds, which it does again after a renaming.
class LocalStore::Reading final : public LocalReading {
 public:
  using Open = std::function<void(Reading&, const Catalog&)>;
  using LocalReading::Add;

  explicit Reading(const LocalStore& store) : LocalReading(store.renamings_), store_(store) {}
  Reading(const LocalStore& store, Open open) : Reading(store) {
    open_ = std::move(open);
    OpenMaps();
  }

 private:
  absl::Status Reopen() override {
    if (open_) OpenMaps();
    return absl::OkStatus();
  }

  void OpenMaps() {
    Clear();
    ReaderLock lock(store_.catalog_mutex_);
    open_(*this, store_.catalog_);
  }

  const LocalStore& store_;
  // Null for a version's maps, which are bound by id.
  Open open_;
};

std::unique_ptr<MapReading> LocalStore::ReadNames(std::span<const std::string> names) const {
  return std::make_unique<Reading>(*this, [names](Reading& reading, const Catalog& catalog) {
    reading.maps.reserve(names.size());
    for (const std::string& name : names) {
      const auto entry = catalog.find(name);
      reading.Add(entry == catalog.end() ? nullptr : entry->second.map);
    }
  });
}

absl::StatusOr<std::unique_ptr<MapReading>> LocalStore::ReadVersion(std::string_view name,
                                                                    int64_t number) const {
  auto reading = std::make_unique<Reading>(*this);
  ReaderLock lock(catalog_mutex_);
  ASSIGN_OR_RETURN(const PipelineVersion* const version, FindVersion(*pipelines_, name, number));
  reading->version = {pipelines_, version};
  reading->maps.reserve(version->maps.size());
  for (const MapBinding& map : version->maps) reading->Add(catalog_.at(map.name).map);
  return reading;
}

// It is a whole read, so that maps which are changed together show one position.
absl::StatusOr<std::vector<MapInfo>> LocalStore::List(const OpContext& context) const {
  Catalog listed;
  Reading reading(*this, [&](Reading& all, const Catalog& catalog) {
    listed = catalog;
    for (const auto& [name, entry] : catalog) all.Add(entry.map);
  });
  std::vector<MapInfo> maps;
  RETURN_IF_ERROR(reading.ReadWhole(context, [&] {
    maps.clear();
    for (const auto& [name, entry] : listed) maps.emplace_back(entry.map->Info()).name = name;
    return absl::OkStatus();
  }));
  return maps;
}

absl::StatusOr<StoreSnapshot> LocalStore::ScanAll(const OpContext&) {
  ReaderLock change_lock(change_mutex_);
  const Catalog catalog = CopyCatalog();
  std::vector<LocalMap*> maps;
  maps.reserve(catalog.size());
  for (const auto& [name, entry] : catalog) maps.push_back(entry.map.get());
  std::vector<std::unique_ptr<MapCursor>> cursors = LocalMap::ScanTogether(maps);
  StoreSnapshot snapshot{.pipelines = CurrentPipelines()};
  auto cursor = cursors.begin();
  for (const auto& [name, entry] : catalog) snapshot.maps[name] = std::move(*cursor++);
  return snapshot;
}

absl::Status LocalStore::ApplyChanges(const OpContext&, std::span<const RowChanges> changes,
                                      const StreamPlace& place) {
  using LocalChanges = std::vector<LocalMap::Change>;
  const auto find_maps = [&]() -> absl::StatusOr<LocalChanges> {
    LocalChanges found;
    ReaderLock lock(catalog_mutex_);
    for (const RowChanges& change : changes) {
      const auto entry = catalog_.find(change.name);
      const MapRecord* const now = entry == catalog_.end() ? nullptr : &entry->second.map->record();
      RETURN_IF_ERROR(CheckExpectedId(change.name, now, change.map->id()));
      found.push_back({change.name, entry->second.map, change.erases, change.inserts});
    }
    return found;
  };
  ASSIGN_OR_RETURN(const LocalChanges local, find_maps());
  return LocalMap::ApplyChanges(local, place, [&](absl::FunctionRef<absl::Status()> commit) {
    ReaderLock change_lock(change_mutex_);
    RETURN_IF_ERROR(find_maps().status());
    return commit();
  });
}

absl::StatusOr<std::unique_ptr<MapImport>> LocalStore::BeginImport(const OpContext&,
                                                                   const ImportHeader& header,
                                                                   const MapOptions& options) {
  return NewImport(header, options);
}

absl::StatusOr<uint64_t> LocalStore::StageCopy(const OpContext& context, uint64_t id,
                                               const std::string& digest) {
  const std::shared_ptr<LocalMap> source = [&] {
    ReaderLock lock(catalog_mutex_);
    return EntriesById()[id].map;
  }();
  if (source == nullptr) return NoMapWithDigest(id, digest);
  const MapInfo info = source->Info();
  if (info.digest != digest) return NoMapWithDigest(id, digest);
  ASSIGN_OR_RETURN(const auto import, NewImport(HeaderOfStagedCopy(info), info.options));
  RETURN_IF_ERROR(import->CopyFrom(context, *source));
  ASSIGN_OR_RETURN(const MapInfo copy, import->Commit(context));
  return copy.map_id;
}

absl::StatusOr<std::unique_ptr<LocalStore::Import>> LocalStore::NewImport(
    const ImportHeader& header, const MapOptions& options) {
  RETURN_IF_ERROR(CheckImportHeader(header));
  ASSIGN_OR_RETURN(MapRecord record, MapRecord::New(header.spec, options));
  record.digest = header.digest;
  const CatalogContents now = [&] {
    ReaderLock lock(catalog_mutex_);
    return Contents();
  }();
  // The commit decides; this spares the caller an upload that is bound to fail.
  const auto add = [&](CatalogContents& catalog) { return AddImport(header, record, catalog); };
  RETURN_IF_ERROR(Edited(now, add, options_.max_maps).status());
  ASSIGN_OR_RETURN(std::unique_ptr<BaseWriter> base, journal_->NewBase(record.id, 0));
  return std::make_unique<Import>(*this, header, std::move(record), std::move(base));
}

void LocalStore::ExpireStaged() {
  const auto now = std::chrono::steady_clock::now();
  const auto expired = [&](const auto& staged) { return staged.second.deadline <= now; };
  {
    ReaderLock lock(catalog_mutex_);
    if (std::none_of(staged_.begin(), staged_.end(), expired)) return;
  }
  Lock lock(catalog_mutex_);
  std::erase_if(staged_, expired);
}

std::optional<DiskHealth> LocalStore::disk_health() const {
  std::optional<DiskHealth> health = journal_->health();
  if (health && folds_) health->needed_bytes += folds_->NeededBytes();
  return health;
}

absl::Status LocalStore::Close() {
  StopFolding();
  AwaitReaper();
  return journal_->Close();
}

FoldScheduler::Maps LocalStore::AllMaps() const {
  FoldScheduler::Maps maps;
  ReaderLock lock(catalog_mutex_);
  maps.reserve(catalog_.size());
  for (const auto& [name, entry] : catalog_) maps.push_back(entry.map);
  return maps;
}

Catalog LocalStore::CopyCatalog() const {
  ReaderLock lock(catalog_mutex_);
  return catalog_;
}

CatalogContents LocalStore::Contents() const {
  CatalogContents contents{.pipelines = *pipelines_};
  for (const auto& [name, entry] : catalog_) contents.maps[name] = entry.map->record();
  for (const auto& [id, staged] : staged_) contents.staged[id] = staged.entry.map->record();
  return contents;
}

std::map<uint64_t, Entry> LocalStore::EntriesById() const {
  std::map<uint64_t, Entry> entries;
  for (const auto& [name, entry] : catalog_) entries[entry.map->id()] = entry;
  for (const auto& [id, staged] : staged_) entries[id] = staged.entry;
  return entries;
}

// As Change, but `edit` may also add `import`, unless that is null.
absl::Status LocalStore::ApplyEdit(CatalogEdit edit, const Entry* import) {
  ASSIGN_OR_RETURN(const std::vector<uint64_t> dropped, StoreEdit(edit, import));
  // An export may keep a map in memory for long, but it need not keep it on disk.
  for (const uint64_t id : dropped) journal_->Discard(id, std::nullopt);
  if (!dropped.empty()) AwaitReaper();
  return absl::OkStatus();
}

// Gives the ids of the maps that the edit has dropped.
absl::StatusOr<std::vector<uint64_t>> LocalStore::StoreEdit(CatalogEdit edit, const Entry* import) {
  Lock change_lock(change_mutex_);
  CatalogContents before;
  std::map<uint64_t, Entry> entries;
  {
    ReaderLock lock(catalog_mutex_);
    before = Contents();
    entries = EntriesById();
  }
  if (import != nullptr) entries[import->map->id()] = *import;
  ASSIGN_OR_RETURN(CatalogContents after, Edited(before, edit, options_.max_maps));

  Catalog next;
  for (const auto& [name, record] : after.maps) {
    next[name] = entries.at(record.id);
    entries.erase(record.id);
  }
  if (!SameMaps(before.maps, after.maps) || before.pipelines != after.pipelines) {
    RETURN_IF_ERROR(
        Save(std::move(next), std::make_shared<const PipelineRecords>(std::move(after.pipelines))));
  }

  std::vector<uint64_t> dropped;
  Lock lock(catalog_mutex_);
  std::erase_if(staged_, [&](const auto& staged) { return !after.staged.contains(staged.first); });
  for (const auto& [id, entry] : entries) {
    entry.map->published = false;
    if (!after.staged.contains(id)) {
      dropped.push_back(id);
    } else if (!before.staged.contains(id)) {
      staged_[id] = {entry, std::chrono::steady_clock::now() + options_.staged_timeout};
    }
  }
  return dropped;
}

// Stores them, and only then shows them, so a failure changes nothing.
absl::Status LocalStore::Save(Catalog catalog, std::shared_ptr<const PipelineRecords> pipelines) {
  StoredCatalog stored{.pipelines = *pipelines};
  stored.maps.reserve(catalog.size());
  for (const auto& [name, entry] : catalog) {
    stored.maps.push_back({name, entry.map->record(), entry.checkpoint});
  }
  RETURN_IF_ERROR(journal_->SaveCatalog(stored));
  for (const auto& [name, entry] : catalog) entry.map->published = true;
  Lock lock(catalog_mutex_);
  ++renamings_;
  catalog_.swap(catalog);
  pipelines_.swap(pipelines);
  return absl::OkStatus();
}

void LocalStore::MakeRoom(LocalMap* writer, size_t bytes) {
  if (folds_) folds_->MakeRoom(writer, bytes);
}

void LocalStore::FoldIfDue(LocalMap& map) {
  if (folds_) folds_->FoldIfDue(map);
}

void LocalStore::StopFolding() {
  closing_.Cancel();
  if (folds_) folds_->Stop();
}

// Writes the map's rows as a new base, which makes the old base and the log so far needless.
absl::Status LocalStore::Fold(LocalMap& map, std::atomic<size_t>& written) {
  std::optional<Checkpoint> current;
  if (Catalog catalog = CopyCatalog(); const Entry* entry = EntryOf(catalog, map)) {
    current = entry->checkpoint;
  }
  if (!current) return absl::CancelledError();
  const LocalMap::Cut cut = map.TakeCut();
  Checkpoint next{.generation = current->generation + 1,
                  .log_start = cut.next_write,
                  .position = cut.cursor->info().position};

  const auto write_base = [&] {
    ASSIGN_OR_RETURN(const auto base, journal_->NewBase(map.id(), next.generation));
    const auto add = [&](const Rows& rows) {
      RETURN_IF_ERROR(map.published ? base->Add(rows) : absl::CancelledError());
      written += StoredBytes(rows);
      return absl::OkStatus();
    };
    RETURN_IF_ERROR(ForEachBatch(OpContext(nullptr, {}, &closing_), *cut.cursor, add));
    ASSIGN_OR_RETURN(next.chunks, base->Finish());
    Lock change_lock(change_mutex_);
    Catalog catalog = CopyCatalog();
    Entry* const entry = EntryOf(catalog, map);
    if (entry == nullptr) return absl::CancelledError();
    entry->checkpoint = next;
    return Save(std::move(catalog), CurrentPipelines());
  };
  absl::Status status = write_base();
  journal_->Discard(map.id(), status.ok() ? next : *current);
  if (status.ok()) map.ForgetWaste(cut);
  return status;
}

}  // namespace

absl::StatusOr<std::unique_ptr<MapStore>> OpenLocalStore(const LocalStoreOptions& options,
                                                         std::unique_ptr<Journal> journal,
                                                         const Cancellation& cancellation) {
  auto store = std::make_unique<LocalStore>(options, std::move(journal));
  RETURN_IF_ERROR(store->Recover(cancellation));
  return store;
}

}  // namespace tensorops
