#include "core/maps/changes.h"

#include <absl/time/clock.h>

#include <set>
#include <string>
#include <utility>
#include <vector>

#include "core/base/status.h"
#include "core/maps/live_rows.h"
#include "core/maps/map_ops.h"
#include "core/maps/map_rules.h"
#include "core/maps/table_changes.h"
#include "core/tensor/shape.h"

namespace tensorops {
namespace {

// How often a call follows its names to other maps before it leaves that to the caller.
constexpr int kMostTriesOfChanges = 8;

std::string ChangeField(size_t index) { return fmt::format("changes[{}]", index); }

struct OpenedChanges {
  std::vector<PlannedChange> changes;
  // One for each, or null.
  std::vector<std::shared_ptr<Map>> maps = {};
};

absl::StatusOr<OpenedChanges> OpenChanges(const OpContext& context, const MapCatalog& store,
                                          std::span<const MapChange> changes,
                                          const TableRecords& tables) {
  OpenedChanges opened;
  ASSIGN_OR_RETURN(opened.changes, PlanChanges(changes, tables));
  RETURN_IF_ERROR(CheckChangedMaps(opened.changes.size()));
  std::vector<std::string> names;
  std::set<std::string_view> seen;
  for (const PlannedChange& planned : opened.changes) {
    const std::string& name = planned.change.map_name;
    const std::string field = ChangeField(planned.index) + ".map_name";
    RETURN_IF_ERROR(CheckMapName(field, name));
    if (!seen.insert(name).second) {
      return InvalidArgument("{} is {} again, but no map may appear twice", field, Quoted(name));
    }
    names.push_back(name);
  }
  ASSIGN_OR_RETURN(opened.maps, store.OpenAll(context, names));
  return opened;
}

// Most calls name only maps, and are spared asking a remote store for its tables.
absl::StatusOr<OpenedChanges> OpenChanges(const OpContext& context, const MapCatalog& store,
                                          std::span<const MapChange> changes) {
  ASSIGN_OR_RETURN(OpenedChanges opened, OpenChanges(context, store, changes, {}));
  if (std::ranges::count(opened.maps, nullptr) == 0) return opened;
  ASSIGN_OR_RETURN(std::shared_ptr<const TableRecords> tables, store.Tables(context));
  while (true) {
    ASSIGN_OR_RETURN(opened, OpenChanges(context, store, changes, *tables));
    // A reload may have changed the columns before the maps were opened. A later one changes ids.
    const std::shared_ptr<const TableRecords> planned_for = tables;
    ASSIGN_OR_RETURN(tables, store.Tables(context));
    if (tables == planned_for || *tables == *planned_for) return opened;
  }
}

absl::Status RowIsIncomplete(const RowChanges& changes, size_t index) {
  Budget budget;
  ASSIGN_OR_RETURN(const Tensor key,
                   changes.map->codec().keys().DecodeOne("keys", changes.required, index, budget));
  return Error(
      Reason::kKeyAbsent,
      "keys[{}] is {}, which would be a new row, and so needs every column, but {} is left "
      "out",
      index, Summary(key), Quoted(changes.name));
}

absl::Status EncodeRequiredKeys(const Tensor& keys, Budget& budget, RowChanges& rows) {
  constexpr size_t kSetEntryBytes = 64;
  const RowCodec codec = rows.map->codec();
  RETURN_IF_ERROR(codec.keys().BatchShape("keys", keys).status());
  ASSIGN_OR_RETURN(rows.required, codec.keys().EncodeBatch("keys", keys, budget));
  RETURN_IF_ERROR(budget.Borrow("erase_keys", rows.erases.size(), kSetEntryBytes));
  std::set<std::string_view> erased;
  for (size_t i = 0; i < rows.erases.size(); ++i) erased.insert(rows.erases[i]);
  for (size_t i = 0; i < rows.required.size(); ++i) {
    if (erased.contains(rows.required[i])) return RowIsIncomplete(rows, i);
  }
  return absl::OkStatus();
}

absl::Status CheckChangedMap(const MapChange& change, const Map* map) {
  RETURN_IF_ERROR(CheckExpectedId(change.map_name, map == nullptr ? nullptr : &map->record(),
                                  change.expected_map_id));
  if (map == nullptr)
    return change.rows ? TableAbsent(change.map_name) : MapAbsent(change.map_name);
  if (change.rows) {
    return InvalidArgument("{} is a map, which takes values and no columns",
                           Quoted(change.map_name));
  }
  RETURN_IF_ERROR(WithContext(Quoted(change.map_name), CheckWritable(*map)));
  if (map->spec()) return absl::OkStatus();
  return Error(Reason::kMapUntyped,
               "ApplyChanges needs typed maps, but {} was created without a spec",
               Quoted(change.map_name));
}

absl::Status EncodeChange(const PlannedChange& planned, Budget& budget, RowChanges& rows) {
  const MapChange& change = planned.change;
  const RowCodec codec = rows.map->codec();
  if (change.erase_keys) {
    RETURN_IF_ERROR(codec.keys().BatchShape("erase_keys", *change.erase_keys).status());
    ASSIGN_OR_RETURN(rows.erases,
                     codec.keys().EncodeBatch("erase_keys", *change.erase_keys, budget));
  }
  if (change.inserts) {
    ASSIGN_OR_RETURN(rows.inserts, EncodeEntries(codec, *change.inserts, budget));
  }
  if (!planned.required_keys) return absl::OkStatus();
  return EncodeRequiredKeys(*planned.required_keys, budget, rows);
}

absl::StatusOr<std::vector<RowChanges>> EncodeChanges(OpContext& context, const MapCatalog& store,
                                                      std::span<const MapChange> changes) {
  ASSIGN_OR_RETURN(OpenedChanges opened, OpenChanges(context, store, changes));
  std::vector<RowChanges> encoded;
  size_t keys = 0;
  size_t bytes = 0;
  for (const PlannedChange& planned : opened.changes) {
    const std::string& name = planned.change.map_name;
    std::shared_ptr<Map>& map = opened.maps[encoded.size()];
    RETURN_IF_ERROR(CheckChangedMap(planned.change, map.get()));
    RowChanges& rows = encoded.emplace_back(RowChanges{name, std::move(map)});
    std::string field = ChangeField(planned.index);
    if (name != changes[planned.index].map_name) field += ", for " + Quoted(name);
    RETURN_IF_ERROR(WithContext(field, EncodeChange(planned, context.budget(), rows)));
    keys += rows.erases.size() + rows.inserts.keys.size() + rows.required.size();
    bytes += rows.erases.bytes() + rows.inserts.keys.bytes() + rows.inserts.values.bytes();
    if (keys > kMostChangedKeys || bytes > kMostChangedBytes) {
      return Error(Reason::kTooLarge,
                   "up to {} the call has {} keys and {} bytes, but may have {} keys and {} bytes; "
                   "send smaller steps, or import the maps and swap them in",
                   field, keys, bytes, kMostChangedKeys, kMostChangedBytes);
    }
  }
  return encoded;
}

}  // namespace

absl::Status CheckChangedMaps(size_t count) {
  if (count == 0) return InvalidArgument("changes is empty, but needs at least one map");
  if (count <= kMostChangedMaps) return absl::OkStatus();
  return Error(Reason::kTooLarge, "changes has {} elements, but may have {}", count,
               kMostChangedMaps);
}

absl::Status ApplyChanges(OpContext& context, MapWriter& store, std::span<const MapChange> changes,
                          const StreamPlace& stream) {
  RETURN_IF_ERROR(CheckChangedMaps(changes.size()));
  const Budget unspent = context.budget();
  for (int tries = 1;; ++tries) {
    ASSIGN_OR_RETURN(const std::vector<RowChanges> rows, EncodeChanges(context, store, changes));
    absl::Status status = store.ApplyChanges(context, rows, stream);
    // A swap came between. The next try tells whether the caller minds.
    if (ReasonOf(status) != Reason::kMapIdMismatch || tries == kMostTriesOfChanges) return status;
    context.budget() = unspent;
  }
}

absl::Status CheckRequiredKeys(const OpContext& context, const RowChanges& changes,
                               const Map& map) {
  const size_t count = changes.required.size();
  if (count == 0) return absl::OkStatus();
  if (Expires(map)) return CheckRequiredKeys(context, changes, *LiveRows(map, absl::Now()));
  const auto found = std::make_unique<bool[]>(count);
  OpContext reading = context;
  RETURN_IF_ERROR(map.Lookup(reading, changes.required, {.found = found.get()}));
  const auto absent = static_cast<size_t>(std::find(&found[0], &found[count], false) - &found[0]);
  return absent == count ? absl::OkStatus() : RowIsIncomplete(changes, absent);
}

absl::Status CheckPosition(std::string_view name, uint64_t position, const StreamPlace& stream) {
  if (stream.expected_position && position != *stream.expected_position) {
    return Error(Reason::kPositionMismatch, "map {} is at position {}, but {} was expected",
                 Quoted(name), position, *stream.expected_position);
  }
  if (stream.position == 0 || stream.position > position) return absl::OkStatus();
  return Error(Reason::kPositionMismatch,
               "map {} is at position {}, and the call's position of {} is not beyond that",
               Quoted(name), position, stream.position);
}

}  // namespace tensorops
