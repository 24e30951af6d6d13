#include "core/maps/map_catalog.h"

#include "core/base/status.h"

namespace tensorops {

absl::StatusOr<MapInfo> MapCatalog::Describe(const OpContext& context,
                                             std::string_view name) const {
  ASSIGN_OR_RETURN(const std::shared_ptr<Map> map, Open(context, name));
  return map->Describe(context);
}

absl::StatusOr<std::vector<MapInfo>> MapCatalog::ListByDigests(const OpContext& context,
                                                               Digests digests) const {
  ASSIGN_OR_RETURN(std::vector<MapInfo> all, List(context));
  std::vector<MapInfo> maps;
  for (MapInfo& info : all) {
    if (digests.erase(info.digest) != 0) maps.push_back(std::move(info));
  }
  return maps;
}

}  // namespace tensorops
