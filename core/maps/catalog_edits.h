#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/bytes.h"
#include "core/maps/map_record.h"
#include "core/maps/pipeline_record.h"
#include "core/maps/table_record.h"
#include "tensorops/map_types.h"

// Every change to what a store holds, other than to rows, is an edit of a plain value, which
// MapWriter::Change then stores in one step. So the rules are the same in every store.
namespace tensorops {

struct CatalogContents {
  using Named = SharedMap<MapRecord>;

  // Null if the name is free.
  const MapRecord* Find(std::string_view name) const { return maps.Find(name); }
  // Named or staged, by a search of them all. Null for an id that is neither.
  std::vector<const MapRecord*> FindByIds(std::span<const uint64_t> ids) const;

  // A map that an edit leaves in neither of these two is deleted.
  Named maps = {};
  // By id.
  std::map<uint64_t, MapRecord> staged = {};
  PipelineRecords pipelines = {};
  TableRecords tables = {};
};

using CatalogEdit = absl::FunctionRef<absl::Status(CatalogContents&)>;

// Edits a copy, and checks what holds for every edit: MAP_IN_USE if a version or a table would lose
// a map, and STORE_FULL past `max_maps` user maps or past the limits of NewVersion. As many maps
// may be staged as may be named in all, since a restore stages every one.
absl::StatusOr<CatalogContents> Edited(const CatalogContents& before, CatalogEdit edit,
                                       size_t max_maps);

// Whether `name` has a map of this spec after an edit, or else was not shown to the edit.
bool KeepsSpec(std::string_view name, const std::optional<MapSpec>& spec,
               const CatalogContents& before, const CatalogContents& after);

// After a failure, each of these leaves `catalog` half edited.

// Names or stages an import, if its header's conditions hold.
absl::Status AddImport(const ImportHeader& header, const MapRecord& record,
                       CatalogContents& catalog);
absl::Status SwapNames(std::span<const SwapPair> pairs, bool allow_spec_change,
                       CatalogContents& catalog);
absl::Status DeleteName(std::string_view name, uint64_t expected_id, CatalogContents& catalog);

struct NewVersion {
  static constexpr size_t kMostPipelines = 1024;
  static constexpr size_t kMostDefinitionBytes = 16 * kMiB;
  // Every server holds every definition in memory.
  static constexpr size_t kMostBytesOfAllDefinitions = 256 * kMiB;
  // Of all versions together.
  static constexpr size_t kMostOwnedMaps = 65'536;

  std::string pipeline_name;
  // With a number of zero for the next, and without the names of the maps that it binds by id. A
  // map that is marked as owned must still be staged.
  PipelineVersion version;
  bool activate = false;
  size_t max_versions = 1;
};

struct AddedVersion {
  int64_t number = 0;
  // The old versions that were deleted to keep to `max_versions`, in ascending order.
  std::vector<int64_t> dropped = {};
};

// Binds the version to its maps, and names those that are staged. Past `max_versions`, versions are
// deleted in this order, and the oldest first within each group:
//   1. those below the active one to which no rollback leads;
//   2. those that are two or more rollbacks away;
//   3. those above the active one, which callers may be trying out;
//   4. the one that is one rollback away.
absl::StatusOr<AddedVersion> AddVersion(const NewVersion& request, CatalogContents& catalog);
// `expected_active` may be zero for any.
absl::Status ActivateVersion(std::string_view name, int64_t number, int64_t expected_active,
                             CatalogContents& catalog);
// Activates the version that was active before this one, and gives its number. A second rollback
// goes further back. `expected_active` may be zero for any.
absl::StatusOr<int64_t> RollBackVersion(std::string_view name, int64_t expected_active,
                                        CatalogContents& catalog);
// Keeps `keep` versions: the active one, those that rollbacks reach from it, and if that is too few
// the newest. It also keeps those of the newest `keep` that are above the active one, and the
// active one in any case. Gives the numbers of the deleted ones, in ascending order.
absl::StatusOr<std::vector<int64_t>> PruneVersions(std::string_view name, size_t keep,
                                                   CatalogContents& catalog);
// A `number` of zero deletes them all.
absl::Status DeleteVersion(std::string_view name, int64_t number, CatalogContents& catalog);

// MAP_ABSENT, for a version that cannot be bound to `id`.
absl::Status NoMapWithId(std::string_view alias, uint64_t id);
// MAP_ABSENT, for a map that was to be copied but is gone or has been written to.
absl::Status NoMapWithDigest(uint64_t id, std::string_view digest);

}  // namespace tensorops
