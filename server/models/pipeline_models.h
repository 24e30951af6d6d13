#pragma once

#include <absl/status/status.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "server/models/loader.h"

namespace tensorops::server {

// The models that one version of a pipeline runs. Thread-safe once the pipeline is compiled.
class PipelineModels {
 public:
  explicit PipelineModels(ModelLoader& loader) : loader_(loader) {}

  // While compiling: gives the index of the model in this map.
  size_t Add(const std::string& map_name);
  bool empty() const { return map_names_.empty(); }
  size_t compute_threads() const { return loader_.compute_threads(); }

  // Null until that model is loaded. From then on it never changes.
  const onnx::Model* Find(size_t index) const {
    return is_bound_ ? models_[index]->model() : nullptr;
  }
  // Only for a model that is loaded.
  const ModelTraits& traits(size_t index) const { return models_[index]->traits(); }
  bool AllLoaded() const;

  // Starts the loads that are due, and does not wait. Every call must give the same version.
  void Load(MapStore& store, std::string_view pipeline_name, const PipelineVersion& version,
            LoadPurpose purpose);

  // These three follow Load. The last two give the failure of a model's latest attempt.
  bool IsLoading() const;
  // OVERLOADED during a load.
  absl::Status Check() const;
  // OVERLOADED if too many calls wait already.
  absl::Status Await(const OpContext& context) const;

 private:
  ModelLoader& loader_;
  std::vector<std::string> map_names_;
  std::once_flag binding_;
  // One for each map name, once is_bound_ is set.
  std::vector<std::shared_ptr<StoredModel>> models_;
  std::atomic<bool> is_bound_ = false;
};

}  // namespace tensorops::server
