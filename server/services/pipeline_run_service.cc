#include <optional>
#include <utility>

#include "core/tensor/shape.h"
#include "server/calls/registration.h"
#include "server/ops/op.h"
#include "server/pipelines/compile.h"
#include "server/services/pipeline_runs.h"
#include "server/services/services.h"
#include "server/shared_memory/output_area.h"
#include "wire/shared_tensors.h"

namespace tensorops::server {
namespace {

using wire::MessageWriter;

// `input_area` is the part of the region that inputs may lie in.
absl::StatusOr<Tensor> ReadSharedInput(const v1::SharedTensor& input,
                                       std::span<const char> input_area, Budget& budget) {
  ASSIGN_OR_RETURN(const DType dtype, wire::DecodeDType("dtype", input.dtype()));
  if (dtype == DType::kString) return InvalidArgument("DT_STRING cannot be in shared memory");
  ASSIGN_OR_RETURN(Shape shape, wire::DecodeSizes(input.shape()));
  ASSIGN_OR_RETURN(const size_t size, CountElements(shape));
  if (input.offset() > input_area.size() ||
      size > (input_area.size() - input.offset()) / ElementBytes(dtype)) {
    return InvalidArgument("{} at the offset {} reaches past outputs_offset, which is {}",
                           TypeText(dtype, shape), input.offset(), input_area.size());
  }
  ASSIGN_OR_RETURN(
      const PrivateCopy copy,
      CopyFromRegion(input_area.subspan(input.offset(), size * ElementBytes(dtype)), budget));
  return Tensor::FromBytes(dtype, std::move(shape), copy.bytes, copy.owner);
}

absl::StatusOr<std::shared_ptr<Region>> ReadSharedInputs(Call& call, const v1::SharedInputs& shared,
                                                         PipelineInputs& inputs) {
  ASSIGN_OR_RETURN(const Regions::Owned regions, call.regions());
  ASSIGN_OR_RETURN(std::shared_ptr<Region> region, regions.Find(shared.region()));
  const absl::StatusOr<std::span<char>> input_area = region->Part(0, shared.outputs_offset());
  if (!input_area.ok()) return WithContext("outputs_offset", input_area.status());
  for (const v1::SharedTensor& input : shared.inputs()) {
    absl::StatusOr<Tensor> tensor = ReadSharedInput(input, *input_area, call.decoder().budget());
    if (!tensor.ok()) return WithContext("input " + Quoted(input.name()), tensor.status());
    RETURN_IF_ERROR(inputs.Add(input.name(), *std::move(tensor)));
  }
  RETURN_IF_ERROR(region->CheckIntact());
  return region;
}

// Field by field and in a fixed order, which is quicker than protobuf's maps, and lets a client see
// that all but the tensors' contents is as it was in the last reply.
absl::Status WriteRunReply(Call& call, const FoundPipeline& found, const PipelineAnswer& answer,
                           OutputArea* area, MessageWriter& reply) {
  using Response = v1::RunPipelineResponse;
  const Pipeline& pipeline = found.pipeline;
  if (found.version != 0) {
    reply.AddNumber(Response::kVersionFieldNumber, static_cast<uint64_t>(found.version));
  }
  if (!pipeline.head_digest().empty()) {
    reply.AddText(Response::kHeadDigestFieldNumber, pipeline.head_digest());
  }
  for (size_t i = 0; i < answer.maps.size(); ++i) {
    reply.AddNumberEntry(Response::kMapIdsFieldNumber, pipeline.map_names()[i],
                         answer.maps[i]->id());
    if (answer.positions[i] == 0) continue;
    reply.AddNumberEntry(Response::kPositionsFieldNumber, pipeline.map_names()[i],
                         answer.positions[i]);
  }
  for (size_t i = 0; i < answer.outputs.size(); ++i) {
    const std::string& name = pipeline.outputs()[i].name;
    const Tensor& output = answer.outputs[i];
    if (const auto offset = area != nullptr ? area->Store(i, output) : std::nullopt) {
      reply.AddMessage(Response::kSharedOutputsFieldNumber,
                       wire::DescribeShared(name, output, *offset));
    } else {
      RETURN_IF_ERROR(reply.AddTensorEntry(Response::kOutputsFieldNumber, name, output,
                                           call.encoding(), call.reply_budget()));
    }
  }
  if (area != nullptr) area->Remember(answer.outputs);
  return absl::OkStatus();
}

absl::Status Run(Call& call, const FoundPipeline& found, const v1::RunPipelineRequest& request,
                 MessageWriter& reply) {
  PipelineInputs inputs(found.pipeline);
  std::shared_ptr<Region> region;
  std::optional<OutputArea> shared_area;
  if (request.has_shared()) {
    ASSIGN_OR_RETURN(region, ReadSharedInputs(call, request.shared(), inputs));
    shared_area.emplace(region, request.shared().outputs_offset(), found.pipeline.outputs().size());
  }
  std::string field;
  for (const auto& [name, message] : request.inputs()) {
    field.assign("input ").append(Quoted(name));
    ASSIGN_OR_RETURN(Tensor tensor, call.decoder().Decode(field, message));
    RETURN_IF_ERROR(inputs.Add(name, std::move(tensor)));
  }
  if (request.prefer_stored()) inputs.PreferStored();
  OutputArea* const area = shared_area ? &*shared_area : nullptr;
  const auto encode = [&](const PipelineAnswer& answer) {
    RETURN_IF_ERROR(WriteRunReply(call, found, answer, area, reply));
    return region != nullptr ? region->CheckIntact() : absl::OkStatus();
  };
  RETURN_IF_ERROR(AnswerPipeline(call, found, inputs, encode, area));
  if (const std::optional<Trace>& trace = call.trace(); trace && request.profile()) {
    v1::RunPipelineResponse fields;
    for (const Trace::Timing& timing : trace->Profile()) {
      v1::RunPipelineResponse::Timing& added = *fields.add_profile();
      added.set_name(timing.name);
      added.set_seconds(timing.seconds);
    }
    reply.AddFields(fields);
  }
  return absl::OkStatus();
}

absl::StatusOr<Work> DeclareRun(Call& call, const v1::RunPipelineRequest& request, double limit) {
  // A pipeline that comes with its request has to be compiled, so only its maps are known.
  if (request.has_pipeline()) RETURN_IF_ERROR(call.BeginReading(MapNamesOf(request.pipeline())));
  if (request.has_pipeline() || request.pipeline_name().empty()) return Work::Unknown();
  ASSIGN_OR_RETURN(std::optional<DeclaredRun> run,
                   DeclaredRun::Begin(call, request.pipeline_name(), request.version()));
  if (!run) return Work::Unknown();
  for (const v1::SharedTensor& input : request.shared().inputs()) {
    run->AddInput(
        input.name(),
        {DTypeFromNumber(input.dtype()), Shape(input.shape().begin(), input.shape().end())}, 0);
  }
  for (const auto& [name, message] : request.inputs()) {
    run->AddInput(name, SpecOf(message), MeanStringBytes(message));
  }
  return run->Estimate(limit);
}

absl::Status HandleRun(Call& call, const v1::RunPipelineRequest& request, MessageWriter& reply) {
  BeginTrace(call, request.profile(), request.request_id(), request.traceparent());
  if (request.has_pipeline()) {
    if (call.role() < Role::kReadOnly) {
      return absl::PermissionDeniedError(
          "the role predict may run only named pipelines; one of your own needs read-only");
    }
    if (request.version() != 0) return InvalidArgument("version needs a pipeline_name");
    ASSIGN_OR_RETURN(const Pipeline pipeline, CompilePipeline(request.pipeline(), call.decoder()));
    if (call.reading() == nullptr) {
      RETURN_IF_ERROR(call.BeginReading(MapNamesOf(request.pipeline())));
    }
    return Run(call, {pipeline}, request, reply);
  }
  if (request.pipeline_name().empty()) {
    return InvalidArgument("got neither pipeline_name nor pipeline, but one is needed");
  }
  return WithNamedPipeline(
      call, request.pipeline_name(), request.version(),
      [&](const FoundPipeline& found) { return Run(call, found, request, reply); });
}

}  // namespace

void AddPipelineRuns(Methods& methods) {
  ServiceBuilder(methods, kPipelineService)
      .Unary("RunPipeline", kPrediction, HandleRun, DeclareRun);
}

}  // namespace tensorops::server
