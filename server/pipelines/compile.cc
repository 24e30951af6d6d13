#include "server/pipelines/compile.h"

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "core/base/status.h"
#include "core/ops/bucketize.h"
#include "core/tensor/shape.h"
#include "server/pipelines/forecasts.h"
#include "server/pipelines/step_fields.h"
#include "server/services/read_ops.h"
#include "wire/map_messages.h"

namespace tensorops::server {
namespace {

// What a step and a binding take, the latter if its inferred shape has all the axes that it may.
constexpr size_t kStepBytes = 1024;
constexpr size_t kBindingBytes = 512 + kMaxRank * sizeof(int64_t);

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
  absl::StatusOr<const Map*> OpenMap(std::string_view) override { return run_.map.get(); }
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

 private:
  const StepFields& fields_;
  const ResponseTensors& response_;
  StepRun& run_;
};

template <typename Request, typename Response>
class RequestStep : public StepOp {
 public:
  RequestStep(const Request& request, StepFields fields)
      : request_(request), fields_(std::move(fields)) {}

  const StepFields& fields() const { return fields_; }
  // Does ahead of time what every run would.
  virtual absl::Status Prepare(Budget&) { return absl::OkStatus(); }

  std::span<const ResultField> results() const override { return response().fields; }

  std::string_view map_name() const override {
    if constexpr (requires { request_.map_name(); }) return request_.map_name();
    return {};
  }

  absl::Status Check(const StepForecast& step) const override {
    StepRun no_operands;
    StepCall constants(fields_, response(), no_operands);
    return CheckOp({fields_, step, constants}, request_);
  }

  absl::StatusOr<ValueSpec> Infer(const StepForecast& step, size_t result,
                                  size_t element) const override {
    StepRun no_operands;
    StepCall constants(fields_, response(), no_operands);
    return InferOp({fields_, step, constants}, request_, {response().numbers[result], element});
  }

  absl::Status Run(StepRun& run) const override {
    StepCall call(fields_, response(), run);
    return RunOp(call, request_);
  }

 protected:
  static const ResponseTensors& response() {
    static const ResponseTensors tensors(*Response::descriptor());
    return tensors;
  }

  const Request& request_;
  const StepFields fields_;
};

// Builds the search tables of constant boundaries once.
class BucketizeStep final : public RequestStep<v1::BucketizeRequest, v1::BucketizeResponse> {
 public:
  using RequestStep::RequestStep;

  absl::Status Prepare(Budget& budget) override {
    if (fields_.IsBound("boundaries") || fields_.IsBound("column_boundaries")) {
      return absl::OkStatus();
    }
    StepRun no_operands;
    StepCall constants(fields_, response(), no_operands);
    ASSIGN_OR_RETURN(const BoundaryLists boundaries, DecodeBoundaries(constants, request_));
    ASSIGN_OR_RETURN(prepared_, boundaries.per_column
                                    ? PreparedBoundaries::PerColumn(boundaries.lists, budget)
                                    : PreparedBoundaries::Flat(boundaries.lists[0], budget));
    return absl::OkStatus();
  }

  absl::Status Run(StepRun& run) const override {
    if (!prepared_) return RequestStep::Run(run);
    StepCall call(fields_, response(), run);
    ASSIGN_OR_RETURN(const Tensor output,
                     prepared_->Bucketize(run.context, call.Supplied("input")[0]));
    return call.Give(v1::BucketizeResponse::kOutputFieldNumber, output);
  }

 private:
  std::optional<PreparedBoundaries> prepared_;
};

template <typename StepType, typename Request>
absl::Status AddStepOf(const Request& request, const v1::Step& step, wire::TensorDecoder& decoder,
                       Pipeline& pipeline) {
  const auto make = [&]() -> absl::StatusOr<std::unique_ptr<StepType>> {
    RETURN_IF_ERROR(
        decoder.budget().Charge("bind", kStepBytes + step.bind().size() * kBindingBytes));
    ASSIGN_OR_RETURN(StepFields fields, StepFields::Read(step, request, decoder));
    auto op = std::make_unique<StepType>(request, std::move(fields));
    RETURN_IF_ERROR(op->Prepare(decoder.budget()));
    return op;
  };
  absl::StatusOr<std::unique_ptr<StepType>> op = make();
  RETURN_IF_ERROR(InStep(step.name(), op.status()));
  const std::span<const Pipeline::Binding> bindings = (*op)->fields().bindings();
  return pipeline.AddStep(step.name(), *std::move(op), bindings);
}

template <typename Response, typename Request>
absl::Status AddOp(const Request& request, const v1::Step& step, wire::TensorDecoder& decoder,
                   Pipeline& pipeline) {
  return AddStepOf<RequestStep<Request, Response>>(request, step, decoder, pipeline);
}

absl::Status AddStep(const v1::Step& step, wire::TensorDecoder& decoder, Pipeline& pipeline) {
  switch (step.op_case()) {
    case v1::Step::kBucketize:
      return AddStepOf<BucketizeStep>(step.bucketize(), step, decoder, pipeline);
    case v1::Step::kStatelessShuffle:
      return AddOp<v1::StatelessShuffleResponse>(step.stateless_shuffle(), step, decoder, pipeline);
    case v1::Step::kMergeDedupData:
      return AddOp<v1::MergeDedupDataResponse>(step.merge_dedup_data(), step, decoder, pipeline);
    case v1::Step::kSplitDedupData:
      return AddOp<v1::SplitDedupDataResponse>(step.split_dedup_data(), step, decoder, pipeline);
    case v1::Step::kTensorMapLookup:
      return AddOp<v1::TensorMapLookupResponse>(step.tensor_map_lookup(), step, decoder, pipeline);
    case v1::Step::kBatchLookup:
      return AddOp<v1::BatchLookupResponse>(step.batch_lookup(), step, decoder, pipeline);
    case v1::Step::OP_NOT_SET:
      break;
  }
  return InStep(step.name(), InvalidArgument("it has no op, such as bucketize or batch_lookup"));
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

}  // namespace

absl::StatusOr<Pipeline> CompilePipeline(const v1::Pipeline& message,
                                         wire::TensorDecoder& decoder) {
  if (message.outputs().empty()) return InvalidArgument("the pipeline has no outputs");
  RETURN_IF_ERROR(decoder.budget().Charge(
      "inputs and outputs", message.inputs().size() + message.outputs().size(), kBindingBytes));
  Pipeline pipeline;
  for (const auto* input : SortedByName(message.inputs())) {
    ASSIGN_OR_RETURN(
        TensorSpec spec,
        wire::DecodeTensorSpec("the dtype of input " + Quoted(input->first), input->second));
    RETURN_IF_ERROR(pipeline.AddInput({input->first, std::move(spec)}));
  }
  for (const v1::Step& step : message.steps()) RETURN_IF_ERROR(AddStep(step, decoder, pipeline));
  for (const auto* output : SortedByName(message.outputs())) {
    std::optional<TensorSpec> spec;
    if (output->second.has_spec()) {
      ASSIGN_OR_RETURN(spec, wire::DecodeTensorSpec("the dtype of output " + Quoted(output->first),
                                                    output->second.spec()));
    }
    RETURN_IF_ERROR(pipeline.AddOutput(output->first, output->second.reference(), std::move(spec)));
  }
  return pipeline;
}

}  // namespace tensorops::server
