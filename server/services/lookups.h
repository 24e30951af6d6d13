#pragma once

#include <absl/functional/function_ref.h>

#include <string>

#include "core/maps/map_rules.h"
#include "server/calls/call.h"

// For calls that look keys up in one map.
namespace tensorops::server {

// Begins the call's reading, unless that has been done. `name` must outlive the reading.
inline absl::Status BeginLookup(Call& call, const std::string& name) {
  if (call.reading() != nullptr) return absl::OkStatus();
  ASSIGN_OR_RETURN(const MapStore* store, call.backend().store());
  RETURN_IF_ERROR(CheckMapName("map_name", name));
  call.reading() = store->ReadNames({&name, 1});
  return absl::OkStatus();
}

// After BeginLookup. As Call::ReadWhole, and gives the map's position.
inline absl::StatusOr<uint64_t> ReadMap(Call& call, std::string_view name,
                                        absl::FunctionRef<absl::Status(const Map&)> read) {
  const MapReading& reading = *call.reading();
  RETURN_IF_ERROR(call.ReadWhole(
      [&] { return reading.maps[0] == nullptr ? MapAbsent(name) : read(*reading.maps[0]); }));
  return reading.positions[0];
}

}  // namespace tensorops::server
