#include <utility>

#include "server/calls/registration.h"
#include "server/pipelines/compile.h"
#include "server/pipelines/named_pipeline.h"
#include "server/services/pipeline_runs.h"
#include "server/services/services.h"

namespace tensorops::server {
namespace {

using wire::MessageWriter;

absl::Status Run(Call& call, const Pipeline& pipeline, const v1::RunPipelineRequest& request,
                 MessageWriter& reply) {
  PipelineInputs inputs(pipeline);
  for (const auto& [name, message] : request.inputs()) {
    ASSIGN_OR_RETURN(Tensor tensor, call.decoder().Decode("input " + Quoted(name), message));
    RETURN_IF_ERROR(inputs.Add(name, std::move(tensor)));
  }
  return AnswerPipeline(call, pipeline, std::move(inputs), [&](const PipelineAnswer& answer) {
    using Response = v1::RunPipelineResponse;
    Response response;
    for (size_t i = 0; i < answer.maps.size(); ++i) {
      (*response.mutable_map_ids())[pipeline.map_names()[i]] = answer.maps[i]->id();
    }
    reply.AddFields(response);
    for (size_t i = 0; i < answer.outputs.size(); ++i) {
      RETURN_IF_ERROR(reply.AddTensorEntry(Response::kOutputsFieldNumber,
                                           pipeline.outputs()[i].name, answer.outputs[i],
                                           call.encoding(), call.reply_budget()));
    }
    return absl::OkStatus();
  });
}

absl::Status HandleRun(Call& call, const v1::RunPipelineRequest& request, MessageWriter& reply) {
  if (request.has_pipeline()) {
    ASSIGN_OR_RETURN(const Pipeline pipeline, CompilePipeline(request.pipeline(), call.decoder()));
    return Run(call, pipeline, request, reply);
  }
  if (request.pipeline_name().empty()) {
    return InvalidArgument("got neither pipeline_name nor pipeline, but one is needed");
  }
  return WithNamedPipeline(call, request.pipeline_name(), [&](const Pipeline& pipeline) {
    return Run(call, pipeline, request, reply);
  });
}

absl::Status HandleListPipelines(Call& call, const v1::ListPipelinesRequest& request,
                                 MessageWriter& reply) {
  const std::shared_ptr<const PipelineDirectory::Set> set = call.backend().pipelines.All();
  for (const auto& [name, named] : *set) {
    if (!request.pipeline_name().empty() && name != request.pipeline_name()) continue;
    // It is copied once on its way into the reply.
    RETURN_IF_ERROR(call.reply_budget().Charge("the reply", 2, named->message->ByteSizeLong()));
    v1::PipelineInfo info;
    info.set_name(name);
    MessageWriter entry(info);
    entry.AddMessage(v1::PipelineInfo::kPipelineFieldNumber, MessageWriter(*named->message));
    reply.AddMessage(v1::ListPipelinesResponse::kPipelinesFieldNumber, std::move(entry));
  }
  return absl::OkStatus();
}

}  // namespace

void AddPipelineService(Methods& methods) {
  ServiceBuilder service(methods, "tensorops.v1.PipelineService");
  service.Unary("RunPipeline", kSmallRead, HandleRun);
  service.Unary("ListPipelines", kStateless, HandleListPipelines);
}

}  // namespace tensorops::server
