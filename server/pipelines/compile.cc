#include "server/pipelines/compile.h"

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "core/base/status.h"
#include "core/maps/table_record.h"
#include "core/pipeline/stored_step.h"
#include "core/tensor/shape.h"
#include "server/models/onnx_step.h"
#include "server/ops/op.h"
#include "server/pipelines/step_fields.h"
#include "wire/map_messages.h"

namespace tensorops::server {
namespace {

// What a step and a binding take, the latter if its inferred shape has all the axes that it may.
constexpr size_t kStepBytes = 1024;
constexpr size_t kBindingBytes = 512 + kMaxRank * sizeof(int64_t);
constexpr size_t kMostExternalNameBytes = 1024;
constexpr size_t kMostHeadDigestBytes = 256;

// The tensors of a response, which are what later steps can refer to.
struct ResponseTensors {
  explicit ResponseTensors(const google::protobuf::Descriptor& response) {
    for (int i = 0; i < response.field_count(); ++i) {
      const google::protobuf::FieldDescriptor& field = *response.field(i);
      if (field.message_type() != v1::Tensor::descriptor()) continue;
      fields.push_back({{field.name().data(), field.name().size()}, field.is_repeated()});
      numbers.push_back(field.number());
    }
  }

  std::vector<ResultField> fields;
  std::vector<int> numbers;
};

// An op as a step: tensors come and go as they are, with no message between.
class StepCall final : public OpCall {
 public:
  StepCall(const StepFields& fields, const ResponseTensors& response, StepRun& run)
      : fields_(fields), response_(response), run_(run) {
    if (!run.operands.empty()) fields.Gather(run.operands);
  }

  OpContext& context() override { return run_.context; }
  Budget& request_budget() override { return run_.context.budget(); }
  std::span<const Tensor> Supplied(std::string_view field) const override {
    return run_.operands.empty() ? fields_.Constant(field) : fields_.Supplied(field, run_.operands);
  }
  // Every tensor that the request has is supplied.
  absl::StatusOr<Tensor> Decode(std::string_view field, const v1::Tensor&) override {
    return InvalidArgument("{} is neither bound nor given", field);
  }
  absl::StatusOr<uint64_t> ReadMap(absl::FunctionRef<absl::Status(const Map&)> read) override {
    RETURN_IF_ERROR(read(*run_.map));
    return 0;
  }
  LookupCounts& counts() override { return run_.counts; }
  absl::Status Give(int field_number, const Tensor& tensor) override {
    const std::vector<int>& numbers = response_.numbers;
    const auto index = std::find(numbers.begin(), numbers.end(), field_number) - numbers.begin();
    Tensors& result = run_.results[static_cast<size_t>(index)];
    // A list doubles as it grows.
    if (!result.empty()) RETURN_IF_ERROR(request_budget().Charge("output", 2, sizeof(Tensor)));
    result.push_back(tensor);
    return absl::OkStatus();
  }
  void GiveOtherFields(const google::protobuf::Message&) override {}

 private:
  const StepFields& fields_;
  const ResponseTensors& response_;
  StepRun& run_;
};

// Null if the step has none.
const Op* OpOf(const v1::Step& step) {
  const auto op = std::find_if(AllOps().begin(), AllOps().end(), [&](const Op& one) {
    return one.step_field.number() == step.op_case();
  });
  return op == AllOps().end() ? nullptr : &*op;
}

// Empty if the op reads no map.
std::string MapNameIn(const Op& op, const google::protobuf::Message& request) {
  if (op.map_name_field == nullptr) return "";
  return request.GetReflection()->GetString(request, op.map_name_field);
}

class OpStep final : public StepOp {
 public:
  static absl::StatusOr<std::unique_ptr<OpStep>> Create(const v1::Step& step,
                                                        wire::TensorDecoder& decoder) {
    const Op* const op = OpOf(step);
    if (op == nullptr) return InvalidArgument("it has no op, such as bucketize or batch_lookup");
    RETURN_IF_ERROR(
        decoder.budget().Charge("bind", kStepBytes + step.bind().size() * kBindingBytes));
    const google::protobuf::Message& request =
        v1::Step::GetReflection()->GetMessage(step, &op->step_field);
    ASSIGN_OR_RETURN(StepFields fields, StepFields::Read(step, request, decoder));
    auto made = std::make_unique<OpStep>(*op, request, std::move(fields));
    if (op->prepare) {
      const std::vector<ValueSpec> unknown(made->bindings().size());
      ASSIGN_OR_RETURN(made->prepared_,
                       op->prepare(Known(*made, {unknown}), request, decoder.budget()));
    }
    return made;
  }

  OpStep(const Op& op, const google::protobuf::Message& request, StepFields fields)
      : op_(op),
        request_(request),
        fields_(std::move(fields)),
        response_(*op.method.output_type()),
        map_name_(MapNameIn(op, request)) {}

  std::span<const Pipeline::Binding> bindings() const { return fields_.bindings(); }
  std::span<const ResultField> results() const override { return response_.fields; }
  std::string_view map_name() const override { return map_name_; }

  bool takes_rows(size_t operand) const override {
    const std::string_view field = bindings()[operand].field;
    return std::ranges::count(op_.row_fields, field.substr(0, field.find('.'))) != 0;
  }

  bool maps_rows() const override { return !op_.row_fields.empty(); }

  absl::Status Check(const StepTypes& types) const override {
    return op_.check(Known(*this, types), request_);
  }

  absl::StatusOr<ValueSpec> Infer(const StepTypes& types, size_t result,
                                  size_t element) const override {
    return op_.output_type(Known(*this, types), request_, {response_.numbers[result], element});
  }

  double constant_string_bytes() const override { return fields_.constant_string_bytes(); }

  Work EstimateWork(const StepTypes& types) const override {
    return fields_.constant_work() += op_.work(Known(*this, types), request_);
  }

  absl::Status Run(StepRun& run) const override {
    StepCall call(fields_, response_, run);
    return prepared_ ? prepared_(call) : op_.run(call, request_);
  }

 private:
  class Known final : public KnownStep {
   public:
    Known(const OpStep& step, const StepTypes& types) : step_(step), types_(types) {}

    OpCall& constants() const override {
      if (!constants_) constants_.emplace(step_.fields_, step_.response_, no_operands_.emplace());
      return *constants_;
    }
    bool IsBound(std::string_view field) const override { return step_.fields_.IsBound(field); }
    bool Has(std::string_view field) const override { return step_.fields_.Has(field); }
    void ForEachType(std::string_view field,
                     absl::FunctionRef<void(const ValueSpec&)> visit) const override {
      step_.fields_.ForEachType(field, types_, visit);
    }
    const MapSpec* map() const override { return types_.map; }
    double value_bytes() const override { return types_.value_bytes; }
    double string_bytes() const override { return types_.string_bytes; }

   private:
    const OpStep& step_;
    const StepTypes types_;
    // Made on demand, since one of these is made for every step of every call.
    mutable std::optional<StepRun> no_operands_;
    mutable std::optional<StepCall> constants_;
  };

  const Op& op_;
  const google::protobuf::Message& request_;
  const StepFields fields_;
  const ResponseTensors response_;
  std::string map_name_;
  PreparedRun prepared_;
};

absl::Status AddStep(const v1::Step& step, wire::TensorDecoder& decoder, PipelineModels* models,
                     Pipeline& pipeline) {
  if (step.has_onnx()) {
    if (models == nullptr) return InStep(step.name(), ModelNeedsPublishing());
    RETURN_IF_ERROR(
        decoder.budget().Charge("bind", kStepBytes + step.bind().size() * kBindingBytes));
    return AddOnnxStep(step, *models, pipeline);
  }
  absl::StatusOr<std::unique_ptr<OpStep>> op = OpStep::Create(step, decoder);
  RETURN_IF_ERROR(InStep(step.name(), op.status()));
  const std::span<const Pipeline::Binding> bindings = (*op)->bindings();
  return pipeline.AddStep(step.name(), *std::move(op), bindings);
}

// A protobuf map has no order of its own.
template <typename Value>
auto SortedByName(const google::protobuf::Map<std::string, Value>& map) {
  std::vector<const typename google::protobuf::Map<std::string, Value>::value_type*> entries;
  entries.reserve(map.size());
  for (const auto& entry : map) entries.push_back(&entry);
  std::sort(entries.begin(), entries.end(),
            [](const auto* left, const auto* right) { return left->first < right->first; });
  return entries;
}

absl::Status AddInputs(const v1::Pipeline& message, Pipeline& pipeline) {
  std::set<std::string_view> context(message.context().begin(), message.context().end());
  for (const auto* input : SortedByName(message.inputs())) {
    ASSIGN_OR_RETURN(
        TensorSpec spec,
        wire::DecodeTensorSpec("the dtype of input " + Quoted(input->first), input->second));
    RETURN_IF_ERROR(
        pipeline.AddInput({input->first, std::move(spec), context.erase(input->first) != 0}));
  }
  if (context.empty()) return absl::OkStatus();
  return InvalidArgument("context has {}, which is not an input", Quoted(*context.begin()));
}

// By name, but each after its key. Those whose keys lead back to them are left out.
std::vector<const std::string*> StoredInputsInOrder(const v1::Pipeline& message) {
  std::vector<const std::string*> order;
  std::multimap<std::string_view, const std::string*> by_key;
  for (const auto* input : SortedByName(message.stored())) {
    if (message.stored().contains(input->second.key())) {
      by_key.emplace(input->second.key(), &input->first);
    } else {
      order.push_back(&input->first);
    }
  }
  for (size_t i = 0; i < order.size(); ++i) {
    const auto [first, last] = by_key.equal_range(*order[i]);
    std::for_each(first, last, [&](const auto& entry) { order.push_back(entry.second); });
  }
  return order;
}

absl::Status AddStoredSteps(const v1::Pipeline& message, wire::TensorDecoder& decoder,
                            Pipeline& pipeline) {
  RETURN_IF_ERROR(
      decoder.budget().Charge("stored", message.stored().size(), kStepBytes + kBindingBytes));
  const std::vector<const std::string*> order = StoredInputsInOrder(message);
  if (order.size() != message.stored().size()) {
    return InvalidArgument("the keys of some stored inputs lead back to them");
  }
  for (const std::string* name : order) {
    const std::optional<size_t> input = pipeline.FindInput(*name);
    if (!input) return InvalidArgument("stored has {}, which is not an input", Quoted(*name));
    const v1::Pipeline::Stored& stored = message.stored().at(*name);
    const std::string subject = "stored input " + Quoted(*name);
    StoredColumn source{stored.table(), stored.column(), std::nullopt};
    if (stored.has_default_value()) {
      ASSIGN_OR_RETURN(source.default_value,
                       decoder.Decode("the default of " + subject, stored.default_value()));
    }
    auto op = NewStoredStep(std::move(source), pipeline.inputs()[*input].spec);
    RETURN_IF_ERROR(WithContext(subject, op.status()));
    RETURN_IF_ERROR(pipeline.AddStoredStep(*input, *std::move(op), stored.key()));
  }
  return absl::OkStatus();
}

// Gives each of the inputs, or of the outputs, its external name.
template <typename Part>
absl::Status RenameParts(std::string_view kind, std::span<const Part> parts,
                         const google::protobuf::Map<std::string, std::string>& names,
                         const std::function<void(size_t, std::string)>& rename) {
  std::set<std::string_view> taken;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (const auto name = names.find(parts[i].name); name != names.end()) rename(i, name->second);
    if (!taken.insert(parts[i].name).second) {
      return InvalidArgument("with external_names, two {} are called {}", kind,
                             Quoted(parts[i].name));
    }
  }
  return absl::OkStatus();
}

absl::Status UseExternalNames(const v1::Pipeline& message, Pipeline& pipeline) {
  const auto& names = message.external_names();
  if (names.empty()) return absl::OkStatus();
  for (const auto* name : SortedByName(names)) {
    if (message.inputs().count(name->first) == 0 && message.outputs().count(name->first) == 0) {
      return InvalidArgument("external_names has {}, which is neither an input nor an output",
                             Quoted(name->first));
    }
    if (name->second.empty() || name->second.size() > kMostExternalNameBytes) {
      return InvalidArgument("the external name of {} has {} bytes, but needs 1 to {}",
                             Quoted(name->first), name->second.size(), kMostExternalNameBytes);
    }
  }
  RETURN_IF_ERROR(RenameParts("inputs", pipeline.inputs(), names,
                              std::bind_front(&Pipeline::RenameInput, &pipeline)));
  return RenameParts("outputs", pipeline.outputs(), names,
                     std::bind_front(&Pipeline::RenameOutput, &pipeline));
}

}  // namespace

absl::StatusOr<Pipeline> CompilePipeline(const v1::Pipeline& message, wire::TensorDecoder& decoder,
                                         PipelineModels* models) {
  if (message.outputs().empty()) return InvalidArgument("the pipeline has no outputs");
  RETURN_IF_ERROR(decoder.budget().Charge(
      "inputs and outputs", message.inputs().size() + message.outputs().size(), kBindingBytes));
  if (message.head_digest().size() > kMostHeadDigestBytes) {
    return InvalidArgument("head_digest has {} bytes, but may have {}",
                           message.head_digest().size(), kMostHeadDigestBytes);
  }
  Pipeline pipeline;
  pipeline.set_head_digest(message.head_digest());
  RETURN_IF_ERROR(AddInputs(message, pipeline));
  RETURN_IF_ERROR(AddStoredSteps(message, decoder, pipeline));
  for (const v1::Step& step : message.steps())
    RETURN_IF_ERROR(AddStep(step, decoder, models, pipeline));
  for (const auto* output : SortedByName(message.outputs())) {
    std::optional<TensorSpec> spec;
    if (output->second.has_spec()) {
      ASSIGN_OR_RETURN(spec, wire::DecodeTensorSpec("the dtype of output " + Quoted(output->first),
                                                    output->second.spec()));
    }
    RETURN_IF_ERROR(pipeline.AddOutput(output->first, output->second.reference(), std::move(spec)));
  }
  RETURN_IF_ERROR(UseExternalNames(message, pipeline));
  return pipeline;
}

std::vector<std::string> MapNamesOf(const v1::Pipeline& message) {
  std::vector<std::string> names;
  std::set<std::string> seen = {""};
  for (const std::string* input : StoredInputsInOrder(message)) {
    const v1::Pipeline::Stored& stored = message.stored().at(*input);
    std::string name = ColumnMapName(stored.table(), stored.column());
    if (seen.insert(name).second) names.push_back(std::move(name));
  }
  for (const v1::Step& step : message.steps()) {
    const Op* const op = OpOf(step);
    if (op == nullptr) continue;
    std::string name = MapNameIn(*op, v1::Step::GetReflection()->GetMessage(step, &op->step_field));
    if (seen.insert(name).second) names.push_back(std::move(name));
  }
  return names;
}

}  // namespace tensorops::server
