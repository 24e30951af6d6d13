#pragma once

#include <absl/status/statusor.h>

#include <span>
#include <vector>

#include "core/maps/table_record.h"

// The part of ApplyChanges that concerns tables.
namespace tensorops {

struct PlannedChange {
  // To a map.
  MapChange change;
  // Of the caller's change that it comes from.
  size_t index = 0;
  // Keys that the map must have.
  std::optional<Tensor> required_keys = {};
};

// Replaces each change that names one of `tables` with one for each of that table's columns.
absl::StatusOr<std::vector<PlannedChange>> PlanChanges(std::span<const MapChange> changes,
                                                       const TableRecords& tables);

}  // namespace tensorops
