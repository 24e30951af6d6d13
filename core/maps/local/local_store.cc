#include "core/maps/local/local_store.h"

#include <algorithm>
#include <future>
#include <utility>

#include "core/base/status.h"
#include "core/maps/changes.h"
#include "core/maps/local/local_store_impl.h"
#include "core/maps/map_rules.h"

namespace tensorops::local {
namespace {

bool SameMaps(const CatalogContents::Named& left, const CatalogContents::Named& right) {
  return std::equal(left.begin(), left.end(), right.begin(), right.end(),
                    [](const auto& one, const auto& other) {
                      return one.first == other.first && one.second.id == other.second.id;
                    });
}

}  // namespace

LocalStore::LocalStore(const LocalStoreOptions& options, std::unique_ptr<Journal> journal)
    : options_(options),
      journal_(std::move(journal)),
      memory_(options.max_bytes),
      host_{*journal_, memory_, [this](LocalMap& map, size_t bytes) { AwaitSpace(&map, bytes); },
            [this](LocalMap& map) { CheckpointIfDue(map); }} {
  if (!options.checkpoint_slack_bytes) return;
  checkpoints_.emplace(
      *options.checkpoint_slack_bytes,
      CheckpointScheduler::Host{*journal_, memory_, [this] { return AllMaps(); },
                                std::bind_front(&LocalStore::WriteCheckpoint, this)});
}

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

// Lets a call that dropped a map's last reference return with the space already free.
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
    tables_ = std::make_shared<const TableRecords>(std::move(catalog.tables));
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
  for (const std::shared_ptr<LocalMap>& map : AllMaps()) CheckpointIfDue(*map);
  return absl::OkStatus();
}

std::shared_ptr<const PipelineRecords> LocalStore::CurrentPipelines() const {
  ReaderLock lock(catalog_mutex_);
  return pipelines_;
}

std::shared_ptr<const TableRecords> LocalStore::CurrentTables() const {
  ReaderLock lock(catalog_mutex_);
  return tables_;
}

absl::Status LocalStore::ApplyChanges(const OpContext& context, std::span<const RowChanges> changes,
                                      const StreamPlace& stream) {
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
  return LocalMap::ApplyChanges(local, stream, [&](absl::FunctionRef<absl::Status()> commit) {
    ReaderLock change_lock(change_mutex_);
    RETURN_IF_ERROR(find_maps().status());
    for (const RowChanges& change : changes) {
      RETURN_IF_ERROR(CheckRequiredKeys(context, change, *change.map));
    }
    return commit();
  });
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

absl::Status LocalStore::Close() {
  StopCheckpoints();
  AwaitReaper();
  return journal_->Close();
}

Catalog LocalStore::CopyCatalog() const {
  ReaderLock lock(catalog_mutex_);
  return catalog_;
}

CatalogContents LocalStore::Contents() const {
  CatalogContents contents{.pipelines = *pipelines_, .tables = *tables_};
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
  if (!SameMaps(before.maps, after.maps) || before.pipelines != after.pipelines ||
      before.tables != after.tables) {
    RETURN_IF_ERROR(Save(std::move(next),
                         std::make_shared<const PipelineRecords>(std::move(after.pipelines)),
                         std::make_shared<const TableRecords>(std::move(after.tables))));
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
absl::Status LocalStore::Save(Catalog catalog, std::shared_ptr<const PipelineRecords> pipelines,
                              std::shared_ptr<const TableRecords> tables) {
  StoredCatalog stored{.pipelines = *pipelines, .tables = *tables};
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
  tables_.swap(tables);
  return absl::OkStatus();
}

}  // namespace tensorops::local

namespace tensorops {

absl::StatusOr<std::unique_ptr<MapStore>> OpenLocalStore(const LocalStoreOptions& options,
                                                         std::unique_ptr<Journal> journal,
                                                         const Cancellation& cancellation) {
  auto store = std::make_unique<local::LocalStore>(options, std::move(journal));
  RETURN_IF_ERROR(store->Recover(cancellation));
  return store;
}

}  // namespace tensorops
