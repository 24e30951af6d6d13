#include "core/maps/version_maps.h"

#include <set>

#include "core/base/status.h"
#include "core/maps/map_rules.h"

namespace tensorops {
namespace {

// Gives every source an id and a digest.
absl::StatusOr<std::vector<MapSource>> ResolveSources(const OpContext& context,
                                                      const MapWriter& store,
                                                      const CatalogContents& catalog,
                                                      std::span<const MapSource> given) {
  std::vector<MapSource> sources(given.begin(), given.end());
  std::vector<uint64_t> ids;
  for (MapSource& source : sources) {
    if (!source.id) {
      const MapRecord* const named = catalog.Find(source.alias);
      if (named == nullptr) return MapAbsent(source.alias);
      source.id = named->id;
      source.digest = "";
    }
    ids.push_back(*source.id);
  }
  ASSIGN_OR_RETURN(const auto maps, store.OpenByIds(context, ids));
  const std::set<uint64_t> owned = OwnedIds(catalog.pipelines);
  for (size_t i = 0; i < sources.size(); ++i) {
    MapSource& source = sources[i];
    if (maps[i] == nullptr) return NoMapWithId(source.alias, ids[i]);
    if (source.digest) continue;
    source.digest = catalog.staged.contains(ids[i]) ? maps[i]->record().digest : "";
    if (!owned.contains(ids[i])) continue;
    ASSIGN_OR_RETURN(const MapInfo info, maps[i]->Describe(context));
    source.digest = info.digest;
  }
  return sources;
}

}  // namespace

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
    MapBinding& map = bindings.emplace_back(
        MapBinding{.alias = source.alias, .name = {}, .id = *source.id, .owned = !digest.empty()});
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
