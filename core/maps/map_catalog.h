#pragma once

#include <absl/container/flat_hash_set.h>
#include <absl/status/statusor.h>

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/maps/map.h"
#include "core/maps/pipeline_record.h"
#include "core/maps/table_record.h"

namespace tensorops {

// Finds a store's maps, tables and published pipelines. Thread-safe.
class MapCatalog {
 public:
  virtual ~MapCatalog() = default;

  virtual absl::StatusOr<std::shared_ptr<Map>> Open(const OpContext& context,
                                                    std::string_view name) const = 0;
  // While Redis is out of reach, a mirror that serves answers this and Pipelines, since a client
  // asks one of them before its first lookup.
  virtual absl::StatusOr<MapInfo> Describe(const OpContext& context, std::string_view name) const;
  // What the names all stood for at one moment, or null for one that was unused.
  virtual absl::StatusOr<std::vector<std::shared_ptr<Map>>> OpenAll(
      const OpContext& context, std::span<const std::string> names) const = 0;
  // Named or staged, or null for an id that is neither. Slower than OpenAll.
  virtual absl::StatusOr<std::vector<std::shared_ptr<Map>>> OpenByIds(
      const OpContext& context, std::span<const uint64_t> ids) const = 0;
  // The named maps that have a time to live. Cheap enough to ask every second.
  virtual absl::StatusOr<std::vector<std::shared_ptr<Map>>> OpenExpiring(
      const OpContext& /*context*/) const {
    return std::vector<std::shared_ptr<Map>>();
  }
  virtual absl::StatusOr<std::shared_ptr<const PipelineRecords>> Pipelines(
      const OpContext& context) const = 0;
  virtual absl::StatusOr<std::shared_ptr<const TableRecords>> Tables(
      const OpContext& context) const = 0;
  // Sorted by name.
  virtual absl::StatusOr<std::vector<MapInfo>> List(const OpContext& context) const = 0;
  // Of those, the first that has each of the digests.
  using Digests = absl::flat_hash_set<std::string_view>;
  virtual absl::StatusOr<std::vector<MapInfo>> ListByDigests(const OpContext& context,
                                                             Digests digests) const;
};

}  // namespace tensorops
