#include "server/services/pipeline_runs.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "server/pipelines/named_pipeline.h"

namespace tensorops::server {

absl::Status PipelineInputs::Add(std::string_view name, Tensor tensor) {
  const auto input = std::find_if(declared_.begin(), declared_.end(),
                                  [&](const Pipeline::Input& one) { return one.name == name; });
  if (input == declared_.end())
    return InvalidArgument("the pipeline has no input {}", Quoted(name));
  std::optional<Tensor>& place = given_[static_cast<size_t>(input - declared_.begin())];
  if (place) return InvalidArgument("input {} is given twice", Quoted(name));
  place = std::move(tensor);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Tensor>> PipelineInputs::Finish() && {
  std::vector<Tensor> inputs;
  inputs.reserve(given_.size());
  for (std::optional<Tensor>& given : given_) {
    if (!given)
      return InvalidArgument("input {} is missing", Quoted(declared_[inputs.size()].name));
    inputs.push_back(*std::move(given));
  }
  return inputs;
}

absl::StatusOr<std::vector<std::shared_ptr<Map>>> OpenMaps(Call& call, const Pipeline& pipeline) {
  ASSIGN_OR_RETURN(const MapStore* store, call.backend().store());
  return pipeline.OpenMaps(call.context(), *store);
}

absl::Status AnswerPipeline(Call& call, const Pipeline& pipeline, PipelineInputs inputs,
                            absl::FunctionRef<absl::Status(const PipelineAnswer&)> encode) {
  ASSIGN_OR_RETURN(const std::vector<Tensor> tensors, std::move(inputs).Finish());
  PipelineAnswer answer;
  ASSIGN_OR_RETURN(answer.maps, OpenMaps(call, pipeline));
  std::vector<LookupCounts> counts(answer.maps.size());
  const auto run = [&] {
    ASSIGN_OR_RETURN(answer.outputs, pipeline.Run(call.context(), tensors, answer.maps, counts,
                                                  call.backend().remote_steps()));
    return encode(answer);
  };
  absl::Status status = run();
  for (size_t i = 0; i < counts.size(); ++i) call.CountLookups(pipeline.map_names()[i], counts[i]);
  return status;
}

absl::Status WithNamedPipeline(Call& call, std::string_view name,
                               absl::FunctionRef<absl::Status(const Pipeline&)> serve) {
  ASSIGN_OR_RETURN(const auto named, call.backend().pipelines.Find(name));
  const auto start = std::chrono::steady_clock::now();
  absl::Status status = serve(named->pipeline);
  if (!call.will_run_again()) {
    named->metrics->seconds.Observe(Seconds(std::chrono::steady_clock::now() - start).count());
    ++named->metrics->runs_by_code[static_cast<size_t>(status.code())];
  }
  return status;
}

}  // namespace tensorops::server
