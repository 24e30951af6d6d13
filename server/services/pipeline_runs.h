#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "core/pipeline/pipeline.h"
#include "core/pipeline/pipeline_run.h"
#include "server/calls/call.h"
#include "server/pipelines/named_pipeline.h"

// What PipelineService and the Open Inference Protocol share. Inputs and outputs go by their
// external names throughout.
namespace tensorops::server {

// Puts a request's inputs in the pipeline's order, and gives each the shape AsDeclared.
class PipelineInputs {
 public:
  explicit PipelineInputs(const Pipeline& pipeline)
      : pipeline_(pipeline), given_(pipeline.inputs().size()) {}

  // INVALID_ARGUMENT if the pipeline has no such input, or it was given before.
  absl::Status Add(std::string_view name, Tensor tensor);
  // Has the stored ones read from their tables, even if they were given.
  void PreferStored();
  PipelineRun::Inputs tensors() const { return given_; }

 private:
  const Pipeline& pipeline_;
  std::vector<std::optional<Tensor>> given_;
};

// For a handler's DeclareWork: a run of a named pipeline, of which only the inputs' shapes are
// known.
class DeclaredRun {
 public:
  // Begins the call's reading. None if finding, compiling or loading the version would take a wait.
  static absl::StatusOr<std::optional<DeclaredRun>> Begin(Call& call, std::string_view name,
                                                          int64_t version);

  // `string_bytes` is the most that the input's strings average, if it has any.
  void AddInput(std::string_view name, ValueSpec spec, double string_bytes);
  // Unknown if the inputs are not the pipeline's.
  Work Estimate(double limit) const;

 private:
  DeclaredRun(const Pipeline& pipeline, const MapReading& reading)
      : pipeline_(&pipeline), reading_(&reading), inputs_(pipeline.inputs().size()) {}

  const Pipeline* pipeline_;
  const MapReading* reading_;
  std::vector<ValueSpec> inputs_;
  double string_bytes_ = 0;
  bool has_other_inputs_ = false;
};

// One version of a pipeline. The call's reading has its maps, and keeps a named one alive.
struct FoundPipeline {
  const Pipeline& pipeline;
  // These two are only for one that has a name.
  int64_t version = 0;
  PipelineMetrics* metrics = nullptr;
};

struct PipelineAnswer {
  // These two are in the order of the pipeline's map names.
  Pipeline::Maps maps;
  std::span<const uint64_t> positions;
  // In the order of the pipeline's outputs.
  std::vector<Tensor> outputs;
};

// The rest may wait for a remote store.

// From --pipelines or the store. A `version` of zero is the active one. NOT_FOUND if there is none.
// Its models are loaded.
absl::StatusOr<FoundPipeline> FindPipeline(Call& call, std::string_view name, int64_t version);
// Ascending. NOT_FOUND if there are none.
absl::StatusOr<std::vector<int64_t>> PipelineVersions(Call& call, std::string_view name);
// Whether the version exists, its models are loaded, and its maps are there and suit it.
bool IsPipelineReady(Call& call, std::string_view name, int64_t version);

// The maps of the call's reading, for a call that only describes them. MAP_ABSENT if one is
// missing.
absl::StatusOr<Pipeline::Maps> OpenMaps(Call& call, const Pipeline& pipeline);

// Has AnswerPipeline and WithNamedPipeline fill in the call's trace, if the caller wants its
// profile or slow calls are logged.
void BeginTrace(Call& call, bool wants_profile, std::string_view request_id,
                std::string_view traceparent = {});

// Runs the pipeline so that its lookups see each write whole, and has `encode` write the reply.
absl::Status AnswerPipeline(Call& call, const FoundPipeline& found, const PipelineInputs& inputs,
                            absl::FunctionRef<absl::Status(const PipelineAnswer&)> encode,
                            OutputMemory* memory = nullptr);

// Finds the named pipeline for `serve`, and records the outcome in its metrics.
absl::Status WithNamedPipeline(Call& call, std::string_view name, int64_t version,
                               absl::FunctionRef<absl::Status(const FoundPipeline&)> serve);

}  // namespace tensorops::server
