#include <algorithm>
#include <numeric>
#include <utility>

#include "server/calls/registration.h"
#include "server/pipelines/named_pipeline.h"
#include "server/services/inference_tensors.h"
#include "server/services/pipeline_runs.h"
#include "server/services/services.h"

namespace tensorops::server {
namespace {

using inference::ModelInferRequest;
using inference::ModelMetadataResponse;
using wire::MessageWriter;

constexpr char kServerName[] = "tensorops";
constexpr char kPlatform[] = "tensorops_pipeline";
// A reload changes a pipeline in place, so each has this one.
constexpr char kModelVersion[] = "1";
constexpr size_t kMostIdBytes = kKiB;

absl::Status CheckVersion(std::string_view version) {
  if (version.empty() || version == kModelVersion) return absl::OkStatus();
  return Error(absl::StatusCode::kNotFound, "there is no version {}; a model has only version {}",
               Quoted(version), kModelVersion);
}

template <typename Request>
absl::StatusOr<std::shared_ptr<const NamedPipeline>> FindModel(Call& call, const Request& request) {
  RETURN_IF_ERROR(CheckVersion(request.version()));
  return call.backend().pipelines.Find(request.name());
}

bool IsServing(Call& call) { return call.backend().phase == Backend::Phase::kServing; }

absl::Status HandleLive(Call&, const inference::ServerLiveRequest&, MessageWriter& reply) {
  inference::ServerLiveResponse response;
  response.set_live(true);
  reply.AddFields(response);
  return absl::OkStatus();
}

absl::Status HandleReady(Call& call, const inference::ServerReadyRequest&, MessageWriter& reply) {
  inference::ServerReadyResponse response;
  response.set_ready(IsServing(call));
  reply.AddFields(response);
  return absl::OkStatus();
}

absl::Status HandleModelReady(Call& call, const inference::ModelReadyRequest& request,
                              MessageWriter& reply) {
  const auto model = FindModel(call, request);
  inference::ModelReadyResponse response;
  if (IsServing(call) && model.ok()) {
    const auto maps = OpenMaps(call, (*model)->pipeline);
    response.set_ready(maps.ok() && (*model)->pipeline.InferOutputs(*maps).ok());
  }
  reply.AddFields(response);
  return absl::OkStatus();
}

absl::Status HandleServerMetadata(Call&, const inference::ServerMetadataRequest&,
                                  MessageWriter& reply) {
  inference::ServerMetadataResponse response;
  response.set_name(kServerName);
  response.set_version(TENSOROPS_VERSION);
  reply.AddFields(response);
  return absl::OkStatus();
}

absl::Status Describe(const std::string& name, const ValueSpec& spec,
                      ModelMetadataResponse::TensorMetadata& metadata) {
  if (!spec.dtype || !spec.shape) {
    return Error(absl::StatusCode::kFailedPrecondition,
                 "its dtype and shape cannot be inferred; give it a spec in the pipeline's file");
  }
  metadata.set_name(name);
  ASSIGN_OR_RETURN(*metadata.mutable_datatype(), InferenceTypeName(*spec.dtype));
  metadata.mutable_shape()->Assign(spec.shape->begin(), spec.shape->end());
  return absl::OkStatus();
}

absl::Status HandleModelMetadata(Call& call, const inference::ModelMetadataRequest& request,
                                 MessageWriter& reply) {
  ASSIGN_OR_RETURN(const auto model, FindModel(call, request));
  const Pipeline& pipeline = model->pipeline;
  ModelMetadataResponse response;
  response.set_name(request.name());
  response.add_versions(kModelVersion);
  response.set_platform(kPlatform);
  for (const Pipeline::Input& input : pipeline.inputs()) {
    RETURN_IF_ERROR(
        WithContext("input " + Quoted(input.name),
                    Describe(input.name, ValueSpec::Of(input.spec), *response.add_inputs())));
  }
  // An absent map matters only if an output's type depends on it.
  const auto maps = OpenMaps(call, pipeline);
  ASSIGN_OR_RETURN(const std::vector<ValueSpec> specs,
                   pipeline.InferOutputs(maps.ok() ? *maps : Pipeline::Maps()));
  for (size_t i = 0; i < specs.size(); ++i) {
    const std::string& name = pipeline.outputs()[i].name;
    const absl::Status described = Describe(name, specs[i], *response.add_outputs());
    if (described.ok()) continue;
    return maps.ok() ? WithContext("output " + Quoted(name), described) : maps.status();
  }
  reply.AddFields(response);
  return absl::OkStatus();
}

absl::Status HandleModelConfig(Call& call, const inference::ModelConfigRequest& request,
                               MessageWriter& reply) {
  RETURN_IF_ERROR(FindModel(call, request).status());
  inference::ModelConfigResponse response;
  response.mutable_config()->set_name(request.name());
  response.mutable_config()->set_platform(kPlatform);
  reply.AddFields(response);
  return absl::OkStatus();
}

// These are Triton's extensions, and ignoring them would give an answer that was not asked for.
template <typename Message>
absl::Status RefuseExtensions(const Message& tensor) {
  for (const std::string parameter : {"classification", "shared_memory_region"}) {
    if (tensor.parameters().count(parameter) != 0) {
      return Error(absl::StatusCode::kUnimplemented,
                   "{} has the parameter {}, which is not supported", Quoted(tensor.name()),
                   parameter);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<PipelineInputs> DecodeInputs(Call& call, const Pipeline& pipeline,
                                            const ModelInferRequest& request) {
  const bool raw = !request.raw_input_contents().empty();
  for (const auto& input : request.inputs()) RETURN_IF_ERROR(RefuseExtensions(input));
  if (raw && request.raw_input_contents_size() != request.inputs_size()) {
    return InvalidArgument(
        "raw_input_contents has {} elements, but needs one for each of {} inputs",
        request.raw_input_contents_size(), request.inputs_size());
  }
  PipelineInputs inputs(pipeline);
  for (int i = 0; i < request.inputs_size(); ++i) {
    const std::string& name = request.inputs(i).name();
    absl::StatusOr<Tensor> tensor = DecodeInferInput(
        request.inputs(i), raw ? &request.raw_input_contents(i) : nullptr, call.decoder());
    if (!tensor.ok()) return WithContext("input " + Quoted(name), tensor.status());
    RETURN_IF_ERROR(inputs.Add(name, *std::move(tensor)));
  }
  return inputs;
}

// As positions among the pipeline's outputs.
absl::StatusOr<std::vector<size_t>> WantedOutputs(const Pipeline& pipeline,
                                                  const ModelInferRequest& request) {
  const std::span<const Pipeline::Output> outputs = pipeline.outputs();
  std::vector<size_t> wanted(request.outputs().empty() ? outputs.size() : 0);
  std::iota(wanted.begin(), wanted.end(), 0);
  for (const auto& asked : request.outputs()) {
    RETURN_IF_ERROR(RefuseExtensions(asked));
    const auto output = std::find_if(outputs.begin(), outputs.end(),
                                     [&](const auto& one) { return one.name == asked.name(); });
    if (output == outputs.end()) {
      return InvalidArgument("the pipeline has no output {}", Quoted(asked.name()));
    }
    const auto position = static_cast<size_t>(output - outputs.begin());
    if (std::count(wanted.begin(), wanted.end(), position) != 0) {
      return InvalidArgument("output {} is asked for twice", Quoted(asked.name()));
    }
    wanted.push_back(position);
  }
  return wanted;
}

absl::Status Infer(Call& call, const Pipeline& pipeline, const ModelInferRequest& request,
                   MessageWriter& reply) {
  if (request.id().size() > kMostIdBytes) {
    return InvalidArgument("id has {} bytes, but at most {} are allowed", request.id().size(),
                           kMostIdBytes);
  }
  ASSIGN_OR_RETURN(PipelineInputs inputs, DecodeInputs(call, pipeline, request));
  ASSIGN_OR_RETURN(const std::vector<size_t> wanted, WantedOutputs(pipeline, request));
  return AnswerPipeline(call, pipeline, std::move(inputs), [&](const PipelineAnswer& answer) {
    inference::ModelInferResponse response;
    response.set_model_name(request.model_name());
    response.set_model_version(kModelVersion);
    response.set_id(request.id());
    for (size_t i = 0; i < answer.maps.size(); ++i) {
      (*response.mutable_parameters())["map_id." + pipeline.map_names()[i]].set_uint64_param(
          answer.maps[i]->id());
    }
    reply.AddFields(response);
    for (const size_t i : wanted) {
      const std::string& name = pipeline.outputs()[i].name;
      const absl::Status encoded =
          EncodeInferOutput(name, answer.outputs[i], reply, call.reply_budget());
      if (!encoded.ok()) return WithContext("output " + Quoted(name), encoded);
    }
    return absl::OkStatus();
  });
}

absl::Status HandleInfer(Call& call, const ModelInferRequest& request, MessageWriter& reply) {
  RETURN_IF_ERROR(CheckVersion(request.model_version()));
  return WithNamedPipeline(call, request.model_name(), [&](const Pipeline& pipeline) {
    return Infer(call, pipeline, request, reply);
  });
}

}  // namespace

void AddInferenceService(Methods& methods) {
  ServiceBuilder service(methods, "inference.GRPCInferenceService");
  service.Unary("ServerLive", kOpenToAll, HandleLive);
  service.Unary("ServerReady", kOpenToAll, HandleReady);
  service.Unary("ServerMetadata", kStateless, HandleServerMetadata);
  service.Unary("ModelReady", kLargeRead, HandleModelReady);
  service.Unary("ModelMetadata", kLargeRead, HandleModelMetadata);
  service.Unary("ModelConfig", kStateless, HandleModelConfig);
  service.Unary("ModelInfer", kSmallRead, HandleInfer);
}

}  // namespace tensorops::server
