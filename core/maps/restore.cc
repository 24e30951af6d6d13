#include "core/maps/restore.h"

#include <algorithm>

#include "core/base/status.h"
#include "core/maps/table_edits.h"

namespace tensorops {
namespace {

absl::Status NameInUse(std::string_view kind, std::string_view name) {
  return Error(absl::StatusCode::kAlreadyExists,
               "there is already a {} named {}; restore with --replace to overwrite it", kind,
               Quoted(name));
}

}  // namespace

void Restoration::Bind(PipelineVersion& version) const {
  for (MapBinding& map : version.maps) {
    if (!map.is_followed()) map.id = maps.at(map.name);
  }
}

absl::Status AddRestoration(const Restoration& restoration, CatalogContents& catalog) {
  // Replaced pipelines are deleted first, since their maps may have the names of restored ones.
  for (const auto& [name, saved] : restoration.pipelines) {
    if (saved.versions.empty() || !FindPipelineRecord(catalog.pipelines, name).ok()) continue;
    if (!restoration.replace) return NameInUse("pipeline", name);
    RETURN_IF_ERROR(DeleteVersion(name, 0, catalog));
  }
  for (const auto& [name, schema] : restoration.tables) {
    if (catalog.tables.contains(name)) {
      if (!restoration.replace) return NameInUse("table", name);
      RETURN_IF_ERROR(DeleteTable(name, catalog));
    }
    catalog.tables[name] = schema;
  }
  for (const auto& [name, id] : restoration.maps) {
    if (!restoration.replace && catalog.maps.contains(name)) return NameInUse("map", name);
    const auto staged = catalog.staged.extract(id);
    if (!staged) {
      return Error(Reason::kMapAbsent,
                   "map {} was dropped before the others were ready; raise --staged-timeout",
                   Quoted(name));
    }
    catalog.maps[name] = staged.mapped();
  }
  for (const auto& [name, saved] : restoration.pipelines) {
    PipelineRecord& record = catalog.pipelines[name];
    record.last_number = std::max(record.last_number, saved.last_number);
    if (saved.versions.empty()) continue;
    record.versions = saved.versions;
    record.active = saved.active;
    record.previous = saved.previous;
    for (PipelineVersion& version : record.versions) restoration.Bind(version);
  }
  return absl::OkStatus();
}

}  // namespace tensorops
