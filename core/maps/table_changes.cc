#include "core/maps/table_changes.h"

#include <utility>

#include "core/base/status.h"

namespace tensorops {
namespace {

absl::Status PlanTableChange(const MapChange& change, size_t index, const TableSchema& schema,
                             std::vector<PlannedChange>& planned) {
  const std::string& table = change.map_name;
  if (change.inserts || change.expected_map_id != 0) {
    return InvalidArgument("{} is a table, which takes columns, and no values or expected_map_id",
                           Quoted(table));
  }
  static const TableRows no_rows;
  const TableRows& rows = change.rows ? *change.rows : no_rows;
  for (const auto& [name, values] : rows.columns) {
    if (schema.Find(name) != nullptr) continue;
    return InvalidArgument("table {} has no column {}", Quoted(table), Quoted(name));
  }
  // All columns have the same keys, so one that is left out can vouch for the others.
  bool needs_witness = change.rows.has_value();
  for (const TableColumn& column : schema.columns) {
    PlannedChange& part = planned.emplace_back(
        PlannedChange{{ColumnMapName(table, column.name), 0, change.erase_keys}, index});
    if (const auto values = rows.columns.find(column.name); values != rows.columns.end()) {
      part.change.inserts = {rows.keys, values->second};
    } else if (std::exchange(needs_witness, false)) {
      part.required_keys = rows.keys;
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<PlannedChange>> PlanChanges(std::span<const MapChange> changes,
                                                       const TableRecords& tables) {
  std::vector<PlannedChange> planned;
  for (size_t i = 0; i < changes.size(); ++i) {
    if (const auto table = tables.find(changes[i].map_name); table != tables.end()) {
      RETURN_IF_ERROR(PlanTableChange(changes[i], i, table->second, planned));
    } else {
      planned.push_back({changes[i], i});
    }
  }
  return planned;
}

}  // namespace tensorops
