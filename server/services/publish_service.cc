#include <spdlog/spdlog.h>

#include <algorithm>
#include <map>
#include <utility>

#include "core/maps/map_rules.h"
#include "core/maps/version_maps.h"
#include "server/calls/registration.h"
#include "server/pipelines/named_pipeline.h"
#include "server/services/check_rows.h"
#include "server/services/map_requests.h"
#include "server/services/pipeline_checks.h"
#include "server/services/services.h"

namespace tensorops::server {
namespace {

using wire::MessageWriter;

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
  for (const auto& [name, followed] : request.follow()) {
    RETURN_IF_ERROR(CheckMapName("a name to follow", followed));
    const auto index = static_cast<size_t>(std::ranges::find(names, name) - names.begin());
    if (index == names.size() || pipeline.IsModel(index)) {
      return InvalidArgument("follow has {}, which no lookup of the pipeline reads", Quoted(name));
    }
    if (request.maps().contains(name)) {
      return InvalidArgument("both follow and maps have {}", Quoted(name));
    }
  }
  std::vector<MapSource> sources;
  for (const std::string& name : names) {
    MapSource& source = sources.emplace_back(MapSource{name});
    if (request.maps().contains(name)) source.id = request.maps().at(name);
    if (request.digests().contains(name)) source.digest = request.digests().at(name);
    if (request.follow().contains(name)) source.followed = request.follow().at(name);
  }
  return sources;
}

// A version on its way to being published.
struct Draft {
  PipelineVersion version;
  const NamedPipeline* compiled = nullptr;
  std::vector<MapSource> sources = {};
  // What its checks read: one for each of the version's bindings.
  std::vector<std::shared_ptr<Map>> maps = {};
  // Those of them that came with the request, by alias.
  std::map<std::string, std::shared_ptr<CheckRows>> check_rows = {};
};

// Without its bindings and maps.
absl::StatusOr<Draft> CompileDraft(Call& call, const v1::PublishPipelineRequest& request) {
  const std::string& name = request.pipeline_name();
  RETURN_IF_ERROR(CheckPublishedName(call, name, absl::StatusCode::kAlreadyExists));
  if (request.version() != 0) RETURN_IF_ERROR(CheckVersionNumber(request.version()));
  Draft draft{{.number = request.version(), .definition_id = NewId()}};
  ASSIGN_OR_RETURN(draft.version.definition, DefinitionOf(call, request.pipeline()));
  ASSIGN_OR_RETURN(draft.compiled, call.backend().pipelines.Compile(
                                       name, *draft.version.definition,
                                       Budget(call.backend().config.max_message_bytes)));
  ASSIGN_OR_RETURN(draft.sources, DecodeSources(draft.compiled->pipeline, request));
  return draft;
}

// A map may have the name of a column without being one.
absl::Status CheckStoredColumns(Call& call, const MapStore& store, const v1::Pipeline& message) {
  if (message.stored().empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const auto tables, store.Tables(call.context()));
  for (const auto& [input, stored] : message.stored()) {
    const auto table = tables->find(stored.table());
    if (table == tables->end()) {
      return Error(Reason::kMapAbsent, "the pipeline reads table {}, which has not been loaded",
                   Quoted(stored.table()));
    }
    if (table->second.Find(stored.column()) != nullptr) continue;
    return Error(Reason::kMapAbsent, "the pipeline reads column {}, which table {} lacks",
                 Quoted(stored.column()), Quoted(stored.table()));
  }
  return absl::OkStatus();
}

absl::Status OpenDraftMaps(Call& call, const MapStore& store,
                           const v1::PublishPipelineRequest& request, Draft& draft) {
  const std::vector<MapBinding>& bindings = draft.version.maps;
  std::vector<uint64_t> ids;
  std::vector<std::string> followed;
  for (const MapBinding& map : bindings) {
    ids.push_back(map.id);
    if (map.is_followed()) followed.push_back(map.name);
  }
  ASSIGN_OR_RETURN(draft.maps, store.OpenByIds(call.context(), ids));
  ASSIGN_OR_RETURN(const auto named, store.OpenAll(call.context(), followed));
  auto next_named = named.begin();
  for (size_t i = 0; i < bindings.size(); ++i) {
    if (bindings[i].is_followed()) draft.maps[i] = *next_named++;
    if (draft.maps[i] != nullptr) continue;
    return bindings[i].is_followed() ? MapAbsent(bindings[i].name)
                                     : NoMapWithId(bindings[i].alias, ids[i]);
  }
  for (const v1::CheckRows& message : request.check_rows()) {
    const auto map = std::ranges::find(bindings, message.map_name(), &MapBinding::alias);
    if (map == bindings.end() || !map->is_followed() || draft.check_rows.contains(map->alias)) {
      return InvalidArgument("check_rows has {} twice, or the version does not follow it",
                             Quoted(message.map_name()));
    }
    ASSIGN_OR_RETURN(draft.check_rows[map->alias], CheckRows::Decode(call, message, *map));
    draft.maps[static_cast<size_t>(map - bindings.begin())] = draft.check_rows[map->alias];
  }
  return absl::OkStatus();
}

absl::Status LoadDraftModels(Call& call, MapStore& store, std::string_view name,
                             const Draft& draft) {
  if (draft.compiled->models == nullptr) return absl::OkStatus();
  draft.compiled->models->Load(store, name, draft.version, LoadPurpose::kPublish);
  return draft.compiled->models->Await(call.context());
}

// The version that the request describes, if it passes its checks. Adds to `copies` the ids of the
// maps that it stages.
absl::StatusOr<PipelineVersion> CheckedVersion(Call& call, MapStore& store,
                                               const v1::PublishPipelineRequest& request,
                                               std::vector<uint64_t>& copies) {
  ASSIGN_OR_RETURN(Draft draft, CompileDraft(call, request));
  const Pipeline& pipeline = draft.compiled->pipeline;
  RETURN_IF_ERROR(CheckStoredColumns(call, store, request.pipeline()));
  ASSIGN_OR_RETURN(draft.version.maps,
                   PrepareBindings(call.context(), store, draft.sources, copies));
  RETURN_IF_ERROR(OpenDraftMaps(call, store, request, draft));
  RETURN_IF_ERROR(LoadDraftModels(call, store, request.pipeline_name(), draft));
  RETURN_IF_ERROR(pipeline.InferOutputs(draft.maps).status());
  for (int i = 0; i < request.checks_size(); ++i) {
    RETURN_IF_ERROR(WithContext(fmt::format("checks[{}]", i),
                                RunCheck(call, pipeline, draft.maps, request.checks(i))));
  }
  return std::move(draft.version);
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
  call.backend().pipelines.LoadModelsOf(call.context(), store, next.pipeline_name);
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

absl::Status HandleFindCheckKeys(Call& call, const v1::PublishPipelineRequest& request,
                                 MessageWriter& reply) {
  ASSIGN_OR_RETURN(MapStore* const store, call.backend().store());
  ASSIGN_OR_RETURN(Draft draft, CompileDraft(call, request));
  const Pipeline& pipeline = draft.compiled->pipeline;
  RETURN_IF_ERROR(CheckStoredColumns(call, *store, request.pipeline()));
  ASSIGN_OR_RETURN(draft.version.maps, FindBindings(call.context(), *store, draft.sources));
  RETURN_IF_ERROR(OpenDraftMaps(call, *store, request, draft));
  if (pipeline.has_model_before_lookups()) {
    RETURN_IF_ERROR(LoadDraftModels(call, *store, request.pipeline_name(), draft));
  }
  for (const v1::PublishPipelineRequest::Check& check : request.checks()) {
    // Rows are still missing. The publish reports any failure that remains.
    RunLookupsOfCheck(call, pipeline, draft.maps, check).IgnoreError();
    RETURN_IF_ERROR(call.context().CheckWanted());
  }
  for (const auto& [name, rows] : draft.check_rows) {
    ASSIGN_OR_RETURN(const Tensor keys, rows->KeysRead(call.context().budget()));
    RETURN_IF_ERROR(reply.AddTensorEntry(v1::FindCheckKeysResponse::kKeysFieldNumber, name, keys,
                                         call.encoding(), call.reply_budget()));
  }
  return absl::OkStatus();
}

}  // namespace

void AddPublishing(Methods& methods) {
  ServiceBuilder service(methods, kPipelineService);
  service.Unary("PublishPipeline", kWrite, HandlePublish);
  service.Unary("FindCheckKeys", kWrite, HandleFindCheckKeys);
}

}  // namespace tensorops::server
