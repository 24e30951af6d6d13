#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "core/base/mutex.h"
#include "core/pipeline/pipeline.h"

namespace tensorops {

// One run of a pipeline: Start, RunLookups and Finish. Steps that do not depend on each other run
// side by side. Every step's results stay until the end, and all count against the context's
// budget. Not thread-safe.
class PipelineRun {
 public:
  using Inputs = Pipeline::Inputs;

  // Some outputs may be made in `memory`, unless that is null. All four must outlive the run.
  PipelineRun(const Pipeline& pipeline, OpContext& context, Inputs inputs,
              OutputMemory* memory = nullptr)
      : pipeline_(pipeline), context_(context), inputs_(inputs), memory_(memory) {}

  // Has each model that depends on the items alone compute only the rows that `cache` lacks. So do
  // the steps that feed nothing else, whose time then counts as the model's.
  void UseCache(ItemCache& cache) { cache_ = cache.Takes(0) ? &cache : nullptr; }
  // For a run that has failed: gives whether the cache had a part in it, which it has no longer. If
  // so, repeat RunLookups and Finish. The cache takes more of the budget than a plain run does, and
  // an error's position would be among the missing rows.
  bool StopUsingCache();

  // Has the steps timed. Call it before Start.
  void TimeSteps() { step_seconds_.resize(pipeline_.steps_.size()); }
  // Each step's name and its time so far, if they are timed.
  std::vector<std::pair<std::string_view, double>> step_seconds() const;

  // Checks the inputs against their declarations.
  absl::Status Start();
  // Runs the lookups, and the steps that they depend on. It may be repeated on other maps, and then
  // replaces their results. If the maps are remote, give `waiting_threads`: these steps then run
  // there, and only their kernels on the context's threads.
  absl::Status RunLookups(Pipeline::Maps maps, ThreadPool* waiting_threads = nullptr);
  // Runs the other steps, and gives the outputs in the pipeline's order.
  absl::StatusOr<std::vector<Tensor>> Finish();

  // For each map, as of the last RunLookups, even if that failed.
  std::vector<LookupCounts> counts() const;
  // After Finish, for each output: whether it is of floats that a model has computed, or that
  // derive from such floats.
  std::vector<bool> FindInexactOutputs() const;

 private:
  // An item model's part in this run.
  struct CachedStep {
    CachedRows rows;
    // The missing rows of the model's sources, and a run of just its steps on those.
    std::vector<std::optional<Tensor>> inputs = {};
    std::unique_ptr<PipelineRun> run = {};
  };

  absl::Status PrepareSteps();
  void OfferOutputMemory();
  void ChooseCachedSteps(Pipeline::Maps maps);
  absl::Status FindRows(size_t index, CachedStep& step, Pipeline::Maps maps,
                        ThreadPool* waiting_threads);
  absl::Status CompleteRows(size_t index, CachedStep& step);
  absl::Status RunStages(bool leading_to_lookups, const OpContext& step_threads);
  absl::Status Timed(size_t step, absl::FunctionRef<absl::Status()> work);
  absl::Status RunStep(size_t index);
  absl::StatusOr<Tensors> Fetch(const Pipeline::Source& source, Budget& budget) const;
  absl::Status RepeatContext(const Pipeline::Step& step, StepRun& run) const;
  absl::StatusOr<int64_t> CountItems() const;
  absl::StatusOr<Tensor> FetchOutput(const Pipeline::Output& output);

  const Pipeline& pipeline_;
  OpContext& context_;
  const Inputs inputs_;
  OutputMemory* const memory_;
  std::vector<OutputBuffer> output_buffers_;
  Mutex budget_mutex_;
  std::vector<StepRun> steps_;
  ItemCache* cache_ = nullptr;
  std::map<size_t, CachedStep> cached_steps_;
  // By step: whether this run leaves it out. Empty for none.
  std::vector<bool> is_skipped_;
  std::vector<double> step_seconds_;
  // Counted for the first output that is context.
  std::optional<int64_t> items_;
};

}  // namespace tensorops
