#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "core/maps/catalog_edits.h"
#include "core/maps/map_catalog.h"

namespace tensorops {

// One map's part of an ApplyChanges. Either column of keys may be empty.
template <typename MapType>
struct RowChangesOf {
  std::string name;
  // What the name stood for when the rows were encoded.
  std::shared_ptr<MapType> map;
  // Erases are applied before inserts.
  Column erases = {};
  Rows inserts = {};
  // Keys that the map must have. None is among `erases`.
  Column required = {};
};
using RowChanges = RowChangesOf<Map>;

// The changes to a store that span several maps, or its catalogue. Thread-safe.
class MapWriter : public MapCatalog {
 public:
  // Stores and shows the changes in one step, with `stream.position` unless that is zero. They are
  // to different maps, and within the limits of changes.h. In that same step it checks that each
  // name still stands for its map (MAP_ID_MISMATCH), CheckPosition and CheckRequiredKeys. May wait
  // for the disk.
  virtual absl::Status ApplyChanges(const OpContext& context, std::span<const RowChanges> changes,
                                    const StreamPlace& stream) = 0;

  // An import without rows creates an empty map. It starts at `header.position`.
  virtual absl::StatusOr<std::unique_ptr<MapImport>> BeginImport(const OpContext& context,
                                                                 const ImportHeader& header,
                                                                 const MapOptions& options) = 0;
  absl::StatusOr<std::unique_ptr<MapImport>> BeginImport(const OpContext& context,
                                                         const ImportHeader& header) {
    return BeginImport(context, header, {});
  }
  // Stages an independent copy of a named or staged map, with its digest, and gives the copy's id.
  // MAP_ABSENT unless the rows that were copied are those for which the map has `digest`.
  virtual absl::StatusOr<uint64_t> StageCopy(const OpContext& context, uint64_t id,
                                             const std::string& digest);

  // Stores in one step what `edit` makes of the catalogue, if Edited accepts it. An edit can move
  // and drop maps, but not make them. It is called again if another server changes a pipeline, a
  // table, or a name that is in `names` or that it has changed or bound. If it needs only some
  // names and no staged maps, `names` spares a remote store from reading the others.
  virtual absl::Status Change(const OpContext& context, CatalogEdit edit,
                              std::span<const std::string> names) = 0;
  absl::Status Change(const OpContext& context, CatalogEdit edit) {
    return Change(context, edit, {});
  }
  // What Change would show its edit now.
  absl::StatusOr<CatalogContents> ReadCatalog(const OpContext& context);
  absl::Status Swap(const OpContext& context, std::span<const SwapPair> pairs,
                    bool allow_spec_change);
  // `expected_id` may be zero for any.
  absl::Status Delete(const OpContext& context, std::string_view name, uint64_t expected_id);
};

}  // namespace tensorops
