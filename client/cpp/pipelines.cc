#include "client/cpp/pipelines.h"

#include <absl/strings/str_join.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/text_format.h>
#include <google/protobuf/util/json_util.h>
#include <google/protobuf/util/type_resolver_util.h>

#include <algorithm>
#include <utility>

#include "client/cpp/shared_memory.h"
#include "core/base/mutex.h"
#include "core/base/status.h"
#include "core/tensor/convert.h"
#include "tensorops/v1/pipeline.pb.h"
#include "wire/entry_messages.h"
#include "wire/map_messages.h"
#include "wire/pipeline_text.h"
#include "wire/tensor_decoder.h"

namespace tensorops {
namespace client_internal {

using Specs = ByName<TensorSpec>;

static const std::string& ExternalName(const v1::Pipeline& message, const std::string& name) {
  const auto external = message.external_names().find(name);
  return external == message.external_names().end() ? name : external->second;
}

class PipelineDefinition {
 public:
  static absl::StatusOr<PipelineSpec> Wrap(v1::Pipeline message) {
    auto definition = std::make_shared<PipelineDefinition>();
    for (const auto& [name, spec] : message.inputs()) {
      ASSIGN_OR_RETURN(definition->inputs[ExternalName(message, name)],
                       wire::DecodeTensorSpec(fmt::format("inputs[{}].dtype", Quoted(name)), spec));
    }
    for (const auto& [name, output] : message.outputs()) {
      definition->output_names.push_back(ExternalName(message, name));
    }
    std::sort(definition->output_names.begin(), definition->output_names.end());
    definition->encoded.AddFields(message);
    definition->message = std::move(message);
    return PipelineSpec(std::move(definition));
  }

  static const PipelineDefinition& Of(const PipelineSpec& pipeline) {
    return *pipeline.definition_;
  }

  v1::Pipeline message;
  wire::MessageWriter encoded;
  Specs inputs;
  std::vector<std::string> output_names;
};

// The inputs of the servers' pipelines, as they were last listed. Thread-safe.
class DeclaredInputs {
 public:
  // Null if there was no such pipeline. Version 0 is whichever was active.
  std::shared_ptr<const Specs> Find(const std::string& name, int64_t version) {
    const Lock lock(mutex_);
    const auto found = by_pipeline_.find({name, version});
    return found == by_pipeline_.end() ? nullptr : found->second;
  }

  // Takes the reply to a request for `name`, or for all if that is empty.
  absl::Status Learn(const std::string& name, int64_t version, const Reply& reply) {
    ASSIGN_OR_RETURN(const std::vector<VersionedPipeline> listed, DecodePipelineList(reply));
    const Lock lock(mutex_);
    by_pipeline_.erase({name, version});
    for (const PipelineInfo& info : listed) {
      by_pipeline_[{info.name, version}] = std::make_shared<Specs>(info.pipeline.inputs());
    }
    return absl::OkStatus();
  }

 private:
  Mutex mutex_;
  std::map<std::pair<std::string, int64_t>, std::shared_ptr<const Specs>> by_pipeline_
      ABSL_GUARDED_BY(mutex_);
};

namespace {

constexpr Method kRunPipeline{"/tensorops.v1.PipelineService/RunPipeline", Effect::kRead};
constexpr Method kListPipelines{"/tensorops.v1.PipelineService/ListPipelines", Effect::kRead};

using NextRequest = absl::StatusOr<std::optional<Request>>;

DType DTypeToSend(const Specs* declared, std::string_view name, const Tensor& input) {
  if (declared == nullptr) return input.dtype();
  // The server refuses an input that is not declared.
  const auto found = declared->find(name);
  return found == declared->end() ? input.dtype() : found->second.dtype;
}

absl::StatusOr<ByName<Tensor>> ConvertInputs(const Specs* declared, ByName<Tensor> inputs) {
  for (auto& [name, input] : inputs) {
    absl::StatusOr<Tensor> tensor = ConvertNumbers(input, DTypeToSend(declared, name, input));
    if (!tensor.ok()) return WithContext(fmt::format("input {}", Quoted(name)), tensor.status());
    input = *std::move(tensor);
  }
  return inputs;
}

Request RunWithoutInputs(wire::MessageWriter source, const RunOptions& options) {
  using Message = v1::RunPipelineRequest;
  if (options.profile) source.AddNumber(Message::kProfileFieldNumber, 1);
  if (!options.request_id.empty())
    source.AddText(Message::kRequestIdFieldNumber, options.request_id);
  if (!options.traceparent.empty())
    source.AddText(Message::kTraceparentFieldNumber, options.traceparent);
  return {kRunPipeline, std::move(source)};
}

// One call of a named pipeline, which may take several RPCs.
class NamedRun : public std::enable_shared_from_this<NamedRun> {
 public:
  NamedRun(const Route& route, std::string_view name, int64_t version, ByName<Tensor> inputs,
           RunOptions options)
      : declared_(route.declared_inputs),
        regions_(route.shared_regions),
        name_(name),
        version_(version),
        inputs_(std::move(inputs)),
        options_(std::move(options)) {}

  absl::StatusOr<Request> Begin() {
    assumed_ = declared_->Find(name_, version_);
    Request run = Run();
    run.follow_up = [self = shared_from_this()](const Reply& reply) {
      return self->AfterRun(reply);
    };
    if (assumed_ != nullptr) {
      const absl::StatusOr<ByName<Tensor>> converted = ConvertInputs(assumed_.get(), inputs_);
      if (converted.ok()) return WithInputs(std::move(run), *converted, regions_);
      // The cached declaration may be stale, so send the inputs unconverted.
      assumed_ = nullptr;
    }
    return WithInputs(std::move(run), inputs_, regions_);
  }

 private:
  Request Run() const {
    v1::RunPipelineRequest source;
    source.set_pipeline_name(name_);
    source.set_version(version_);
    return RunWithoutInputs(wire::MessageWriter(source), options_);
  }

  NextRequest AfterRun(const Reply& reply) {
    if (!absl::IsInvalidArgument(reply.status)) return std::optional<Request>();
    refusal_ = reply.status;
    Request request = ListPipelinesRequest(declared_, name_, version_);
    request.follow_up = [self = shared_from_this()](const Reply& list) {
      return self->AfterList(list);
    };
    return std::optional(std::move(request));
  }

  NextRequest AfterList(const Reply& reply) const {
    // A failed listing fails the call, since the server may have refused the inputs only because
    // they were not converted.
    RETURN_IF_ERROR(declared_->Learn(name_, version_, reply));
    const std::shared_ptr<const Specs> current = declared_->Find(name_, version_);
    const auto is_unchanged = [&](const auto& input) {
      return DTypeToSend(current.get(), input.first, input.second) ==
             DTypeToSend(assumed_.get(), input.first, input.second);
    };
    if (std::all_of(inputs_.begin(), inputs_.end(), is_unchanged)) return refusal_;
    ASSIGN_OR_RETURN(const ByName<Tensor> converted, ConvertInputs(current.get(), inputs_));
    ASSIGN_OR_RETURN(Request request, WithInputs(Run(), converted, regions_));
    return std::optional(std::move(request));
  }

  const std::shared_ptr<DeclaredInputs> declared_;
  const std::shared_ptr<SharedRegions> regions_;
  const std::string name_;
  const int64_t version_;
  const ByName<Tensor> inputs_;
  const RunOptions options_;
  // The declaration that the first request's inputs were converted to, or null if they were not.
  std::shared_ptr<const Specs> assumed_;
  absl::Status refusal_;
};

// MessageToJsonString would list the entries of a map in another order each time.
absl::StatusOr<std::string> ToJson(const v1::Pipeline& message) {
  namespace protobuf = google::protobuf;
  std::string bytes;
  {
    protobuf::io::StringOutputStream stream(&bytes);
    protobuf::io::CodedOutputStream coded(&stream);
    coded.SetSerializationDeterministic(true);
    static_cast<void>(message.SerializeToCodedStream(&coded));
  }
  const std::unique_ptr<protobuf::util::TypeResolver> types(
      protobuf::util::NewTypeResolverForDescriptorPool("",
                                                       protobuf::DescriptorPool::generated_pool()));
  protobuf::util::JsonPrintOptions options;
  options.add_whitespace = true;
  options.preserve_proto_field_names = true;
  std::string json;
  const auto status = protobuf::util::BinaryToJsonString(
      types.get(), "/" + std::string(message.GetTypeName()), bytes, &json, options);
  if (!status.ok()) return absl::InternalError(status.ToString());
  return json;
}

}  // namespace

std::shared_ptr<DeclaredInputs> MakeDeclaredInputs() { return std::make_shared<DeclaredInputs>(); }

absl::StatusOr<PipelineSpec> WrapPipeline(v1::Pipeline message) {
  return PipelineDefinition::Wrap(std::move(message));
}

absl::StatusOr<Request> InlinePipelineRequest(const Route& route, const PipelineSpec& pipeline,
                                              const ByName<Tensor>& inputs,
                                              const RunOptions& options) {
  const PipelineDefinition& definition = PipelineDefinition::Of(pipeline);
  wire::MessageWriter source;
  source.AddMessage(v1::RunPipelineRequest::kPipelineFieldNumber, definition.encoded);
  ASSIGN_OR_RETURN(const ByName<Tensor> converted, ConvertInputs(&definition.inputs, inputs));
  return WithInputs(RunWithoutInputs(std::move(source), options), converted, route.shared_regions);
}

absl::StatusOr<Request> NamedPipelineRequest(const Route& route, std::string_view name,
                                             int64_t version, const ByName<Tensor>& inputs,
                                             const RunOptions& options) {
  return std::make_shared<NamedRun>(route, name, version, inputs, options)->Begin();
}

Request ListPipelinesRequest(const std::shared_ptr<DeclaredInputs>& declared, std::string_view name,
                             int64_t version) {
  v1::ListPipelinesRequest fields;
  fields.set_version(version);
  fields.set_pipeline_name(std::string(name));
  Request request = MakeRequest(kListPipelines, fields);
  request.follow_up = [declared, name = std::string(name),
                       version](const Reply& reply) -> NextRequest {
    RETURN_IF_ERROR(declared->Learn(name, version, reply));
    return std::optional<Request>();
  };
  return request;
}

absl::StatusOr<Request> PublishRequest(Method method, std::string_view name,
                                       const PipelineSpec& pipeline,
                                       const PublishOptions& options) {
  using Message = v1::PublishPipelineRequest;
  Message fields;
  fields.set_pipeline_name(std::string(name));
  for (const auto& [map, id] : options.maps) {
    (*fields.mutable_maps())[map] = id;
    (*fields.mutable_digests())[map] = "";
  }
  for (const auto& [map, digest] : options.digests) (*fields.mutable_digests())[map] = digest;
  fields.set_version(options.version);
  fields.set_activate(options.activate);
  fields.mutable_follow()->insert(options.follow.begin(), options.follow.end());
  Request request = MakeRequest(method, fields);
  for (const auto& [map, rows] : options.check_rows) {
    v1::CheckRows types;
    types.set_map_name(map);
    *types.mutable_spec() = wire::EncodeMapSpec(rows.spec);
    types.set_encoding(static_cast<v1::RowEncoding>(rows.encoding));
    wire::MessageWriter message(types);
    for (const TransferredEntries& entries : rows.entries) {
      message.AddMessage(v1::CheckRows::kEntriesFieldNumber, wire::EncodeEntries(entries));
    }
    request.message.AddMessage(Message::kCheckRowsFieldNumber, std::move(message));
  }
  const PipelineDefinition& definition = PipelineDefinition::Of(pipeline);
  request.message.AddMessage(Message::kPipelineFieldNumber, definition.encoded);
  for (const PipelineCheck& check : options.checks) {
    const absl::StatusOr<ByName<Tensor>> inputs = ConvertInputs(&definition.inputs, check.inputs);
    RETURN_IF_ERROR(
        WithContext(fmt::format("checks[{}]", &check - options.checks.data()), inputs.status()));
    Message::Check tolerance;
    tolerance.set_rtol(check.rtol);
    tolerance.set_atol(check.atol);
    wire::MessageWriter message(tolerance);
    for (const auto& [input, tensor] : *inputs) {
      message.AddTensorEntry(Message::Check::kInputsFieldNumber, input, tensor);
    }
    for (const auto& [output, tensor] : check.outputs) {
      message.AddTensorEntry(Message::Check::kOutputsFieldNumber, output, tensor);
    }
    request.message.AddMessage(Message::kChecksFieldNumber, std::move(message));
  }
  return request;
}

absl::StatusOr<VersionedPipeline> FindPipeline(const Client& client, std::string_view name,
                                               int64_t version) {
  ASSIGN_OR_RETURN(const auto matches, client.ListPipelineVersions(name, version));
  if (!matches.empty() && matches[0].name == name) return matches[0];
  ASSIGN_OR_RETURN(const auto pipelines, client.ListPipelineVersions());
  std::vector<std::string> names;
  for (const VersionedPipeline& info : pipelines) {
    if (info.name == name) {
      return Error(absl::StatusCode::kNotFound, "the pipeline {} has no version {}; it has {}",
                   Quoted(name), version, absl::StrJoin(info.versions, ", "));
    }
    names.push_back(info.name);
  }
  return Error(absl::StatusCode::kNotFound, "there is no pipeline {}; the server has {}",
               Quoted(name),
               names.empty() ? "none; publish one, or load them from --pipelines DIR"
                             : absl::StrJoin(names, ", "));
}

bool RunsModel(const PipelineSpec& pipeline) {
  const auto& steps = PipelineDefinition::Of(pipeline).message.steps();
  return std::any_of(steps.begin(), steps.end(),
                     [](const v1::Step& step) { return step.has_onnx(); });
}

ByName<std::string> MapsByKeys(const PipelineSpec& pipeline) {
  const auto* const ops = v1::Step::descriptor()->FindOneofByName("op");
  ByName<std::string> maps;
  const v1::Pipeline& message = PipelineDefinition::Of(pipeline).message;
  for (const v1::Step& step : message.steps()) {
    const auto* const op = v1::Step::GetReflection()->GetOneofFieldDescriptor(step, ops);
    const auto* const map_name = op ? op->message_type()->FindFieldByName("map_name") : nullptr;
    if (map_name == nullptr) continue;
    const google::protobuf::Message& request = v1::Step::GetReflection()->GetMessage(step, op);
    for (const auto& [field, reference] : step.bind()) {
      if (field != "key" && field != "keys") continue;
      maps.emplace(ExternalName(message, reference),
                   request.GetReflection()->GetString(request, map_name));
    }
  }
  return maps;
}

ByName<std::string> TablesByKeys(const PipelineSpec& pipeline) {
  ByName<std::string> tables;
  const v1::Pipeline& message = PipelineDefinition::Of(pipeline).message;
  for (const auto& [input, stored] : message.stored()) {
    tables.emplace(ExternalName(message, stored.key()), stored.table());
  }
  return tables;
}

absl::StatusOr<VersionedResult> DecodePipelineResult(const Reply& reply) {
  const auto response = NewReplyMessage<v1::RunPipelineResponse>();
  RETURN_IF_ERROR(ParseReply(reply, *response));
  wire::TensorDecoder decoder(response, wire::ShortLists::kRefuse);
  VersionedResult result;
  result.version = response->version();
  result.head_digest = response->head_digest();
  for (const auto& [name, message] : response->outputs()) {
    absl::StatusOr<Tensor> output = decoder.Decode("outputs", message);
    if (!output.ok()) return MalformedReply(output.status());
    result.outputs.emplace(name, *std::move(output));
  }
  if (const absl::Status added = AddSharedOutputs(reply, *response, result.outputs); !added.ok()) {
    return MalformedReply(added);
  }
  for (const auto& [name, id] : response->map_ids()) result.map_ids.emplace(name, id);
  for (const auto& timing : response->profile())
    result.profile.push_back({timing.name(), timing.seconds()});
  result.positions.insert(response->positions().begin(), response->positions().end());
  return result;
}

absl::StatusOr<std::vector<VersionedPipeline>> DecodePipelineList(const Reply& reply) {
  v1::ListPipelinesResponse response;
  RETURN_IF_ERROR(ParseReply(reply, response));
  std::vector<VersionedPipeline> pipelines;
  for (v1::PipelineInfo& info : *response.mutable_pipelines()) {
    absl::StatusOr<PipelineSpec> pipeline =
        PipelineDefinition::Wrap(std::move(*info.mutable_pipeline()));
    if (!pipeline.ok()) return MalformedReply(pipeline.status());
    pipelines.push_back({{info.name(), *std::move(pipeline)},
                         info.version(),
                         {info.versions().begin(), info.versions().end()},
                         info.active_version()});
    for (const auto& [name, id] : info.maps()) pipelines.back().maps.emplace(name, id);
    pipelines.back().followed.insert(info.followed().begin(), info.followed().end());
  }
  return pipelines;
}

}  // namespace client_internal

absl::StatusOr<PipelineSpec> PipelineSpec::Parse(std::string_view text, Format format) {
  ASSIGN_OR_RETURN(
      v1::Pipeline message,
      wire::ParsePipeline(text, format == Format::kJson ? wire::PipelineFormat::kJson
                                                        : wire::PipelineFormat::kText));
  return client_internal::PipelineDefinition::Wrap(std::move(message));
}

const ByName<TensorSpec>& PipelineSpec::inputs() const { return definition_->inputs; }

bool PipelineSpec::is_stored(std::string_view input) const {
  const v1::Pipeline& message = definition_->message;
  return std::any_of(message.stored().begin(), message.stored().end(), [&](const auto& stored) {
    return client_internal::ExternalName(message, stored.first) == input;
  });
}

const std::vector<std::string>& PipelineSpec::output_names() const {
  return definition_->output_names;
}

absl::StatusOr<std::string> PipelineSpec::ToText(Format format) const {
  if (format == Format::kJson) return client_internal::ToJson(definition_->message);
  google::protobuf::TextFormat::Printer printer;
  printer.SetUseShortRepeatedPrimitives(true);
  std::string text;
  static_cast<void>(printer.PrintToString(definition_->message, &text));
  return text;
}

}  // namespace tensorops
