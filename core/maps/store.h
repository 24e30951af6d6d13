#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <chrono>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/maps/catalog_edits.h"
#include "core/maps/map_record.h"
#include "core/maps/rows/blob.h"
#include "core/maps/rows/rows.h"
#include "core/runtime/context.h"
#include "tensorops/map_types.h"

// What every place that keeps maps provides. Stores see only bytes; map_ops.h gives them meaning.
// A write that fails with STORE_UNAVAILABLE may have happened. Any other failure changes nothing.
// A call that waits on the network gives up once its `context` is unwanted, and fails as that does;
// such a write too may have happened.
namespace tensorops {

// Where a lookup puts its answers: one for each key. Absent keys' values are left untouched.
struct LookupOutput {
  bool* found = nullptr;
  // The one that suits the map's value width; or neither, to test for presence alone.
  char* fixed_values = nullptr;
  Blob* variable_values = nullptr;
};

// Is shown the values of consecutive keys from `first` on, null for an absent one. They last only
// for the call, which may hold off writers and so must be short.
using ValueVisitor = absl::FunctionRef<void(size_t first, std::span<const char* const> values)>;

// Reads a map as it was at one moment. Not thread-safe.
class MapCursor {
 public:
  enum class Parts { kKeys, kKeysAndValues };

  virtual ~MapCursor() = default;
  virtual const MapRecord& record() const = 0;
  // Without the name.
  virtual const MapInfo& info() const = 0;
  // About `bytes` of further rows, and at least one. None at the end.
  virtual absl::StatusOr<Rows> Next(const OpContext& context, size_t bytes, Parts parts) = 0;
};

// Hands the cursor's remaining rows to `take`, a batch at a time, while `context` is wanted.
absl::Status ForEachBatch(const OpContext& context, MapCursor& cursor,
                          absl::FunctionRef<absl::Status(const Rows&)> take);

// What one call of Map::Sweep did.
struct Swept {
  size_t erased = 0;
  // Whether it ended a pass, which has looked at every row that was there when the pass began.
  bool pass_ended = false;
  // At the end of a pass: the earliest write time that the pass left in place, if it knows of one.
  std::optional<int64_t> oldest_kept = {};
};

// The contents that a name stood for when it was opened. They stay readable through a later swap,
// replacement or deletion. Thread-safe. Columns must have the widths of codec().layout().
class Map {
 public:
  virtual ~Map() = default;

  virtual const MapRecord& record() const = 0;
  uint64_t id() const { return record().id; }
  const std::optional<MapSpec>& spec() const { return record().spec; }
  RowCodec codec() const { return record().codec(); }

  // Without the name.
  virtual absl::StatusOr<MapInfo> Describe(const OpContext& context) const = 0;

  // By itself it may see part of a concurrent write, but never part of a value.
  virtual absl::Status Lookup(OpContext& context, const Column& keys,
                              const LookupOutput& output) const = 0;
  // Like Lookup, for values of fixed width, but without copying them if the store can. `piece_ends`
  // cuts the keys into pieces, each of which is shown in order and on one thread.
  virtual absl::Status Visit(OpContext& context, const Column& keys,
                             std::span<const size_t> piece_ends, ValueVisitor visit) const;
  // Whole or absent. Of repeated keys, the last wins. Gives the number erased. May wait for disk.
  virtual absl::StatusOr<size_t> Write(const OpContext& context, const Mutation& mutation) = 0;
  // The cursor sees each write whole or not at all, and so may wait for one to end.
  virtual absl::StatusOr<std::unique_ptr<MapCursor>> Scan(const OpContext& context) = 0;
  // For a map whose stored values end with their write time, as a little-endian int64. Looks at
  // about `rows` rows, from where the last call stopped, and erases those written at or before
  // `cutoff`, but never one that is overwritten meanwhile. May wait for the disk.
  virtual absl::StatusOr<Swept> Sweep(const OpContext& context, int64_t cutoff, size_t rows) = 0;
};

// A map that is being built out of sight. Dropping it uncommitted leaves nothing behind, and after
// a failure that is all it is good for. Not thread-safe.
class MapImport {
 public:
  virtual ~MapImport() = default;
  // What makes the rows to add.
  virtual RowCodec codec() const = 0;
  virtual absl::Status Add(const OpContext& context, const Rows& rows) = 0;
  // Names the map in one step, if the header's conditions still hold, or else stages it.
  virtual absl::StatusOr<MapInfo> Commit(const OpContext& context) = 0;
};

// How a store's own disk is doing. The sizes are about a second old, unless the disk has stalled.
struct DiskHealth {
  // The age of the oldest disk operation in progress, in the background or not. Zero for none.
  std::chrono::duration<double> oldest_operation = {};
  size_t free_bytes = 0;
  // What the store's files take.
  size_t used_bytes = 0;
  // What `used_bytes + free_bytes` must come to for today's maps to take overwrites without end.
  size_t needed_bytes = 0;
};

// A version of a published pipeline, with one map for each of its bindings.
struct OpenedVersion {
  std::shared_ptr<const PipelineVersion> version = {};
  std::vector<std::shared_ptr<Map>> maps = {};
};

// One map's part of an ApplyChanges. Either column of keys may be empty.
struct RowChanges {
  std::string name;
  // What the name stood for when the rows were encoded.
  std::shared_ptr<Map> map;
  // These go first.
  Column erases = {};
  Rows inserts = {};
};

// The maps of one MapStore::ReadWhole.
struct MapReading {
  // If there are any, the store sets `maps` as OpenAll would, anew for each try.
  std::span<const std::string> names = {};
  // Otherwise the caller sets them, and the store may only put other handles in their place.
  std::vector<std::shared_ptr<Map>> maps = {};
  // Once the reading has succeeded: one for each map, as of what was read.
  std::vector<uint64_t> positions = {};
  // Set for each try by a remote store: whether `maps` are copies in memory, which never wait.
  bool mirrored = false;
};

// All that a store holds, at one moment.
struct StoreSnapshot {
  // By name. Each cursor's info has the position that goes with its rows.
  std::map<std::string, std::unique_ptr<MapCursor>> maps = {};
  std::shared_ptr<const PipelineRecords> pipelines = {};
};

// Thread-safe. It must outlive the maps, cursors and imports that it hands out. maps.proto and
// errors.proto give the rules and the failures of each call.
class MapStore {
 public:
  virtual ~MapStore() = default;

  // Whether reads wait on the network, and so must stay off the RPC and compute threads.
  virtual bool remote() const { return false; }

  virtual absl::StatusOr<std::shared_ptr<Map>> Open(const OpContext& context,
                                                    std::string_view name) const = 0;
  // As Open, but only for ReadWhole. A mirror may then answer from a copy that is slightly behind.
  virtual absl::StatusOr<std::shared_ptr<Map>> OpenForLookups(const OpContext& context,
                                                              std::string_view name) const {
    return Open(context, name);
  }
  // While Redis is out of reach, a mirror that serves answers this and Pipelines, since a client
  // asks one of them before its first lookup.
  virtual absl::StatusOr<MapInfo> Describe(const OpContext& context, std::string_view name) const;
  // What the names all stood for at one moment, or null for one that was unused.
  virtual absl::StatusOr<std::vector<std::shared_ptr<Map>>> OpenAll(
      const OpContext& context, std::span<const std::string> names) const = 0;
  // Named or staged, or null for an id that is neither. Slower than OpenAll.
  virtual absl::StatusOr<std::vector<std::shared_ptr<Map>>> OpenByIds(
      const OpContext& context, std::span<const uint64_t> ids) const = 0;
  // The named maps that have a time to live. Cheap enough to ask every second.
  virtual absl::StatusOr<std::vector<std::shared_ptr<Map>>> OpenExpiring(
      const OpContext& /*context*/) const {
    return std::vector<std::shared_ptr<Map>>();
  }
  // As FindVersion, and at the cost of one OpenAll.
  virtual absl::StatusOr<OpenedVersion> OpenVersion(const OpContext& context, std::string_view name,
                                                    int64_t number) const = 0;
  virtual absl::StatusOr<std::shared_ptr<const PipelineRecords>> Pipelines(
      const OpContext& context) const = 0;
  // Sorted by name.
  virtual absl::StatusOr<std::vector<MapInfo>> List(const OpContext& context) const = 0;
  // What counts against the store's limit: maps, imports, and what exports keep alive.
  virtual size_t bytes_in_use() const = 0;
  // Calls `read`, which looks keys up in `reading.maps`, until one try has seen each write
  // whole or not at all, and gives that try's status. So each try must first undo what the last one
  // did, and none may write. A remote store may give up with UNAVAILABLE. It waits for no disk.
  virtual absl::Status ReadWhole(const OpContext& context, MapReading& reading,
                                 absl::FunctionRef<absl::Status()> read) const = 0;
  // For a backup. May wait for writes to end.
  virtual absl::StatusOr<StoreSnapshot> ScanAll(const OpContext& context) = 0;
  // Stores and shows the changes in one step, with `place.position` unless that is zero. They are
  // to different maps, and within the limits of changes.h. In that same step it checks that each
  // name still stands for its map (MAP_ID_MISMATCH), and then CheckPlace. May wait for the disk.
  virtual absl::Status ApplyChanges(const OpContext& context, std::span<const RowChanges> changes,
                                    const StreamPlace& place) = 0;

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
  // and drop maps, but not make them. It is called again if another server changes a pipeline, or a
  // name that is in `names` or that it has changed or bound. If it needs only some names and no
  // staged maps, `names` spares a remote store from reading the others.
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
  // Drops the staged maps whose time is up, unless the store does so by itself. It never waits.
  virtual void ExpireStaged() {}

  // None for a store without a disk. It never waits for the disk.
  virtual std::optional<DiskHealth> disk_health() const { return std::nullopt; }
  // Ends background work and makes every write durable, which may wait for the disk. Reads go on
  // afterwards, but writes may fail. Destruction does the same, but can only log a failure.
  virtual absl::Status Close() { return absl::OkStatus(); }
};

}  // namespace tensorops
