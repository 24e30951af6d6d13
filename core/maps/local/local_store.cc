#include "core/maps/local/local_store.h"

#include <future>
#include <map>
#include <set>
#include <utility>

#include "core/base/status.h"
#include "core/maps/local/fold_scheduler.h"
#include "core/maps/local/local_map.h"
#include "core/maps/map_rules.h"
#include "core/runtime/thread_pool.h"

namespace tensorops {
namespace {

struct Entry {
  std::shared_ptr<LocalMap> map;
  Checkpoint checkpoint;
};

using Catalog = std::map<std::string, Entry, std::less<>>;

const MapRecord* FindRecord(const Catalog& catalog, std::string_view name) {
  const auto entry = catalog.find(name);
  return entry == catalog.end() ? nullptr : &entry->second.map->record();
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
  absl::StatusOr<std::vector<MapInfo>> List(const OpContext&) const override;
  size_t bytes_in_use() const override { return memory_.used(); }
  absl::StatusOr<std::unique_ptr<MapImport>> BeginImport(const OpContext&,
                                                         const ImportHeader& header,
                                                         const MapOptions& options) override;
  absl::Status Swap(const OpContext&, std::span<const SwapPair> pairs,
                    bool allow_spec_change) override;
  absl::Status Delete(const OpContext&, std::string_view name, uint64_t expected_id) override;
  std::optional<DiskHealth> disk_health() const override;
  absl::Status Close() override;

 private:
  class Import;

  std::shared_ptr<LocalMap> NewMap(MapRecord record);
  void AwaitReaper();
  absl::Status CheckRoomFor(const ImportHeader& header, const Catalog& catalog) const;
  absl::Status Change(absl::FunctionRef<absl::Status(Catalog&)> edit);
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

  // Held from reading the catalogue until the changed one is stored. Readers never need it.
  Mutex change_mutex_ ABSL_ACQUIRED_BEFORE(catalog_mutex_);
  mutable SharedMutex catalog_mutex_;
  Catalog catalog_ ABSL_GUARDED_BY(catalog_mutex_);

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
        base_(std::move(base)) {}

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

  absl::StatusOr<MapInfo> Commit(const OpContext&) override {
    ASSIGN_OR_RETURN(const uint64_t chunks, base_->Finish());
    MapInfo info = map_->Info();
    info.name = header_.map_name;
    RETURN_IF_ERROR(store_.Change([&](Catalog& catalog) {
      RETURN_IF_ERROR(store_.CheckRoomFor(header_, catalog));
      catalog[header_.map_name] = {map_, {.chunks = chunks}};
      return absl::OkStatus();
    }));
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
  ASSIGN_OR_RETURN(const std::vector<StoredMap> stored_maps, journal_->LoadCatalog());
  for (const StoredMap& stored : stored_maps) {
    const std::shared_ptr<LocalMap> map = NewMap(stored.record);
    map->published = true;
    ASSIGN_OR_RETURN(const uint64_t next_write,
                     journal_->Replay(stored, [&](const Mutation& mutation) {
                       map->Restore(mutation);
                       return cancellation.Check();
                     }));
    map->set_next_write(next_write);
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

absl::StatusOr<std::vector<MapInfo>> LocalStore::List(const OpContext&) const {
  std::vector<MapInfo> maps;
  ReaderLock lock(catalog_mutex_);
  for (const auto& [name, entry] : catalog_) maps.emplace_back(entry.map->Info()).name = name;
  return maps;
}

absl::Status LocalStore::CheckRoomFor(const ImportHeader& header, const Catalog& catalog) const {
  const MapRecord* const current = FindRecord(catalog, header.map_name);
  RETURN_IF_ERROR(CheckPublish(header, current));
  if (current != nullptr || catalog.size() < options_.max_maps) return absl::OkStatus();
  return Error(Reason::kStoreFull, "there are {} maps, and the limit is {} (--max-maps)",
               catalog.size(), options_.max_maps);
}

absl::StatusOr<std::unique_ptr<MapImport>> LocalStore::BeginImport(const OpContext&,
                                                                   const ImportHeader& header,
                                                                   const MapOptions& options) {
  RETURN_IF_ERROR(CheckMapName("map_name", header.map_name));
  ASSIGN_OR_RETURN(MapRecord record, MapRecord::New(header.spec, options));
  {
    // The commit decides; this spares the caller an upload that is bound to fail.
    ReaderLock lock(catalog_mutex_);
    RETURN_IF_ERROR(CheckRoomFor(header, catalog_));
  }
  ASSIGN_OR_RETURN(std::unique_ptr<BaseWriter> base, journal_->NewBase(record.id, 0));
  return std::make_unique<Import>(*this, header, std::move(record), std::move(base));
}

absl::Status LocalStore::Swap(const OpContext&, std::span<const SwapPair> pairs,
                              bool allow_spec_change) {
  return Change([&](Catalog& catalog) {
    RETURN_IF_ERROR(CheckSwap(pairs, allow_spec_change,
                              [&](std::string_view name) { return FindRecord(catalog, name); }));
    for (const SwapPair& pair : pairs) {
      std::swap(catalog[pair.first_name], catalog[pair.second_name]);
      if (catalog[pair.first_name].map == nullptr) catalog.erase(pair.first_name);
    }
    return absl::OkStatus();
  });
}

absl::Status LocalStore::Delete(const OpContext&, std::string_view name, uint64_t expected_id) {
  RETURN_IF_ERROR(CheckMapName("map_name", name));
  return Change([&](Catalog& catalog) {
    const auto entry = catalog.find(name);
    if (entry == catalog.end()) return MapAbsent(name);
    RETURN_IF_ERROR(CheckExpectedId(name, &entry->second.map->record(), expected_id));
    catalog.erase(entry);
    return absl::OkStatus();
  });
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

// Edits a copy, stores it, and only then shows it, so a failure at any step changes nothing.
absl::Status LocalStore::Change(absl::FunctionRef<absl::Status(Catalog&)> edit) {
  std::vector<uint64_t> dropped;
  {
    Lock change_lock(change_mutex_);
    Catalog next = CopyCatalog();
    RETURN_IF_ERROR(edit(next));
    std::vector<StoredMap> stored;
    stored.reserve(next.size());
    for (const auto& [name, entry] : next) {
      stored.push_back({name, entry.map->record(), entry.checkpoint});
    }
    RETURN_IF_ERROR(journal_->SaveCatalog(stored));

    std::set<LocalMap*> kept;
    for (const auto& [name, entry] : next) kept.insert(entry.map.get());
    for (LocalMap* map : kept) map->published = true;
    {
      Lock lock(catalog_mutex_);
      catalog_.swap(next);
    }
    for (const auto& [name, previous] : next) {
      if (kept.contains(previous.map.get())) continue;
      previous.map->published = false;
      dropped.push_back(previous.map->id());
    }
  }
  // An export may keep a map in memory for long, but it need not keep it on disk.
  for (const uint64_t id : dropped) journal_->Discard(id, std::nullopt);
  if (!dropped.empty()) AwaitReaper();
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
  Checkpoint next{.generation = current->generation + 1, .log_start = cut.next_write};

  const auto write_base = [&] {
    ASSIGN_OR_RETURN(const auto base, journal_->NewBase(map.id(), next.generation));
    while (true) {
      RETURN_IF_ERROR(map.published ? closing_.Check() : absl::CancelledError());
      ASSIGN_OR_RETURN(const Rows rows,
                       cut.cursor->Next({}, kMiB, MapCursor::Parts::kKeysAndValues));
      if (rows.keys.size() == 0) break;
      RETURN_IF_ERROR(base->Add(rows));
      written += StoredBytes(rows);
    }
    ASSIGN_OR_RETURN(next.chunks, base->Finish());
    return Change([&](Catalog& catalog) {
      Entry* const entry = EntryOf(catalog, map);
      if (entry == nullptr) return absl::CancelledError();
      entry->checkpoint = next;
      return absl::OkStatus();
    });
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
