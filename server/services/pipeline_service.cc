#include <spdlog/spdlog.h>

#include <algorithm>
#include <map>
#include <utility>

#include "core/maps/map_rules.h"
#include "core/maps/version_maps.h"
#include "server/calls/registration.h"
#include "server/pipelines/named_pipeline.h"
#include "server/services/map_requests.h"
#include "server/services/pipeline_checks.h"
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
  for (const MapBinding& map : version->maps) {
    if (map.id != 0) (*info.mutable_maps())[map.alias] = map.id;
  }
  info.set_active_version(record.active);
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

absl::Status CheckVersionNumber(int64_t number) {
  if (number > 0) return absl::OkStatus();
  return InvalidArgument("version is {}, but needs to be 1 or more", number);
}

absl::StatusOr<std::shared_ptr<const PipelineDefinition>> DefinitionOf(
    Call& call, const v1::Pipeline& message) {
  const size_t bytes = message.ByteSizeLong();
  if (bytes > NewVersion::kMostDefinitionBytes) {
    return Error(Reason::kTooLarge,
                 "the pipeline has {} bytes, but a published one may have {}; put large constants "
                 "in maps",
                 bytes, NewVersion::kMostDefinitionBytes);
  }
  // The definition is parsed twice more: here, and to be compiled.
  RETURN_IF_ERROR(call.context().budget().Charge("pipeline", bytes + message.SpaceUsedLong()));
  v1::Pipeline known = message;
  known.DiscardUnknownFields();
  return std::make_shared<const PipelineDefinition>(known.SerializeAsString());
}

// In the order of the pipeline's map names.
absl::StatusOr<std::vector<MapSource>> DecodeSources(const Pipeline& pipeline,
                                                     const v1::PublishPipelineRequest& request) {
  const std::span<const std::string> names = pipeline.map_names();
  for (const auto& [name, id] : request.maps()) {
    if (std::find(names.begin(), names.end(), name) == names.end()) {
      return InvalidArgument("maps has {}, which no step of the pipeline reads", Quoted(name));
    }
  }
  for (const auto& [name, digest] : request.digests()) {
    if (!request.maps().contains(name)) {
      return InvalidArgument("digests has {}, but maps has no id for it", Quoted(name));
    }
  }
  std::vector<MapSource> sources;
  for (const std::string& name : names) {
    MapSource& source = sources.emplace_back(MapSource{name});
    if (request.maps().contains(name)) source.id = request.maps().at(name);
    if (request.digests().contains(name)) source.digest = request.digests().at(name);
  }
  return sources;
}

absl::StatusOr<std::vector<std::shared_ptr<Map>>> OpenBindings(
    Call& call, const MapStore& store, std::span<const MapBinding> bindings) {
  std::vector<uint64_t> ids;
  for (const MapBinding& map : bindings) ids.push_back(map.id);
  ASSIGN_OR_RETURN(std::vector<std::shared_ptr<Map>> maps, store.OpenByIds(call.context(), ids));
  for (size_t i = 0; i < ids.size(); ++i) {
    if (maps[i] == nullptr) return NoMapWithId(bindings[i].alias, ids[i]);
  }
  return maps;
}

// The version that the request describes, if it passes its checks. Adds to `copies` the ids of the
// maps that it stages.
absl::StatusOr<PipelineVersion> CheckedVersion(Call& call, MapStore& store,
                                               const v1::PublishPipelineRequest& request,
                                               std::vector<uint64_t>& copies) {
  const std::string& name = request.pipeline_name();
  RETURN_IF_ERROR(CheckPublishedName(call, name, absl::StatusCode::kAlreadyExists));
  if (request.version() != 0) RETURN_IF_ERROR(CheckVersionNumber(request.version()));
  PipelineVersion version{.number = request.version(), .definition_id = NewId()};
  ASSIGN_OR_RETURN(version.definition, DefinitionOf(call, request.pipeline()));
  ASSIGN_OR_RETURN(const NamedPipeline* const compiled,
                   call.backend().pipelines.Compile(
                       name, *version.definition, Budget(call.backend().config.max_message_bytes)));
  const Pipeline& pipeline = compiled->pipeline;
  ASSIGN_OR_RETURN(const std::vector<MapSource> sources, DecodeSources(pipeline, request));
  ASSIGN_OR_RETURN(version.maps, PrepareBindings(call.context(), store, sources, copies));
  ASSIGN_OR_RETURN(const auto maps, OpenBindings(call, store, version.maps));
  if (compiled->models != nullptr) {
    compiled->models->Load(store, name, version, LoadPurpose::kPublish);
    RETURN_IF_ERROR(compiled->models->Await(call.context()));
  }
  RETURN_IF_ERROR(pipeline.InferOutputs(maps).status());
  for (int i = 0; i < request.checks_size(); ++i) {
    RETURN_IF_ERROR(WithContext(fmt::format("checks[{}]", i),
                                RunCheck(call, pipeline, maps, request.checks(i))));
  }
  return version;
}

absl::StatusOr<int64_t> PublishVersion(Call& call, MapStore& store,
                                       const v1::PublishPipelineRequest& request,
                                       std::vector<uint64_t>& copies) {
  NewVersion next{.pipeline_name = request.pipeline_name(),
                  .version = {},
                  .activate = request.activate(),
                  .max_versions = call.backend().config.max_pipeline_versions};
  ASSIGN_OR_RETURN(next.version, CheckedVersion(call, store, request, copies));
  RETURN_IF_ERROR(call.context().CheckWanted());
  AddedVersion added;
  RETURN_IF_ERROR(store.Change(call.context(), [&](CatalogContents& catalog) {
    ASSIGN_OR_RETURN(added, AddVersion(next, catalog));
    return absl::OkStatus();
  }));
  call.backend().pipelines.LoadAllModels(call.context(), store);
  spdlog::info("published version {} of pipeline {}{}", added.number, next.pipeline_name,
               next.activate ? ", and activated it" : "");
  for (const int64_t number : added.dropped) {
    spdlog::info("deleted version {} of pipeline {}, to keep to --max-pipeline-versions", number,
                 next.pipeline_name);
  }
  return added.number;
}

absl::Status HandlePublish(Call& call, const v1::PublishPipelineRequest& request,
                           MessageWriter& reply) {
  ASSIGN_OR_RETURN(MapStore* const store, call.backend().store());
  std::vector<uint64_t> staged;
  const absl::StatusOr<int64_t> number = PublishVersion(call, *store, request, staged);
  if (!number.ok()) {
    // OVERLOADED promises that the same call can be made again.
    if (ReasonOf(number.status()) != Reason::kOverloaded) {
      for (const auto& [name, id] : request.maps()) staged.push_back(id);
    }
    DropStaged(*store, staged);
    return number.status();
  }
  v1::PublishPipelineResponse response;
  response.set_version(*number);
  reply.AddFields(response);
  return ForgetVanishedNames(call, *store);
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
  service.Unary("ListPipelines", kLargeRead, HandleListPipelines);
  service.Unary("PublishPipeline", kWrite, HandlePublish);
  service.Unary("ActivatePipeline", kWrite, HandleActivate);
  service.Unary("RollbackPipeline", kWrite, HandleRollback);
  service.Unary("DeletePipeline", kWrite, HandleDeletePipeline);
  service.Unary("PrunePipeline", kWrite, HandlePrune);
  service.Unary("DiscardStagedMaps", kWrite, HandleDiscardStaged);
}

}  // namespace tensorops::server
