#pragma once

#include <absl/status/statusor.h>

#include <atomic>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <string_view>

#include "core/base/mutex.h"
#include "core/maps/store.h"
#include "server/models/pipeline_models.h"

namespace tensorops::server {

struct NamedPipeline;
class PipelineMetrics;

// The files of --pipelines. Each is a pipeline that no store holds, with one active version that
// follows its maps by name.
struct PipelineFiles {
  using Names = std::set<std::string, std::less<>>;

  PipelineRecords records = {};
  // As of the last review: those that have the name of a published pipeline, and so do not serve;
  // and those whose maps are absent, or do not suit them.
  Names skipped = {};
  Names unready = {};
};

// The pipelines that have names: those of the store and of --pipelines. Thread-safe, but LoadFiles
// and Review are for one thread.
class PipelineRegistry {
 public:
  explicit PipelineRegistry(size_t compute_threads) : model_loader_(compute_threads) {}

  // Replaces all the files in one step. If any is bad, the error names it and the running ones
  // stay. Each file and its compiled form get `limit` bytes. With a `store`, they are reviewed
  // before they serve.
  absl::Status LoadFiles(const std::string& path, size_t limit, MapStore* store = nullptr);
  // Compiles the store's versions that are not compiled yet, starts to load their models, finds
  // which files are skipped or unready, and logs what has changed. A store that takes over a second
  // leaves all as it was.
  void Review(MapStore& store) { ReviewAndServe(store, *files()); }

  std::shared_ptr<const PipelineFiles> files() const;
  bool last_load_ok() const { return last_load_ok_; }
  bool IsFile(std::string_view name) const { return FileVersion(name) != nullptr; }

  // As MapReader::ReadVersion, for either kind. It never waits.
  absl::StatusOr<std::unique_ptr<MapReading>> ReadVersion(const MapReader& maps,
                                                          std::string_view name,
                                                          int64_t number) const;
  // Both kinds. If `wanted` is not empty, it may leave out any but that one.
  absl::StatusOr<std::shared_ptr<const PipelineRecords>> List(const OpContext& context,
                                                              const MapCatalog& store,
                                                              std::string_view wanted) const;

  // It compiles, within `budget`, unless the definition is_prepared(). The result lasts as long as
  // the definition. FAILED_PRECONDITION if that needs a newer server.
  absl::StatusOr<const NamedPipeline*> Compile(std::string_view name,
                                               const PipelineDefinition& definition,
                                               const Budget& budget = Budget()) const;
  // Compiles the version, and starts to load its models. Null if it has none, or does not compile.
  const PipelineModels* LoadModels(MapStore& store, std::string_view name,
                                   const PipelineVersion& version) const;
  // The same for each of the store's versions of `name`. A store may keep its own copy of a new
  // definition, which this lets share the models that were loaded for the original.
  void LoadModelsOf(const OpContext& context, MapStore& store, std::string_view name) const;
  ModelLoader& model_loader() { return model_loader_; }

  // They are shared by the name's compiled versions, and go with the last of them.
  std::shared_ptr<PipelineMetrics> MetricsOf(std::string_view name) const;

 private:
  const absl::StatusOr<NamedPipeline>& Prepare(std::string_view name,
                                               const PipelineDefinition& definition,
                                               const Budget& budget) const;
  // Null unless a file serves under the name.
  std::shared_ptr<const PipelineVersion> FileVersion(std::string_view name) const;
  void ReviewAndServe(MapStore& store, PipelineFiles files);
  absl::Status ReviewFiles(const OpContext& context, const MapCatalog& store,
                           const PipelineRecords& published, PipelineFiles& files) const;
  void Serve(PipelineFiles files);
  // The active versions first.
  void LoadAllModels(MapStore& store, const PipelineRecords& published) const;

  mutable ModelLoader model_loader_;
  mutable SharedMutex files_mutex_;
  std::shared_ptr<const PipelineFiles> files_ ABSL_GUARDED_BY(files_mutex_) =
      std::make_shared<PipelineFiles>();
  // Spares calls the lock on a server without files.
  std::atomic<bool> has_files_ = false;
  std::atomic<bool> last_load_ok_ = true;

  mutable Mutex metrics_mutex_;
  mutable std::map<std::string, std::weak_ptr<PipelineMetrics>, std::less<>> metrics_
      ABSL_GUARDED_BY(metrics_mutex_);
};

}  // namespace tensorops::server
