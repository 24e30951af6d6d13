#include "core/maps/changes.h"

#include <set>
#include <string>
#include <utility>
#include <vector>

#include "core/base/status.h"
#include "core/maps/map_ops.h"
#include "core/maps/map_rules.h"

namespace tensorops {
namespace {

// How often a call follows its names to other maps before it leaves that to the caller.
constexpr int kMostTriesOfChanges = 8;

std::string ChangeField(size_t index) { return fmt::format("changes[{}]", index); }

absl::StatusOr<std::vector<std::string>> ChangedNames(std::span<const MapChange> changes) {
  RETURN_IF_ERROR(CheckChangedMaps(changes.size()));
  std::vector<std::string> names;
  std::set<std::string_view> seen;
  for (const MapChange& change : changes) {
    const std::string field = ChangeField(names.size()) + ".map_name";
    RETURN_IF_ERROR(CheckMapName(field, change.map_name));
    if (!seen.insert(change.map_name).second) {
      return InvalidArgument("{} is {} again, but no map may appear twice", field,
                             Quoted(change.map_name));
    }
    names.push_back(change.map_name);
  }
  return names;
}

absl::Status CheckChangedMap(const MapChange& change, const Map* map) {
  RETURN_IF_ERROR(CheckExpectedId(change.map_name, map == nullptr ? nullptr : &map->record(),
                                  change.expected_map_id));
  if (map == nullptr) return MapAbsent(change.map_name);
  RETURN_IF_ERROR(WithContext(Quoted(change.map_name), CheckWritable(*map)));
  if (map->spec()) return absl::OkStatus();
  return Error(Reason::kMapUntyped,
               "ApplyChanges needs typed maps, but {} was created without a spec",
               Quoted(change.map_name));
}

absl::Status EncodeChange(const MapChange& change, Budget& budget, RowChanges& rows) {
  const RowCodec codec = rows.map->codec();
  if (change.erase_keys) {
    RETURN_IF_ERROR(codec.keys().BatchShape("erase_keys", *change.erase_keys).status());
    ASSIGN_OR_RETURN(rows.erases,
                     codec.keys().EncodeBatch("erase_keys", *change.erase_keys, budget));
  }
  if (change.inserts) {
    ASSIGN_OR_RETURN(rows.inserts, EncodeEntries(codec, *change.inserts, budget));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<RowChanges>> EncodeChanges(OpContext& context, const MapCatalog& store,
                                                      std::span<const MapChange> changes,
                                                      std::span<const std::string> names) {
  ASSIGN_OR_RETURN(std::vector<std::shared_ptr<Map>> maps, store.OpenAll(context, names));
  std::vector<RowChanges> encoded;
  size_t keys = 0;
  size_t bytes = 0;
  for (size_t i = 0; i < changes.size(); ++i) {
    RETURN_IF_ERROR(CheckChangedMap(changes[i], maps[i].get()));
    RowChanges& rows = encoded.emplace_back(RowChanges{names[i], std::move(maps[i])});
    RETURN_IF_ERROR(WithContext(ChangeField(i), EncodeChange(changes[i], context.budget(), rows)));
    keys += rows.erases.size() + rows.inserts.keys.size();
    bytes += rows.erases.bytes() + rows.inserts.keys.bytes() + rows.inserts.values.bytes();
    if (keys > kMostChangedKeys || bytes > kMostChangedBytes) {
      return Error(Reason::kTooLarge,
                   "up to {} the call has {} keys and {} bytes, but may have {} keys and {} bytes; "
                   "send smaller steps, or import the maps and swap them in",
                   ChangeField(i), keys, bytes, kMostChangedKeys, kMostChangedBytes);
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
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ChangedNames(changes));
  const Budget unspent = context.budget();
  for (int tries = 1;; ++tries) {
    ASSIGN_OR_RETURN(const std::vector<RowChanges> rows,
                     EncodeChanges(context, store, changes, names));
    absl::Status status = store.ApplyChanges(context, rows, stream);
    // A swap came between. The next try tells whether the caller minds.
    if (ReasonOf(status) != Reason::kMapIdMismatch || tries == kMostTriesOfChanges) return status;
    context.budget() = unspent;
  }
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
