#include "core/maps/table_edits.h"

#include <set>
#include <string>

#include "core/base/status.h"
#include "core/maps/map_rules.h"

namespace tensorops {
namespace {

absl::Status CheckKeepsColumns(const TableHeader& header, const TableSchema& old) {
  for (const TableColumn& column : old.columns) {
    const TableColumn* const next = header.schema.Find(column.name);
    if (next != nullptr && header.schema.SpecOf(*next) == old.SpecOf(column)) continue;
    const std::string fate = next == nullptr
                                 ? "be dropped"
                                 : fmt::format("change from {} to {}", SpecText(old.SpecOf(column)),
                                               SpecText(header.schema.SpecOf(*next)));
    return Error(Reason::kSpecChange,
                 "column {} of table {} would {}; set allow_spec_change if that is meant",
                 Quoted(column.name), Quoted(header.table_name), fate);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status AddTable(const TableHeader& header, std::span<const uint64_t> map_ids,
                      CatalogContents& catalog) {
  const std::string& table = header.table_name;
  if (const auto old = catalog.tables.find(table); old != catalog.tables.end()) {
    if (!header.replace) {
      return Error(absl::StatusCode::kAlreadyExists, "there is already a table named {}",
                   Quoted(table));
    }
    if (!header.allow_spec_change) RETURN_IF_ERROR(CheckKeepsColumns(header, old->second));
    RETURN_IF_ERROR(DeleteTable(table, catalog));
  }
  for (size_t i = 0; i < map_ids.size(); ++i) {
    const std::string& column = header.schema.columns[i].name;
    const auto staged = catalog.staged.extract(map_ids[i]);
    if (!staged) {
      return Error(Reason::kMapAbsent,
                   "column {} was dropped before the others were ready; raise --staged-timeout",
                   Quoted(column));
    }
    RETURN_IF_ERROR(
        WithContext("column " + Quoted(column),
                    AddImport({ColumnMapName(table, column)}, staged.mapped(), catalog)));
  }
  catalog.tables[table] = header.schema;
  return absl::OkStatus();
}

absl::Status DeleteTable(std::string_view name, CatalogContents& catalog) {
  const auto table = catalog.tables.find(name);
  if (table == catalog.tables.end()) return TableAbsent(name);
  for (const TableColumn& column : table->second.columns) {
    catalog.maps.erase(ColumnMapName(name, column.name));
  }
  catalog.tables.erase(table);
  return absl::OkStatus();
}

absl::Status CheckTables(const CatalogContents& before, const CatalogContents& after) {
  std::set<std::string> taken;
  for (const auto& [table, schema] : after.tables) {
    if (after.maps.contains(table)) {
      return Error(absl::StatusCode::kAlreadyExists, "a table and a map cannot both be named {}",
                   Quoted(table));
    }
    for (const TableColumn& column : schema.columns) {
      const auto [name, is_new] = taken.insert(ColumnMapName(table, column.name));
      if (is_new && KeepsSpec(*name, schema.SpecOf(column), before, after)) continue;
      return Error(Reason::kMapInUse,
                   "map {} is column {} of table {}, so it is deleted or changes its spec only "
                   "with that table",
                   Quoted(*name), Quoted(column.name), Quoted(table));
    }
  }
  return absl::OkStatus();
}

}  // namespace tensorops
