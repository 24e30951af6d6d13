#pragma once

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "core/maps/rows/row_codec.h"
#include "tensorops/map_types.h"

// What every store writes down about a map, and which releases can read it.
//
// A directory's format and Redis's layout are both a stored version. Each starts at 1, and is
// raised only in the step that first stores a record which needs more. Until then older servers can
// share the data, and from then on they refuse it.
namespace tensorops {

// What never changes about a map.
struct MapRecord {
  // For a map that is being made now. INVALID_ARGUMENT if the spec is bad, or the options do not
  // suit it.
  static absl::StatusOr<MapRecord> New(std::optional<MapSpec> spec, const MapOptions& options);

  // The codec must not outlive the record.
  RowCodec codec() const { return RowCodec(spec, options); }
  // Without what only the store knows: the name, the sizes and whether the digest holds.
  MapInfo Info() const;
  // The least that a store must have to hold this map.
  int stored_version() const;

  uint64_t id = 0;
  std::optional<MapSpec> spec = {};
  absl::Time create_time = {};
  MapOptions options = {};
  // The importer's. It holds until the first write, which a store knows of by its count of writes.
  std::string digest = {};
  // The count of writes at the end of the import, for a map with a digest.
  int64_t import_writes = 0;
};

// Random, and never zero.
uint64_t NewId();

// The highest that this server reads.
int NewestStoredVersion();

// Decoding gives DATA_LOSS for a malformed record, and FAILED_PRECONDITION for one with an option
// that this server does not know. It passes over other members, which are the store's.
nlohmann::json RecordToJson(const MapRecord& record);
absl::StatusOr<MapRecord> RecordFromJson(const nlohmann::json& object);

// The same as text, of which each record has just one: its JSON, or for a record of version 1 the
// line of numbers that servers of that version expect in Redis.
std::string RecordToText(const MapRecord& record);
absl::StatusOr<MapRecord> RecordFromText(std::string_view text);

// For the records that hold specs. Decoding throws for a malformed one.
nlohmann::json TensorSpecToJson(const TensorSpec& spec);
TensorSpec TensorSpecFromJson(const nlohmann::json& spec);
void AddSpecToJson(const std::optional<MapSpec>& spec, nlohmann::json& object);
std::optional<MapSpec> SpecFromJson(const nlohmann::json& object);

// Throws unless `value` is an integer. nlohmann-json would convert a float, even one too large.
template <typename Integer, typename Json>
Integer JsonInteger(const Json& value) {
  if (!value.is_number_integer()) throw std::invalid_argument("a number is not an integer");
  return value.template get<Integer>();
}

}  // namespace tensorops
