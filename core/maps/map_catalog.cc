#include "core/maps/map_catalog.h"

#include "core/base/status.h"

namespace tensorops {

absl::StatusOr<MapInfo> MapCatalog::Describe(const OpContext& context,
                                             std::string_view name) const {
  ASSIGN_OR_RETURN(const std::shared_ptr<Map> map, Open(context, name));
  return map->Describe(context);
}

}  // namespace tensorops
