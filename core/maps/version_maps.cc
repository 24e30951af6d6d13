#include "core/maps/version_maps.h"

#include <algorithm>
#include <set>

#include "core/base/status.h"
#include "core/maps/map_rules.h"

namespace tensorops {
namespace {

std::set<std::string> ColumnMapNames(const TableRecords& tables) {
  std::set<std::string> names;
  for (const auto& [table, schema] : tables) {
    for (const TableColumn& column : schema.columns)
      names.insert(ColumnMapName(table, column.name));
  }
  return names;
}

// For a source that has been resolved.
MapBinding BindingTo(const MapSource& source, const CatalogContents& catalog) {
  if (!source.followed) return {source.alias, "", *source.id, /*owned=*/!source.digest->empty()};
  return {.alias = source.alias,
          .name = *source.followed,
          .spec = catalog.Find(*source.followed)->spec};
}

// Gives every source an id and a digest.
absl::StatusOr<std::vector<MapSource>> ResolveSources(const OpContext& context,
                                                      const MapWriter& store,
                                                      const CatalogContents& catalog,
                                                      std::span<const MapSource> given) {
  std::vector<MapSource> sources(given.begin(), given.end());
  std::vector<uint64_t> ids;
  const std::set<std::string> columns = ColumnMapNames(catalog.tables);
  for (MapSource& source : sources) {
    if (!source.id) {
      const std::string name = source.followed.value_or(source.alias);
      const MapRecord* const named = catalog.Find(name);
      if (named == nullptr) return MapAbsent(name);
      if (columns.contains(name)) source.followed = name;
      source.id = named->id;
      source.digest = "";
    }
    ids.push_back(*source.id);
  }
  ASSIGN_OR_RETURN(const auto maps, store.OpenByIds(context, ids));
  // A staged map has no owner.
  const bool are_staged =
      std::ranges::all_of(ids, [&](uint64_t id) { return catalog.staged.contains(id); });
  const auto owned = OwnedIds(are_staged ? PipelineRecords() : catalog.pipelines);
  for (size_t i = 0; i < sources.size(); ++i) {
    MapSource& source = sources[i];
    if (maps[i] == nullptr && !source.followed) return NoMapWithId(source.alias, ids[i]);
    if (source.digest) continue;
    source.digest = catalog.staged.contains(ids[i]) ? maps[i]->record().digest : "";
    if (!owned.contains(ids[i])) continue;
    ASSIGN_OR_RETURN(const MapInfo info, maps[i]->Describe(context));
    source.digest = info.digest;
  }
  return sources;
}

}  // namespace

absl::StatusOr<std::vector<MapBinding>> FindBindings(const OpContext& context, MapWriter& store,
                                                     std::span<const MapSource> sources) {
  ASSIGN_OR_RETURN(const CatalogContents catalog, store.ReadCatalog(context));
  ASSIGN_OR_RETURN(const std::vector<MapSource> resolved,
                   ResolveSources(context, store, catalog, sources));
  std::vector<MapBinding> bindings;
  bindings.reserve(resolved.size());
  for (const MapSource& source : resolved) bindings.push_back(BindingTo(source, catalog));
  return bindings;
}

absl::StatusOr<std::vector<MapBinding>> PrepareBindings(const OpContext& context, MapWriter& store,
                                                        std::span<const MapSource> sources,
                                                        std::vector<uint64_t>& copies) {
  ASSIGN_OR_RETURN(CatalogContents catalog, store.ReadCatalog(context));
  ASSIGN_OR_RETURN(const std::vector<MapSource> resolved,
                   ResolveSources(context, store, catalog, sources));
  // From here on, `catalog.staged` has the maps that a table may take for itself.
  for (const MapSource& source : resolved) {
    if (source.digest->empty()) catalog.staged.erase(*source.id);
  }
  std::vector<MapBinding> bindings;
  for (const MapSource& source : resolved) {
    const std::string& digest = *source.digest;
    MapBinding& map = bindings.emplace_back(BindingTo(source, catalog));
    if (!map.owned) continue;
    const auto staged = catalog.staged.extract(map.id);
    if (staged && staged.mapped().digest == digest) continue;
    const absl::StatusOr<uint64_t> copy = store.StageCopy(context, map.id, digest);
    RETURN_IF_ERROR(WithContext("table " + Quoted(map.alias), copy.status()));
    map.id = copies.emplace_back(*copy);
  }
  return bindings;
}

}  // namespace tensorops
