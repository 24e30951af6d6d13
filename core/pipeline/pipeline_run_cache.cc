// How a run takes the rows of its item models from the cache.

#include <algorithm>
#include <utility>

#include "core/base/status.h"
#include "core/pipeline/pipeline_run.h"

namespace tensorops {

bool PipelineRun::StopUsingCache() {
  cache_ = nullptr;
  is_skipped_.clear();
  return !cached_steps_.empty();
}

void PipelineRun::ChooseCachedSteps(Pipeline::Maps maps) {
  const std::vector<Pipeline::Step>& steps = pipeline_.steps_;
  is_skipped_.clear();
  if (std::ranges::none_of(steps, [](const auto& step) { return step.item_model != nullptr; })) {
    return;
  }
  is_skipped_.resize(steps.size());
  std::vector<bool> is_needed(steps.size());
  for (const Pipeline::Output& output : pipeline_.outputs_) {
    if (output.source.step) is_needed[*output.source.step] = true;
  }
  for (size_t index = steps.size(); index-- != 0;) {
    const Pipeline::Step& step = steps[index];
    if (is_needed[index] || step.input) is_skipped_[index] = false;
    if (is_skipped_[index]) continue;
    // Rows are found once the lookups are done, which is too late for one that gives keys.
    if (step.item_model != nullptr && !step.leads_to_lookup) {
      Pipeline::ItemModel& model = *step.item_model;
      auto version = pipeline_.VersionOf(model, inputs_, maps);
      if (version != nullptr && cache_->Takes(version->width)) {
        cached_steps_.emplace(index, CachedStep{{*cache_, model.function, std::move(version)}});
        for (const size_t behind : model.steps) is_skipped_[behind] = behind != index;
        continue;
      }
    }
    for (const Pipeline::Operand& operand : step.operands) {
      if (operand.source.step) is_needed[*operand.source.step] = true;
    }
  }
}

absl::Status PipelineRun::FindRows(size_t index, CachedStep& step, Pipeline::Maps maps,
                                   ThreadPool* waiting_threads) {
  const Pipeline::Step& declared = pipeline_.steps_[index];
  const Pipeline::ItemModel& model = *declared.item_model;
  OpContext& context = steps_[index].context;
  std::vector<Tensor> sources;
  sources.reserve(model.sources.size());
  for (const size_t input : model.sources) {
    const std::optional<size_t> stored = pipeline_.inputs_[input].stored_step;
    sources.push_back(stored ? steps_[*stored].results[0][0] : *inputs_[input]);
  }
  RETURN_IF_ERROR(pipeline_.Within(declared, step.rows.Find(context, sources)));
  if (!step.rows.has_missing()) return absl::OkStatus();

  step.inputs.resize(inputs_.size());
  for (size_t i = 0; i < sources.size(); ++i) {
    absl::StatusOr<Tensor> rows = step.rows.MissingRows(sources[i], context.budget());
    RETURN_IF_ERROR(pipeline_.Within(declared, rows.status()));
    step.inputs[model.sources[i]] = *std::move(rows);
  }
  step.run = std::make_unique<PipelineRun>(pipeline_, context, step.inputs);
  step.run->is_skipped_.resize(steps_.size(), true);
  for (const size_t behind : model.steps) {
    const std::optional<size_t> input = pipeline_.steps_[behind].input;
    step.run->is_skipped_[behind] = input && !step.inputs[*input];
  }
  RETURN_IF_ERROR(step.run->PrepareSteps());
  return step.run->RunLookups(maps, waiting_threads);
}

absl::Status PipelineRun::CompleteRows(size_t index, CachedStep& step) {
  Tensors computed;
  if (step.run != nullptr) {
    RETURN_IF_ERROR(step.run->RunStages(/*leading_to_lookups=*/false, context_));
    computed = std::move(step.run->steps_[index].results[0]);
  }
  absl::StatusOr<Tensors> whole = std::move(step.rows).Complete(std::move(computed));
  RETURN_IF_ERROR(pipeline_.Within(pipeline_.steps_[index], whole.status()));
  steps_[index].results = {*std::move(whole)};
  return absl::OkStatus();
}

}  // namespace tensorops
