#include "server/models/onnx_step.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <chrono>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "core/base/status.h"
#include "core/maps/map_rules.h"
#include "core/onnx/run.h"
#include "core/tensor/shape.h"
#include "server/models/run_times.h"

namespace tensorops::server {
namespace {

using Names = google::protobuf::RepeatedPtrField<std::string>;

constexpr ResultField kOnnxResult = {"output", /*repeated=*/true};
constexpr size_t kMostPortsInAnError = 16;

absl::StatusOr<const onnx::Port*> FindPort(std::string_view kind, std::span<const onnx::Port> ports,
                                           std::string_view name) {
  const auto port = std::ranges::find(ports, name, &onnx::Port::name);
  if (port == ports.end()) {
    const auto quote = [](std::string* text, const onnx::Port& one) { *text += Quoted(one.name); };
    return InvalidArgument(
        "the model has no {} {}; it has {}{}", kind, Quoted(name),
        absl::StrJoin(ports.first(std::min(ports.size(), kMostPortsInAnError)), ", ", quote),
        ports.size() > kMostPortsInAnError ? " and more" : "");
  }
  if (port->dtype) return &*port;
  return InvalidArgument("the model's {} {} is not a tensor of a supported dtype", kind,
                         Quoted(name));
}

bool TakesAnyRows(const onnx::Port& port) {
  return !port.shape || (!port.shape->empty() && port.shape->front() == -1);
}

class OnnxStepOp final : public StepOp {
 public:
  OnnxStepOp(const v1::OnnxStep& message, PipelineModels& models)
      : message_(message), models_(models), index_(models.Add(message.map_name())) {
    for (const std::string& name : message.input_names()) signature_.inputs.push_back(name.c_str());
    for (const std::string& name : message.output_names()) {
      signature_.outputs.push_back(name.c_str());
    }
  }

  std::span<const ResultField> results() const override { return {&kOnnxResult, 1}; }
  std::string_view map_name() const override { return message_.map_name(); }
  bool runs_model() const override { return true; }
  size_t list_size() const override { return signature_.outputs.size(); }
  double constant_string_bytes() const override { return 0; }

  bool takes_rows(size_t operand) const override {
    const onnx::Model* const model = models_.Find(index_);
    return model == nullptr || !SignatureFor(*model).IsShared(operand);
  }

  bool maps_rows() const override {
    return message_.independent_rows() &&
           (models_.Find(index_) == nullptr || !models_.traits(index_).draws_random_numbers);
  }

  Work EstimateWork(const StepTypes& step) const override {
    if (models_.Find(index_) == nullptr || models_.traits(index_).has_loops) return Work::Unknown();
    double bytes = 0;
    for (const ValueSpec& operand : step.operands) bytes += MostBytes(operand);
    return run_times_.Estimate(bytes);
  }

  absl::Status Check(const StepTypes& step) const override {
    const onnx::Model* const model = models_.Find(index_);
    if (model == nullptr) return absl::OkStatus();
    for (size_t i = 0; i < step.operands.size(); ++i) {
      RETURN_IF_ERROR(CheckInput(*model, signature_.inputs[i], step.operands[i]));
    }
    for (const onnx::Port& port : model->inputs()) {
      if (std::ranges::count(message_.input_names(), port.name) != 0) continue;
      return InvalidArgument("the model's input {} is not bound", Quoted(port.name));
    }
    for (const std::string& name : message_.output_names()) {
      ASSIGN_OR_RETURN(const onnx::Port* const port, FindPort("output", model->outputs(), name));
      RETURN_IF_ERROR(CheckRows(*port));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<ValueSpec> Infer(const StepTypes& step, size_t, size_t element) const override {
    if (element >= signature_.outputs.size()) {
      return InvalidArgument("output.{} is wanted, but output_names has {}", element,
                             signature_.outputs.size());
    }
    const onnx::Model* const model = models_.Find(index_);
    if (model == nullptr) return ValueSpec();
    ASSIGN_OR_RETURN(const onnx::Port* const port,
                     FindPort("output", model->outputs(), signature_.outputs[element]));
    ValueSpec output{port->dtype, port->shape};
    if (!message_.independent_rows() || !output.shape || output.shape->empty()) return output;
    for (size_t i = 0; i < step.operands.size(); ++i) {
      const std::optional<Shape>& input = step.operands[i].shape;
      if (!takes_rows(i) || !input || input->empty()) continue;
      output.shape->front() = input->front();
      break;
    }
    return output;
  }

  absl::Status Run(StepRun& run) const override {
    const onnx::Model* const model = models_.Find(index_);
    if (model == nullptr) return absl::InternalError("its model is not loaded");
    const onnx::Signature& signature = SignatureFor(*model);
    std::vector<Tensor> inputs;
    inputs.reserve(run.operands.size());
    size_t bytes = 0;
    for (Tensors& operand : run.operands) {
      bytes += inputs.emplace_back(std::move(operand[0])).bytes().size();
    }
    const size_t pieces = message_.independent_rows() ? onnx::CountPieces(*model, signature, inputs,
                                                                          models_.compute_threads())
                                                      : 1;
    const auto start = std::chrono::steady_clock::now();
    absl::StatusOr<std::vector<Tensor>> outputs =
        message_.independent_rows()
            ? onnx::RunModelInPieces(run.context, *model, signature, inputs, pieces)
            : onnx::RunModel(run.context, *model, signature, inputs);
    const std::chrono::duration<double, std::nano> work =
        (std::chrono::steady_clock::now() - start) * std::min(pieces, run.context.threads());
    // A quick failure says nothing of the next run.
    if (outputs.ok() || !run.context.CheckWanted().ok()) {
      run_times_.Record(static_cast<double>(bytes), work.count());
    }
    RETURN_IF_ERROR(outputs.status());
    run.results[0].assign(std::move_iterator(outputs->begin()), std::move_iterator(outputs->end()));
    return absl::OkStatus();
  }

 private:
  // The inputs whose first axis the model fixes are the shared ones.
  const onnx::Signature& SignatureFor(const onnx::Model& model) const {
    std::call_once(found_shared_, [&] {
      for (const char* const name : signature_.inputs) {
        const auto port = std::ranges::find(model.inputs(), name, &onnx::Port::name);
        signature_.shared.push_back(port != model.inputs().end() && !TakesAnyRows(*port));
      }
    });
    return signature_;
  }

  absl::Status CheckInput(const onnx::Model& model, std::string_view name,
                          const ValueSpec& value) const {
    ASSIGN_OR_RETURN(const onnx::Port* const port, FindPort("input", model.inputs(), name));
    if (!value.is_shared) RETURN_IF_ERROR(CheckRows(*port));
    const TensorSpec declared{*port->dtype, port->shape.value_or(value.shape.value_or(Shape()))};
    if (CheckFits(value, declared).ok()) return absl::OkStatus();
    return InvalidArgument(
        "the model's input {} is {}, but is bound to {}", Quoted(name),
        TypeText(declared.dtype, declared.shape),
        TypeText(value.dtype.value_or(declared.dtype), value.shape.value_or(declared.shape)));
  }

  absl::Status CheckRows(const onnx::Port& port) const {
    if (TakesAnyRows(port) || !message_.independent_rows()) return absl::OkStatus();
    return InvalidArgument(
        "independent_rows is set, but the model's {} has no first axis of any size",
        Quoted(port.name));
  }

  const v1::OnnxStep& message_;
  const PipelineModels& models_;
  const size_t index_;
  mutable onnx::Signature signature_;
  mutable std::once_flag found_shared_;
  mutable RunTimes run_times_;
};

absl::Status CheckPortNames(std::string_view field, const Names& names) {
  if (std::cmp_greater(names.size(), Pipeline::kMostBindings)) {
    return Error(Reason::kTooLarge, "{} may have {} names", field, Pipeline::kMostBindings);
  }
  std::set<std::string_view> seen;
  for (const std::string& name : names) {
    if (name.empty() || name.find('\0') != std::string::npos) {
      return InvalidArgument("{} has {}, which is not a name", field, Quoted(name));
    }
    if (!seen.insert(name).second) return InvalidArgument("{} has {} twice", field, Quoted(name));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Pipeline::Binding>> OnnxBindings(const v1::Step& step) {
  const v1::OnnxStep& message = step.onnx();
  RETURN_IF_ERROR(CheckMapName("map_name", message.map_name()));
  RETURN_IF_ERROR(CheckPortNames("input_names", message.input_names()));
  RETURN_IF_ERROR(CheckPortNames("output_names", message.output_names()));
  if (message.output_names().empty()) return InvalidArgument("output_names is empty");
  std::vector<Pipeline::Binding> bindings;
  for (const std::string& name : message.input_names()) {
    std::string field = fmt::format("input.{}", bindings.size());
    const auto reference = step.bind().find(field);
    if (reference == step.bind().end()) {
      return InvalidArgument("{}, which is {}, is not bound", field, Quoted(name));
    }
    bindings.push_back({std::move(field), reference->second});
  }
  if (step.bind().size() == bindings.size()) return bindings;
  return InvalidArgument(
      "bind has {} fields, but takes only input.N for each of the {} input_names",
      step.bind().size(), bindings.size());
}

}  // namespace

absl::Status AddOnnxStep(const v1::Step& step, PipelineModels& models, Pipeline& pipeline) {
  const absl::StatusOr<std::vector<Pipeline::Binding>> bindings = OnnxBindings(step);
  RETURN_IF_ERROR(InStep(step.name(), bindings.status()));
  return pipeline.AddStep(step.name(), std::make_unique<OnnxStepOp>(step.onnx(), models),
                          *bindings);
}

}  // namespace tensorops::server
