#include "server/pipelines/registry.h"

#include <spdlog/spdlog.h>

#include <chrono>
#include <utility>

#include "core/base/status.h"
#include "core/maps/map_rules.h"
#include "server/models/onnx_step.h"
#include "server/pipelines/compile.h"
#include "server/pipelines/files.h"
#include "server/pipelines/named_pipeline.h"

namespace tensorops::server {
namespace {

// A reload changes a file's pipeline in place, so each has just this version.
constexpr int64_t kVersionOfFiles = 1;
constexpr std::chrono::seconds kReviewTimeout(1);

absl::StatusOr<NamedPipeline> CompileDefinition(const std::string& bytes, const Budget& budget,
                                                ModelLoader& loader,
                                                std::shared_ptr<PipelineMetrics> metrics) {
  const auto message = std::make_shared<v1::Pipeline>();
  if (!message->ParseFromString(bytes)) return absl::DataLossError("its definition is malformed");
  // A publish stores only the fields that its server knows, and any of them may change the answer.
  const size_t whole = message->ByteSizeLong();
  message->DiscardUnknownFields();
  if (message->ByteSizeLong() != whole) {
    return absl::FailedPreconditionError(
        "it has a field that this server does not know; run a newer server");
  }
  wire::TensorDecoder decoder(message, wire::ShortLists::kRefuse, budget);
  const auto models = std::make_shared<PipelineModels>(loader);
  ASSIGN_OR_RETURN(Pipeline pipeline, CompilePipeline(*message, decoder, models.get()));
  return NamedPipeline{message, models->empty() ? nullptr : models, std::move(pipeline),
                       std::move(metrics)};
}

using MapsByName = std::map<std::string, std::shared_ptr<Map>>;

absl::StatusOr<MapsByName> OpenFollowedMaps(const OpContext& context, const MapCatalog& store,
                                            const PipelineRecords& files) {
  MapsByName maps;
  std::vector<std::string> names;
  for (const auto& [name, record] : files) {
    for (const MapBinding& map : record.versions.front().maps) {
      if (maps.emplace(map.name, nullptr).second) names.push_back(map.name);
    }
  }
  ASSIGN_OR_RETURN(const auto opened, store.OpenAll(context, names));
  for (size_t i = 0; i < names.size(); ++i) maps[names[i]] = opened[i];
  return maps;
}

absl::Status CheckReady(const Pipeline& pipeline, const MapsByName& all) {
  std::vector<std::shared_ptr<Map>> maps;
  for (const std::string& name : pipeline.map_names()) {
    if (maps.emplace_back(all.at(name)) == nullptr) return MapAbsent(name);
  }
  return pipeline.InferOutputs(maps).status();
}

// Gives whether that changed `names`.
bool SetMembership(PipelineFiles::Names& names, const std::string& name, bool member) {
  return member ? names.insert(name).second : names.erase(name) != 0;
}

}  // namespace

absl::Status PipelineRegistry::LoadFiles(const std::string& path, size_t limit, MapStore* store) {
  const std::shared_ptr<const PipelineFiles> running = files();
  PipelineFiles next;
  const auto add = [&](const std::string& name, std::string bytes) {
    PipelineVersion version{.number = kVersionOfFiles};
    version.definition = std::make_shared<const PipelineDefinition>(std::move(bytes));
    const auto& compiled = Prepare(name, *version.definition, Budget(limit));
    RETURN_IF_ERROR(compiled.status());
    if (compiled->models != nullptr) return ModelNeedsPublishing();
    for (const std::string& map : compiled->pipeline.map_names())
      version.maps.push_back({map, map});
    next.records[name] = {.versions = {std::move(version)}, .active = kVersionOfFiles};
    SetMembership(next.skipped, name, running->skipped.contains(name));
    SetMembership(next.unready, name, running->unready.contains(name));
    return absl::OkStatus();
  };
  const absl::Status read = ReadPipelineFiles(path, limit, add);
  last_load_ok_ = read.ok();
  RETURN_IF_ERROR(WithContext("--pipelines " + path, read));
  if (store != nullptr) {
    ReviewAndServe(*store, std::move(next));
  } else {
    Serve(std::move(next));
  }
  return absl::OkStatus();
}

void PipelineRegistry::ReviewAndServe(MapStore& store, PipelineFiles files) {
  Cancellation timeout;
  timeout.set_deadline(Cancellation::Clock::now() + kReviewTimeout);
  const OpContext context(nullptr, {}, &timeout);
  // Calls report the store's trouble, and a version's that does not compile.
  const auto published = store.Pipelines(context);
  if (published.ok()) ReviewFiles(context, store, **published, files).IgnoreError();
  Serve(std::move(files));
  if (!published.ok()) return;
  LoadAllModels(store, **published);
  for (const auto& [name, record] : **published) {
    if (!record.versions.empty()) MetricsOf(name)->Retain(record);
  }
}

const PipelineModels* PipelineRegistry::LoadModels(MapStore& store, std::string_view name,
                                                   const PipelineVersion& version) const {
  const absl::StatusOr<NamedPipeline>& compiled = Prepare(name, *version.definition, {});
  if (!compiled.ok() || compiled->models == nullptr) return nullptr;
  compiled->models->Load(store, name, version, LoadPurpose::kServe);
  return compiled->models.get();
}

void PipelineRegistry::LoadModelsOf(const OpContext& context, MapStore& store,
                                    std::string_view name) const {
  // After a failure, the next review loads them anew.
  const auto published = store.Pipelines(context);
  const PipelineRecord* const record = published.ok() ? (*published)->Find(name) : nullptr;
  if (record == nullptr) return;
  for (const PipelineVersion& version : record->versions) LoadModels(store, name, version);
}

void PipelineRegistry::LoadAllModels(MapStore& store, const PipelineRecords& published) const {
  for (const bool is_active : {true, false}) {
    for (const auto& [name, record] : published) {
      for (const PipelineVersion& version : record.versions) {
        if ((version.number == record.active) == is_active) LoadModels(store, name, version);
      }
    }
  }
}

absl::Status PipelineRegistry::ReviewFiles(const OpContext& context, const MapCatalog& store,
                                           const PipelineRecords& published,
                                           PipelineFiles& files) const {
  ASSIGN_OR_RETURN(const MapsByName maps, OpenFollowedMaps(context, store, files.records));
  for (const auto& [name, record] : files.records) {
    const bool skipped = FindPipelineRecord(published, name).ok();
    if (SetMembership(files.skipped, name, skipped)) {
      if (skipped) {
        spdlog::error("skipping the file for pipeline {}: a published pipeline has that name",
                      name);
      } else {
        spdlog::info("serving the file for pipeline {}, whose name is free again", name);
      }
    }
    const Pipeline& pipeline = Prepare(name, *record.versions.front().definition, {})->pipeline;
    const absl::Status ready = skipped ? absl::OkStatus() : CheckReady(pipeline, maps);
    if (!SetMembership(files.unready, name, !ready.ok())) continue;
    if (ready.ok()) {
      spdlog::info("pipeline {} is ready", name);
    } else {
      spdlog::warn("pipeline {} is not ready: {}", name, MessageOf(ready));
    }
  }
  return absl::OkStatus();
}

void PipelineRegistry::Serve(PipelineFiles files) {
  // Declared first, so that the old files are freed after the lock is released.
  auto other = std::make_shared<const PipelineFiles>(std::move(files));
  Lock lock(files_mutex_);
  files_.swap(other);
  has_files_ = !files_->records.empty();
}

std::shared_ptr<const PipelineFiles> PipelineRegistry::files() const {
  ReaderLock lock(files_mutex_);
  return files_;
}

std::shared_ptr<const PipelineVersion> PipelineRegistry::FileVersion(std::string_view name) const {
  if (!has_files_) return nullptr;
  ReaderLock lock(files_mutex_);
  const PipelineRecord* const file = files_->records.Find(name);
  if (file == nullptr || files_->skipped.contains(name)) return nullptr;
  return {files_, &file->versions.front()};
}

absl::StatusOr<std::unique_ptr<MapReading>> PipelineRegistry::ReadVersion(const MapReader& maps,
                                                                          std::string_view name,
                                                                          int64_t number) const {
  std::shared_ptr<const PipelineVersion> file = FileVersion(name);
  if (file == nullptr) return maps.ReadVersion(name, number);
  if (number != 0 && number != kVersionOfFiles) {
    return Error(absl::StatusCode::kNotFound,
                 "pipeline {} has no version {}; one from --pipelines has only version {}",
                 Quoted(name), number, kVersionOfFiles);
  }
  auto reading = maps.ReadNames(Prepare(name, *file->definition, {})->pipeline.map_names());
  reading->version = std::move(file);
  return reading;
}

absl::StatusOr<std::shared_ptr<const PipelineRecords>> PipelineRegistry::List(
    const OpContext& context, const MapCatalog& store, std::string_view wanted) const {
  const std::shared_ptr<const PipelineFiles> now = files();
  // A file is served whether or not a remote store answers.
  if (IsFile(wanted)) return std::shared_ptr<const PipelineRecords>(now, &now->records);
  ASSIGN_OR_RETURN(std::shared_ptr<const PipelineRecords> published, store.Pipelines(context));
  if (!wanted.empty()) return published;
  auto all = std::make_shared<PipelineRecords>(*published);
  for (const auto& [name, record] : now->records) {
    if (!now->skipped.contains(name)) (*all)[name] = record;
  }
  return all;
}

const absl::StatusOr<NamedPipeline>& PipelineRegistry::Prepare(std::string_view name,
                                                               const PipelineDefinition& definition,
                                                               const Budget& budget) const {
  return definition.PrepareOnce<absl::StatusOr<NamedPipeline>>([&] {
    return CompileDefinition(definition.bytes(), budget, model_loader_, MetricsOf(name));
  });
}

absl::StatusOr<const NamedPipeline*> PipelineRegistry::Compile(std::string_view name,
                                                               const PipelineDefinition& definition,
                                                               const Budget& budget) const {
  const absl::StatusOr<NamedPipeline>& compiled = Prepare(name, definition, budget);
  if (!compiled.ok()) return WithContext("pipeline " + Quoted(name), compiled.status());
  return &*compiled;
}

std::shared_ptr<PipelineMetrics> PipelineRegistry::MetricsOf(std::string_view name) const {
  Lock lock(metrics_mutex_);
  if (const auto entry = metrics_.find(name); entry != metrics_.end()) {
    if (std::shared_ptr<PipelineMetrics> metrics = entry->second.lock()) return metrics;
  }
  std::erase_if(metrics_, [](const auto& entry) { return entry.second.expired(); });
  auto metrics = std::make_shared<PipelineMetrics>();
  metrics_[std::string(name)] = metrics;
  return metrics;
}

}  // namespace tensorops::server
