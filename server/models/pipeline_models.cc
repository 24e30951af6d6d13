#include "server/models/pipeline_models.h"

#include <algorithm>
#include <chrono>

#include "core/base/status.h"

namespace tensorops::server {
namespace {

// How soon a waiting call notices its deadline.
constexpr std::chrono::milliseconds kAwaitInterval(5);

bool HasEnded(const std::shared_future<absl::Status>& attempt,
              std::chrono::milliseconds wait = {}) {
  return attempt.wait_for(wait) == std::future_status::ready;
}

}  // namespace

size_t PipelineModels::Add(const std::string& map_name) {
  const auto index =
      static_cast<size_t>(std::ranges::find(map_names_, map_name) - map_names_.begin());
  if (index == map_names_.size()) map_names_.push_back(map_name);
  return index;
}

bool PipelineModels::AllLoaded() const {
  for (size_t i = 0; i < map_names_.size(); ++i) {
    if (Find(i) == nullptr) return false;
  }
  return true;
}

void PipelineModels::Load(MapStore& store, std::string_view pipeline_name,
                          const PipelineVersion& version, LoadPurpose purpose) {
  std::call_once(binding_, [&] {
    const std::string number =
        version.number == 0 ? "" : fmt::format("version {} of ", version.number);
    for (const std::string& name : map_names_) {
      const auto map = std::ranges::find(version.maps, name, &MapBinding::alias);
      models_.push_back(loader_.Find(
          store, map == version.maps.end() ? 0 : map->id,
          fmt::format("model {} of {}pipeline {}", Quoted(name), number, Quoted(pipeline_name)),
          purpose));
    }
    is_bound_ = true;
  });
  for (const std::shared_ptr<StoredModel>& model : models_) loader_.LoadIfDue(*model);
}

bool PipelineModels::IsLoading() const {
  return std::ranges::any_of(models_,
                             [](const auto& model) { return !HasEnded(model->attempt()); });
}

absl::Status PipelineModels::Check() const {
  for (const std::shared_ptr<StoredModel>& model : models_) {
    const std::shared_future<absl::Status> attempt = model->attempt();
    if (!HasEnded(attempt)) {
      return Error(Reason::kOverloaded, "the server is still loading the version's model");
    }
    RETURN_IF_ERROR(attempt.get());
  }
  return absl::OkStatus();
}

absl::Status PipelineModels::Await(const OpContext& context) const {
  Reservation slot(loader_.waiting_calls());
  if (!slot.TryGrow(1)) return Check();
  for (const std::shared_ptr<StoredModel>& model : models_) {
    const std::shared_future<absl::Status> attempt = model->attempt();
    while (!HasEnded(attempt, kAwaitInterval)) {
      RETURN_IF_ERROR(WithContext("while the version's model was loading", context.CheckWanted()));
    }
    RETURN_IF_ERROR(attempt.get());
  }
  return absl::OkStatus();
}

}  // namespace tensorops::server
