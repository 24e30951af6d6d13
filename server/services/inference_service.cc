#include <absl/strings/numbers.h>

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <utility>

#include "server/calls/registration.h"
#include "server/services/inference_regions.h"
#include "server/services/inference_tensors.h"
#include "server/services/pipeline_runs.h"
#include "server/services/services.h"
#include "wire/inference_types.h"

namespace tensorops::server {
namespace {

using inference::ModelInferRequest;
using inference::ModelMetadataResponse;
using wire::MessageWriter;

constexpr char kServerName[] = "tensorops";
constexpr char kPlatform[] = "tensorops_pipeline";
constexpr size_t kMostIdBytes = kKiB;

// Zero for the active one.
absl::StatusOr<int64_t> ParseModelVersion(const std::string& text) {
  int64_t version = 0;
  if (text.empty() || (absl::SimpleAtoi(text, &version) && version > 0)) return version;
  return Error(absl::StatusCode::kNotFound,
               "there is no version {}; a version is a number from 1, or empty for the active one",
               Quoted(text));
}

template <typename Request>
absl::StatusOr<FoundPipeline> FindModel(Call& call, const Request& request) {
  ASSIGN_OR_RETURN(const int64_t version, ParseModelVersion(request.version()));
  return FindPipeline(call, request.name(), version);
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
  const absl::StatusOr<int64_t> version = ParseModelVersion(request.version());
  inference::ModelReadyResponse response;
  response.set_ready(IsServing(call) && version.ok() &&
                     IsPipelineReady(call, request.name(), *version));
  reply.AddFields(response);
  return absl::OkStatus();
}

absl::Status HandleServerMetadata(Call& call, const inference::ServerMetadataRequest&,
                                  MessageWriter& reply) {
  inference::ServerMetadataResponse response;
  response.set_name(kServerName);
  response.set_version(TENSOROPS_VERSION);
  if (!call.backend().config.shared_memory_prefix.empty()) {
    response.add_extensions("system_shared_memory");
  }
  reply.AddFields(response);
  return absl::OkStatus();
}

absl::Status Describe(const std::string& name, const ValueSpec& spec,
                      ModelMetadataResponse::TensorMetadata& metadata) {
  if (!spec.dtype || !spec.shape) {
    return Error(absl::StatusCode::kFailedPrecondition,
                 "its dtype and shape cannot be inferred; give it a spec in the pipeline");
  }
  metadata.set_name(name);
  ASSIGN_OR_RETURN(*metadata.mutable_datatype(), wire::InferenceTypeName(*spec.dtype));
  metadata.mutable_shape()->Assign(spec.shape->begin(), spec.shape->end());
  return absl::OkStatus();
}

absl::Status HandleModelMetadata(Call& call, const inference::ModelMetadataRequest& request,
                                 MessageWriter& reply) {
  ASSIGN_OR_RETURN(const FoundPipeline model, FindModel(call, request));
  const Pipeline& pipeline = model.pipeline;
  ModelMetadataResponse response;
  response.set_name(request.name());
  ASSIGN_OR_RETURN(const std::vector<int64_t> versions, PipelineVersions(call, request.name()));
  for (const int64_t version : versions) response.add_versions(std::to_string(version));
  response.set_platform(kPlatform);
  for (const Pipeline::Input& input : pipeline.inputs()) {
    // The protocol cannot mark an input as optional.
    if (input.stored_step) continue;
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

// `raw` is the input's raw contents, if it has those.
absl::StatusOr<Tensor> ReadInput(Call& call, const ModelInferRequest::InferInputTensor& input,
                                 const std::string* raw) {
  wire::TensorDecoder& decoder = call.decoder();
  ASSIGN_OR_RETURN(const RegionPart part, FindRegionPart(call, input.parameters()));
  PrivateCopy contents;
  if (part.region != nullptr) {
    ASSIGN_OR_RETURN(contents, CopyFromRegion(part.bytes, decoder.budget()));
    RETURN_IF_ERROR(part.region->CheckIntact());
  } else if (raw != nullptr) {
    RETURN_IF_ERROR(decoder.budget().Count("raw_input_contents", raw->size()));
    contents = {*raw, decoder.message_owner()};
  } else {
    return DecodeInferInput(input, nullptr, decoder);
  }
  return DecodeInferInput(input, &contents, decoder);
}

// Ignoring this extension of Triton's would give an answer that was not asked for.
template <typename Message>
absl::Status RefuseClassification(const Message& tensor) {
  if (tensor.parameters().count(std::string("classification")) == 0) return absl::OkStatus();
  return Error(absl::StatusCode::kUnimplemented,
               "{} has the parameter classification, which is not supported",
               Quoted(tensor.name()));
}

absl::StatusOr<PipelineInputs> DecodeInputs(Call& call, const Pipeline& pipeline,
                                            const ModelInferRequest& request) {
  const auto is_sent = [](const auto& input) { return !NamesRegion(input.parameters()); };
  const auto sent = std::count_if(request.inputs().begin(), request.inputs().end(), is_sent);
  const bool raw = !request.raw_input_contents().empty();
  if (raw && request.raw_input_contents_size() != sent) {
    return InvalidArgument(
        "raw_input_contents has {} elements, but needs one for each of {} inputs that are not in "
        "shared memory",
        request.raw_input_contents_size(), sent);
  }
  PipelineInputs inputs(pipeline);
  int next_raw = 0;
  for (const auto& input : request.inputs()) {
    RETURN_IF_ERROR(RefuseClassification(input));
    absl::StatusOr<Tensor> tensor = ReadInput(
        call, input, raw && is_sent(input) ? &request.raw_input_contents(next_raw++) : nullptr);
    if (!tensor.ok()) return WithContext("input " + Quoted(input.name()), tensor.status());
    RETURN_IF_ERROR(inputs.Add(input.name(), *std::move(tensor)));
  }
  return inputs;
}

// The outputs that a request asks for, and where it wants them.
struct WantedOutputs final : OutputMemory {
  absl::Status Read(Call& call, const Pipeline& pipeline, const ModelInferRequest& request) {
    const std::span<const Pipeline::Output> outputs = pipeline.outputs();
    positions.resize(request.outputs().empty() ? outputs.size() : 0);
    std::iota(positions.begin(), positions.end(), 0);
    buffers.resize(outputs.size());
    for (const auto& asked : request.outputs()) {
      RETURN_IF_ERROR(RefuseClassification(asked));
      const auto output = std::find_if(outputs.begin(), outputs.end(),
                                       [&](const auto& one) { return one.name == asked.name(); });
      if (output == outputs.end()) {
        return InvalidArgument("the pipeline has no output {}", Quoted(asked.name()));
      }
      const auto position = static_cast<size_t>(output - outputs.begin());
      if (std::count(positions.begin(), positions.end(), position) != 0) {
        return InvalidArgument("output {} is asked for twice", Quoted(asked.name()));
      }
      positions.push_back(position);
      absl::StatusOr<RegionPart> buffer = FindRegionPart(call, asked.parameters());
      if (!buffer.ok()) return WithContext("output " + Quoted(asked.name()), buffer.status());
      buffers[position] = *std::move(buffer);
    }
    return absl::OkStatus();
  }

  std::shared_ptr<char> Allocate(size_t output, size_t bytes) override {
    const RegionPart& buffer = buffers[output];
    const auto address = reinterpret_cast<uintptr_t>(buffer.bytes.data());
    if (bytes > buffer.bytes.size() || address % alignof(std::max_align_t) != 0) return nullptr;
    return {buffer.region, buffer.bytes.data()};
  }

  // Among the pipeline's outputs.
  std::vector<size_t> positions;
  // One for each of the pipeline's outputs.
  std::vector<RegionPart> buffers;
};

bool WantsProfile(const ModelInferRequest& request) {
  const auto parameter = request.parameters().find("profile");
  return parameter != request.parameters().end() && parameter->second.bool_param();
}

absl::Status Infer(Call& call, const FoundPipeline& model, const ModelInferRequest& request,
                   MessageWriter& reply) {
  if (request.id().size() > kMostIdBytes) {
    return InvalidArgument("id has {} bytes, but at most {} are allowed", request.id().size(),
                           kMostIdBytes);
  }
  const Pipeline& pipeline = model.pipeline;
  WantedOutputs wanted;
  RETURN_IF_ERROR(wanted.Read(call, pipeline, request));
  ASSIGN_OR_RETURN(PipelineInputs inputs, DecodeInputs(call, pipeline, request));
  const auto encode = [&](const PipelineAnswer& answer) {
    inference::ModelInferResponse response;
    response.set_model_name(request.model_name());
    response.set_model_version(std::to_string(model.version));
    response.set_id(request.id());
    InferParameters& parameters = *response.mutable_parameters();
    if (!pipeline.head_digest().empty()) {
      parameters["head_digest"].set_string_param(pipeline.head_digest());
    }
    for (size_t i = 0; i < answer.maps.size(); ++i) {
      const uint64_t id = answer.maps[i]->id();
      parameters["map_id." + pipeline.map_names()[i]].set_uint64_param(id);
      parameters["map_id_string." + pipeline.map_names()[i]].set_string_param(std::to_string(id));
      if (answer.positions[i] == 0) continue;
      parameters["position." + pipeline.map_names()[i]].set_string_param(
          std::to_string(answer.positions[i]));
    }
    reply.AddFields(response);
    for (const size_t i : wanted.positions) {
      const std::string& name = pipeline.outputs()[i].name;
      const absl::Status encoded =
          EncodeInferOutput(name, answer.outputs[i], wanted.buffers[i], reply, call.reply_budget());
      if (!encoded.ok()) return WithContext("output " + Quoted(name), encoded);
    }
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(AnswerPipeline(call, model, inputs, encode, &wanted));
  if (const std::optional<Trace>& trace = call.trace(); trace && WantsProfile(request)) {
    std::string text;
    for (const auto& [name, seconds] : trace->Profile()) {
      text += fmt::format("{}{}={:.6f}", text.empty() ? "" : " ", name, seconds);
    }
    inference::ModelInferResponse fields;
    (*fields.mutable_parameters())["profile"].set_string_param(text);
    reply.AddFields(fields);
  }
  return absl::OkStatus();
}

// The most bytes that hold the input's strings, if it has any, without the raw contents.
size_t BytesOfStrings(Call& call, const ModelInferRequest::InferInputTensor& input) {
  if (NamesRegion(input.parameters())) return call.backend().config.max_message_bytes;
  size_t bytes = 0;
  for (const std::string& text : input.contents().bytes_contents()) bytes += text.size();
  return bytes;
}

absl::StatusOr<Work> DeclareInfer(Call& call, const ModelInferRequest& request, double limit) {
  ASSIGN_OR_RETURN(const int64_t version, ParseModelVersion(request.model_version()));
  ASSIGN_OR_RETURN(std::optional<DeclaredRun> run,
                   DeclaredRun::Begin(call, request.model_name(), version));
  if (!run) return Work::Unknown();
  int next_raw = 0;
  for (const auto& input : request.inputs()) {
    const ValueSpec spec = SpecOf(input);
    const bool raw =
        !NamesRegion(input.parameters()) && next_raw < request.raw_input_contents_size();
    const size_t bytes =
        raw ? request.raw_input_contents(next_raw++).size() : BytesOfStrings(call, input);
    run->AddInput(input.name(), spec, static_cast<double>(bytes) / MostElements(spec));
  }
  return run->Estimate(limit);
}

absl::Status HandleInfer(Call& call, const ModelInferRequest& request, MessageWriter& reply) {
  ASSIGN_OR_RETURN(const int64_t version, ParseModelVersion(request.model_version()));
  BeginTrace(call, WantsProfile(request), request.id());
  return WithNamedPipeline(call, request.model_name(), version, [&](const FoundPipeline& model) {
    return Infer(call, model, request, reply);
  });
}

}  // namespace

void AddInferenceService(Methods& methods) {
  ServiceBuilder service(methods, "inference.GRPCInferenceService");
  service.Unary("ServerLive", kOpenToAll, HandleLive);
  service.Unary("ServerReady", kOpenToAll, HandleReady);
  service.Unary("ServerMetadata", kStateless, HandleServerMetadata);
  service.Unary("ModelReady", kPipelineMetadata, HandleModelReady);
  service.Unary("ModelMetadata", kPipelineMetadata, HandleModelMetadata);
  service.Unary("ModelConfig", kPipelineMetadata, HandleModelConfig);
  service.Unary("ModelInfer", kPrediction, HandleInfer, DeclareInfer);
  AddRegionMethods(service);
}

}  // namespace tensorops::server
