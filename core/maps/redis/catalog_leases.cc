// The leases by which servers share tasks, and keep the maps that have no name.

#include "core/base/status.h"
#include "core/maps/redis/catalog.h"
#include "core/maps/redis/catalog_fields.h"
#include "core/maps/redis/catalog_scripts.h"
#include "core/maps/redis/layout.h"

namespace tensorops::redis {

absl::StatusOr<std::optional<uint64_t>> Catalog::TryLease(const OpContext& context,
                                                          std::string_view task,
                                                          Milliseconds length) {
  Command script = Script(catalog_scripts::kTryLease);
  script.Add(task);
  script.Add(std::to_string(server_id_));
  script.Add(std::to_string(length.count()));
  ASSIGN_OR_RETURN(const Reply reply, RunScript(context, script, Ack::kPrimary));
  if (IsNil(*reply->element[1])) return std::optional<uint64_t>();
  return std::optional(static_cast<uint64_t>(reply->element[1]->integer));
}

absl::StatusOr<std::vector<uint64_t>> Catalog::Sweep(const OpContext& context,
                                                     std::span<const uint64_t> in_use) {
  Command script = Script(catalog_scripts::kSweep);
  for (const uint64_t id : in_use) script.Add(std::to_string(id));
  // Leases must be renewed whatever the replicas do. But rows may go only once a replica knows that
  // they are condemned, or a failover could give them a name again.
  ASSIGN_OR_RETURN(Reply reply, RunScript(context, script, Ack::kPrimary));
  if (reply->element[1]->elements != 0) {
    ASSIGN_OR_RETURN(reply, RunScript(context, script, Ack::kReplica));
  }
  std::vector<uint64_t> condemned;
  for (const redisReply* id : ElementsOf(*reply->element[1])) {
    condemned.push_back(NumberIn(TextOf(*id)));
  }
  return condemned;
}

absl::Status Catalog::Forget(const OpContext& context, uint64_t map_id) {
  return cluster_
      .RunOne(context, {{"HDEL", CatalogKey().name, UnnamedField(map_id), StateField(map_id)},
                        CatalogKey().slot})
      .status();
}

}  // namespace tensorops::redis
