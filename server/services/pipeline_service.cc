#include <spdlog/spdlog.h>

#include <utility>

#include "server/calls/registration.h"
#include "server/services/map_requests.h"
#include "server/services/services.h"

namespace tensorops::server {
namespace {

using wire::MessageWriter;

absl::Status AddListEntry(Call& call, const v1::PipelineInfo& info, const std::string& definition,
                          MessageWriter& reply) {
  // The definition is copied once on its way into the reply.
  RETURN_IF_ERROR(call.reply_budget().Charge("the reply", info.ByteSizeLong() + definition.size()));
  MessageWriter entry(info);
  const auto bytes = std::make_shared<const std::string>(definition);
  RETURN_IF_ERROR(
      entry.AddBytes(v1::PipelineInfo::kPipelineFieldNumber, {*bytes, bytes}, call.reply_budget()));
  reply.AddMessage(v1::ListPipelinesResponse::kPipelinesFieldNumber, std::move(entry));
  return absl::OkStatus();
}

absl::Status ListVersion(Call& call, const std::string& name, const PipelineRecord& record,
                         int64_t number, MessageWriter& reply) {
  if (number == 0) number = record.active != 0 ? record.active : record.versions.back().number;
  const PipelineVersion* const version = record.Find(number);
  if (version == nullptr) return absl::OkStatus();
  v1::PipelineInfo info;
  info.set_name(name);
  info.set_version(number);
  for (const PipelineVersion& one : record.versions) info.add_versions(one.number);
  info.set_active_version(record.active);
  if (call.role() < Role::kReadOnly) {
    // How to call it, and nothing of what it does.
    v1::Pipeline signature;
    if (!signature.ParseFromString(version->definition->bytes())) {
      return absl::DataLossError("its definition is malformed");
    }
    signature.clear_steps();
    for (auto& [input, stored] : *signature.mutable_stored()) stored.clear_default_value();
    return AddListEntry(call, info, signature.SerializeAsString(), reply);
  }
  for (const MapBinding& map : version->maps) {
    if (map.is_followed()) {
      (*info.mutable_followed())[map.alias] = map.name;
    } else {
      (*info.mutable_maps())[map.alias] = map.id;
    }
  }
  return AddListEntry(call, info, version->definition->bytes(), reply);
}

absl::Status HandleListPipelines(Call& call, const v1::ListPipelinesRequest& request,
                                 MessageWriter& reply) {
  const std::string& only = request.pipeline_name();
  if (only.empty() && request.version() != 0)
    return InvalidArgument("version needs a pipeline_name");
  ASSIGN_OR_RETURN(const MapStore* store, call.backend().store());
  ASSIGN_OR_RETURN(const auto records, call.backend().pipelines.List(call.context(), *store, only));
  for (const auto& [name, record] : *records) {
    if (record.versions.empty() || !(only.empty() || name == only)) continue;
    RETURN_IF_ERROR(ListVersion(call, name, record, request.version(), reply));
  }
  return absl::OkStatus();
}

absl::Status HandleActivate(Call& call, const v1::ActivatePipelineRequest& request,
                            MessageWriter&) {
  ASSIGN_OR_RETURN(MapStore* const store, call.backend().store());
  const std::string& name = request.pipeline_name();
  RETURN_IF_ERROR(CheckPublishedName(call, name, absl::StatusCode::kFailedPrecondition));
  RETURN_IF_ERROR(CheckVersionNumber(request.version()));
  RETURN_IF_ERROR(store->Change(call.context(), [&](CatalogContents& catalog) {
    return ActivateVersion(name, request.version(), request.expected_active_version(), catalog);
  }));
  spdlog::info("activated version {} of pipeline {}", request.version(), name);
  return absl::OkStatus();
}

absl::Status HandleRollback(Call& call, const v1::RollbackPipelineRequest& request,
                            MessageWriter& reply) {
  ASSIGN_OR_RETURN(MapStore* const store, call.backend().store());
  const std::string& name = request.pipeline_name();
  RETURN_IF_ERROR(CheckPublishedName(call, name, absl::StatusCode::kFailedPrecondition));
  v1::RollbackPipelineResponse response;
  RETURN_IF_ERROR(store->Change(call.context(), [&](CatalogContents& catalog) {
    ASSIGN_OR_RETURN(const int64_t number,
                     RollBackVersion(name, request.expected_active_version(), catalog));
    response.set_version(number);
    return absl::OkStatus();
  }));
  spdlog::info("rolled pipeline {} back to version {}", name, response.version());
  reply.AddFields(response);
  return absl::OkStatus();
}

absl::Status HandleDeletePipeline(Call& call, const v1::DeletePipelineRequest& request,
                                  MessageWriter&) {
  ASSIGN_OR_RETURN(MapStore* const store, call.backend().store());
  const std::string& name = request.pipeline_name();
  RETURN_IF_ERROR(CheckPublishedName(call, name, absl::StatusCode::kFailedPrecondition));
  if (request.all_versions() == (request.version() != 0)) {
    return InvalidArgument("one of version and all_versions is needed, and not both");
  }
  if (!request.all_versions()) RETURN_IF_ERROR(CheckVersionNumber(request.version()));
  RETURN_IF_ERROR(store->Change(call.context(), [&](CatalogContents& catalog) {
    return DeleteVersion(name, request.version(), catalog);
  }));
  spdlog::info(
      "deleted {} of pipeline {}",
      request.all_versions() ? "all versions" : fmt::format("version {}", request.version()), name);
  return ForgetVanishedNames(call, *store);
}

absl::Status HandlePrune(Call& call, const v1::PrunePipelineRequest& request,
                         MessageWriter& reply) {
  ASSIGN_OR_RETURN(MapStore* const store, call.backend().store());
  const std::string& name = request.pipeline_name();
  RETURN_IF_ERROR(CheckPublishedName(call, name, absl::StatusCode::kFailedPrecondition));
  std::vector<int64_t> deleted;
  RETURN_IF_ERROR(store->Change(call.context(), [&](CatalogContents& catalog) {
    ASSIGN_OR_RETURN(deleted, PruneVersions(name, request.keep(), catalog));
    return absl::OkStatus();
  }));
  v1::PrunePipelineResponse response;
  for (const int64_t number : deleted) {
    spdlog::info("deleted version {} of pipeline {}", number, name);
    response.add_deleted_versions(number);
  }
  reply.AddFields(response);
  return ForgetVanishedNames(call, *store);
}

absl::Status HandleDiscardStaged(Call& call, const v1::DiscardStagedMapsRequest& request,
                                 MessageWriter&) {
  ASSIGN_OR_RETURN(MapStore* const store, call.backend().store());
  return store->Change(call.context(), [&](CatalogContents& catalog) {
    for (const uint64_t id : request.map_ids()) catalog.staged.erase(id);
    return absl::OkStatus();
  });
}

}  // namespace

void AddPipelineService(Methods& methods) {
  ServiceBuilder service(methods, kPipelineService);
  service.Unary("ListPipelines", kPipelineMetadata, HandleListPipelines);
  service.Unary("ActivatePipeline", kWrite, HandleActivate);
  service.Unary("RollbackPipeline", kWrite, HandleRollback);
  service.Unary("DeletePipeline", kWrite, HandleDeletePipeline);
  service.Unary("PrunePipeline", kWrite, HandlePrune);
  service.Unary("DiscardStagedMaps", kWrite, HandleDiscardStaged);
}

}  // namespace tensorops::server
