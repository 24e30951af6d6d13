#pragma once

#include <absl/status/status.h>

#include <cstdint>
#include <span>
#include <string_view>

#include "core/maps/catalog_edits.h"

// The edits of a catalogue, as in catalog_edits.h, that concern tables.
namespace tensorops {

// Records the table, and names its maps. `map_ids` has a staged map for each column.
absl::Status AddTable(const TableHeader& header, std::span<const uint64_t> map_ids,
                      CatalogContents& catalog);
absl::Status DeleteTable(std::string_view name, CatalogContents& catalog);

// What holds for every edit: no map has a table's name, and each column has a map of its own with
// the column's spec.
absl::Status CheckTables(const CatalogContents& before, const CatalogContents& after);

}  // namespace tensorops
