#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <memory>
#include <optional>
#include <span>

#include "core/maps/map_record.h"
#include "core/maps/rows/blob.h"
#include "core/maps/rows/rows.h"
#include "core/runtime/context.h"
#include "tensorops/map_types.h"

// One map of any store. It sees only bytes; map_ops.h gives them meaning. store.h says what a
// failure leaves behind.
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
  // No stored value is longer. SIZE_MAX if that cannot be known without a wait.
  virtual size_t largest_value_bytes() const;
  // A number that stands for these contents in this process: another map's differs, and a write
  // changes it as it becomes visible. None if the store cannot tell without a wait.
  virtual std::optional<uint64_t> revision() const { return std::nullopt; }

  // By itself it may see part of a concurrent write, but never part of a value.
  // Within MapReading::ReadWhole it sees each write whole or not at all.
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

}  // namespace tensorops
