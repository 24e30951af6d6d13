#pragma once

#include <absl/status/statusor.h>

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
  // In the pipeline's order. Only a stored one may be absent.
  using Inputs = std::span<const std::optional<Tensor>>;

  // Some outputs may be made in `memory`, unless that is null. All four must outlive the run.
  PipelineRun(const Pipeline& pipeline, OpContext& context, Inputs inputs,
              OutputMemory* memory = nullptr)
      : pipeline_(pipeline), context_(context), inputs_(inputs), memory_(memory) {}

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
  void OfferOutputMemory();
  absl::Status RunStages(bool leading_to_lookups, const OpContext& step_threads);
  absl::Status RunStep(size_t index);
  absl::Status RunUntimedStep(size_t index);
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
  std::vector<double> step_seconds_;
  // Counted for the first output that is context.
  std::optional<int64_t> items_;
};

}  // namespace tensorops
