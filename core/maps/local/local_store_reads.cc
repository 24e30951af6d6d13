// The members of LocalStore that find maps and read them.

#include <functional>
#include <utility>

#include "core/base/status.h"
#include "core/maps/local/local_reading.h"
#include "core/maps/local/local_store_impl.h"
#include "core/maps/map_rules.h"

namespace tensorops::local {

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
    if (open_) {
      OpenMaps();
      return absl::OkStatus();
    }
    ReaderLock lock(store_.catalog_mutex_);
    for (size_t i = 0; i < maps.size(); ++i) {
      if (!version->maps[i].is_followed()) continue;
      const auto entry = store_.catalog_.find(version->maps[i].name);
      Replace(i, entry == store_.catalog_.end() ? nullptr : entry->second.map);
    }
    return absl::OkStatus();
  }

  void OpenMaps() {
    Clear();
    ReaderLock lock(store_.catalog_mutex_);
    open_(*this, store_.catalog_);
  }

  const LocalStore& store_;
  // Null for a version's maps, of which only the followed ones are opened again.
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

// Reads as lookups do, so that maps which are changed together show one position.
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
  StoreSnapshot snapshot{.pipelines = CurrentPipelines(), .tables = CurrentTables()};
  auto cursor = cursors.begin();
  for (const auto& [name, entry] : catalog) snapshot.maps[name] = std::move(*cursor++);
  return snapshot;
}

}  // namespace tensorops::local
