#include "server/services/pipeline_runs.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <chrono>
#include <utility>

namespace tensorops::server {
namespace {

absl::Status BeginVersionReading(Call& call, std::string_view name, int64_t version) {
  if (call.reading() != nullptr) return absl::OkStatus();
  ASSIGN_OR_RETURN(const MapStore* store, call.backend().store());
  ASSIGN_OR_RETURN(call.reading(), call.backend().pipelines.ReadVersion(*store, name, version));
  return absl::OkStatus();
}

// For a reading that has its version. With `may_wait`, it waits for models that are loading.
absl::StatusOr<FoundPipeline> PipelineOfReading(Call& call, std::string_view name, bool may_wait) {
  const PipelineVersion& version = *call.reading()->version;
  ASSIGN_OR_RETURN(const NamedPipeline* const compiled,
                   call.backend().pipelines.Compile(name, *version.definition));
  if (version.maps.size() != compiled->pipeline.map_names().size()) {
    return Error(absl::StatusCode::kDataLoss, "the maps of pipeline {} do not fit its definition",
                 Quoted(name));
  }
  if (compiled->models != nullptr && !compiled->models->AllLoaded()) {
    ASSIGN_OR_RETURN(MapStore* const store, call.backend().store());
    PipelineModels& models = *compiled->models;
    models.Load(*store, name, version, LoadPurpose::kServe);
    // A local store's versions are loaded before they are served, and its reads must not block.
    RETURN_IF_ERROR(may_wait && store->remote() ? models.Await(call.context()) : models.Check());
  }
  return FoundPipeline{compiled->pipeline, version.number, compiled->metrics.get()};
}

absl::StatusOr<FoundPipeline> FindNamedPipeline(Call& call, std::string_view name, int64_t version,
                                                bool may_wait) {
  RETURN_IF_ERROR(BeginVersionReading(call, name, version));
  RETURN_IF_ERROR(call.reading()->AwaitVersion(call.context()));
  return PipelineOfReading(call, name, may_wait);
}

// Whether it is compiled, and its models are loaded.
bool IsPrepared(Call& call, std::string_view name, const PipelineDefinition& definition) {
  if (!definition.is_prepared()) return false;
  const NamedPipeline* const compiled =
      call.backend().pipelines.Compile(name, definition).value_or(nullptr);
  return compiled == nullptr || compiled->models == nullptr || compiled->models->AllLoaded();
}

// The first axis of the first output that has one.
std::optional<int64_t> CountRowsOf(std::span<const Tensor> outputs) {
  const auto output = std::ranges::find_if(outputs, &Tensor::rank);
  return output == outputs.end() ? std::nullopt : std::optional(output->shape()[0]);
}

// For a run that has no outputs. The values of a ragged input are usually more than its rows.
std::optional<int64_t> GuessRows(const Pipeline& pipeline, PipelineRun::Inputs inputs) {
  std::optional<int64_t> rows;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const std::optional<Tensor>& input = inputs[i];
    if (pipeline.inputs()[i].is_context || !input || input->rank() == 0) continue;
    rows = std::min(input->shape()[0], rows.value_or(INT64_MAX));
  }
  return rows;
}

double SecondsSince(std::chrono::steady_clock::time_point start) {
  return Seconds(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

absl::Status PipelineInputs::Add(std::string_view name, Tensor tensor) {
  const std::optional<size_t> index = pipeline_.FindInput(name);
  if (!index) return InvalidArgument("the pipeline has no input {}", Quoted(name));
  if (given_[*index]) return InvalidArgument("input {} is given twice", Quoted(name));
  const Shape& declared = pipeline_.inputs()[*index].spec.shape;
  if (tensor.rank() != declared.size()) {
    ASSIGN_OR_RETURN(tensor, tensor.Reshape(AsDeclared(tensor.shape(), declared)));
  }
  given_[*index] = std::move(tensor);
  return absl::OkStatus();
}

void PipelineInputs::PreferStored() {
  for (size_t i = 0; i < given_.size(); ++i) {
    if (pipeline_.inputs()[i].stored_step) given_[i].reset();
  }
}

absl::StatusOr<std::optional<DeclaredRun>> DeclaredRun::Begin(Call& call, std::string_view name,
                                                              int64_t version) {
  RETURN_IF_ERROR(BeginVersionReading(call, name, version));
  const MapReading& reading = *call.reading();
  if (!reading.in_memory()) return std::nullopt;
  if (!IsPrepared(call, name, *reading.version->definition)) {
    // Without a reading, a call to a remote store gets a thread that may wait.
    call.reading().reset();
    return std::nullopt;
  }
  ASSIGN_OR_RETURN(const FoundPipeline found, PipelineOfReading(call, name, /*may_wait=*/false));
  return DeclaredRun(found.pipeline, reading);
}

void DeclaredRun::AddInput(std::string_view name, ValueSpec spec, double string_bytes) {
  const std::optional<size_t> index = pipeline_->FindInput(name);
  if (!index || !spec.shape || inputs_[*index].shape) {
    has_other_inputs_ = true;
    return;
  }
  if (spec.dtype == DType::kString) string_bytes_ = std::max(string_bytes_, string_bytes);
  spec.shape = AsDeclared(*std::move(spec.shape), pipeline_->inputs()[*index].spec.shape);
  inputs_[*index] = std::move(spec);
}

Work DeclaredRun::Estimate(double limit) const {
  if (has_other_inputs_) return Work::Unknown();
  return pipeline_->EstimateWork(inputs_, string_bytes_, reading_->maps, limit);
}

absl::StatusOr<FoundPipeline> FindPipeline(Call& call, std::string_view name, int64_t version) {
  return FindNamedPipeline(call, name, version, /*may_wait=*/true);
}

absl::StatusOr<std::vector<int64_t>> PipelineVersions(Call& call, std::string_view name) {
  ASSIGN_OR_RETURN(const MapStore* store, call.backend().store());
  ASSIGN_OR_RETURN(const auto records, call.backend().pipelines.List(call.context(), *store, name));
  ASSIGN_OR_RETURN(const PipelineRecord* const record, FindPipelineRecord(*records, name));
  std::vector<int64_t> numbers;
  numbers.reserve(record->versions.size());
  for (const PipelineVersion& version : record->versions) numbers.push_back(version.number);
  return numbers;
}

bool IsPipelineReady(Call& call, std::string_view name, int64_t version) {
  const absl::StatusOr<FoundPipeline> found =
      FindNamedPipeline(call, name, version, /*may_wait=*/false);
  if (!found.ok()) return false;
  const auto maps = OpenMaps(call, found->pipeline);
  return maps.ok() && found->pipeline.InferOutputs(*maps).ok();
}

absl::StatusOr<Pipeline::Maps> OpenMaps(Call& call, const Pipeline& pipeline) {
  const MapReading& reading = *call.reading();
  RETURN_IF_ERROR(call.ReadWhole([&] { return pipeline.RequireMaps(reading.maps); }));
  return Pipeline::Maps(reading.maps);
}

void BeginTrace(Call& call, bool wants_profile, std::string_view request_id,
                std::string_view traceparent) {
  constexpr size_t kMostKept = kKiB;
  if (!wants_profile && call.backend().config.slow_call_threshold.count() == 0) return;
  call.trace() = {.request_id = std::string(request_id.substr(0, kMostKept)),
                  .traceparent = std::string(traceparent.substr(0, kMostKept))};
}

absl::Status AnswerPipeline(Call& call, const FoundPipeline& found, const PipelineInputs& inputs,
                            absl::FunctionRef<absl::Status(const PipelineAnswer&)> encode,
                            OutputMemory* memory) {
  const Pipeline& pipeline = found.pipeline;
  PipelineRun run(pipeline, call.context(), inputs.tensors(), memory);
  run.UseCache(call.backend().item_cache);
  std::optional<Trace>& trace = call.trace();
  if (trace) {
    trace->wait_seconds = SecondsSince(call.arrival());
    trace->rows = GuessRows(pipeline, inputs.tensors());
    run.TimeSteps();
  }
  // Also after a failure: a call that has run out of time is the slowest kind.
  const absl::Cleanup note_steps = [&] {
    if (!trace) return;
    for (const auto& [name, seconds] : run.step_seconds())
      trace->steps.push_back({std::string(name), seconds});
  };
  RETURN_IF_ERROR(run.Start());

  const MapReading& reading = *call.reading();
  const auto attempt = [&]() -> absl::StatusOr<std::vector<Tensor>> {
    RETURN_IF_ERROR(call.ReadWhole([&] {
      return run.RunLookups(reading.maps,
                            reading.in_memory() ? nullptr : call.backend().remote_steps());
    }));
    return run.Finish();
  };
  const Call::Charges charges = call.charges();
  absl::StatusOr<std::vector<Tensor>> finished = attempt();
  if (!finished.ok() && run.StopUsingCache()) {
    call.RollBackTo(charges);
    finished = attempt();
  }
  const std::vector<LookupCounts> counts = run.counts();
  for (size_t i = 0; i < counts.size(); ++i) {
    call.backend().map_counters.Add(
        reading.version != nullptr ? reading.version->maps[i].name : pipeline.map_names()[i],
        counts[i]);
  }
  ASSIGN_OR_RETURN(std::vector<Tensor> outputs, std::move(finished));
  if (const std::optional<int64_t> rows = CountRowsOf(outputs)) {
    if (found.metrics != nullptr) found.metrics->rows.Observe(static_cast<double>(*rows));
    if (trace) trace->rows = rows;
  }
  if (!trace) return encode({reading.maps, reading.positions, std::move(outputs)});
  const auto start = std::chrono::steady_clock::now();
  absl::Status encoded = encode({reading.maps, reading.positions, std::move(outputs)});
  trace->encoding_seconds = SecondsSince(start);
  return encoded;
}

absl::Status WithNamedPipeline(Call& call, std::string_view name, int64_t version,
                               absl::FunctionRef<absl::Status(const FoundPipeline&)> serve) {
  ASSIGN_OR_RETURN(const FoundPipeline found, FindPipeline(call, name, version));
  if (std::optional<Trace>& trace = call.trace()) {
    trace->pipeline = name;
    trace->version = found.version;
  }
  const auto start = std::chrono::steady_clock::now();
  absl::Status status = serve(found);
  found.metrics->Record(found.version, status.code(), SecondsSince(start));
  return status;
}

}  // namespace tensorops::server
