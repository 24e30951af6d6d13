#include "core/ops/dedup.h"
#include "core/ops/tuple_mask.h"
#include "core/pipeline/pipeline.h"
#include "core/tensor/shape.h"
#include "core/tensor/visit.h"
#include "server/ops/op.h"
#include "tensorops/v1/ops.pb.h"
#include "wire/tensor_decoder.h"

namespace tensorops::server {
namespace {

DedupOptions DecodeDedupOptions(const v1::EmbeddingConfig& config) {
  if (!config.spmd_sharding().enabled()) return {};
  return {.spmd_cores = config.spmd_sharding().num_cores_per_replica()};
}

// None if the mask is bound, or too long to read again for each reference to the step.
absl::StatusOr<std::optional<TupleMask>> ConstantMask(const KnownStep& step,
                                                      const v1::EmbeddingConfig& config) {
  const std::span<const Tensor> constant = step.constants().Supplied("tuple_mask");
  if (constant.empty() || constant[0].size() > 2 * Pipeline::kMostBindings) {
    return std::optional<TupleMask>();
  }
  ASSIGN_OR_RETURN(const TupleMask mask,
                   TupleMask::Create(constant[0], DecodeDedupOptions(config).spmd_cores));
  return std::optional(mask);
}

// Each pair in the mask stands for a tensor of the tuple.
template <typename Request>
Work DedupWork(const KnownStep& step, const Request&) {
  const double elements =
      step.Elements("input") + step.Elements("integer_tensor") + step.Elements("float_tensor");
  return {elements + 100 * step.Elements("tuple_mask")};
}

absl::Status RunMerge(OpCall& call, const v1::MergeDedupDataRequest& request) {
  DedupVectors vectors;
  ASSIGN_OR_RETURN(vectors.integer_tensor, call.Input("integer_tensor", request.integer_tensor()));
  ASSIGN_OR_RETURN(vectors.float_tensor, call.Input("float_tensor", request.float_tensor()));
  ASSIGN_OR_RETURN(const Tensor mask, call.Input("tuple_mask", request.tuple_mask()));
  ASSIGN_OR_RETURN(
      const std::vector<Tensor> tuple,
      MergeDedupData(call.context(), vectors, mask, DecodeDedupOptions(request.config())));
  for (const Tensor& element : tuple) {
    RETURN_IF_ERROR(call.Give(v1::MergeDedupDataResponse::kOutputFieldNumber, element));
  }
  return absl::OkStatus();
}

absl::Status CheckMerge(const KnownStep& step, const v1::MergeDedupDataRequest& request) {
  RETURN_IF_ERROR(step.Require({"integer_tensor", "float_tensor", "tuple_mask"}));
  const ValueSpec integers = step.Type("integer_tensor");
  const ValueSpec floats = step.Type("float_tensor");
  RETURN_IF_ERROR(CheckDedupDTypes(integers.dtype, floats.dtype));
  ASSIGN_OR_RETURN(const std::optional<TupleMask> mask, ConstantMask(step, request.config()));
  const auto check_length = [&](std::string_view field, const std::optional<Shape>& shape,
                                TupleMask::Kind kind) {
    const Shape needed = {mask ? static_cast<int64_t>(mask->total(kind)) : -1};
    if (CheckFits({.shape = shape}, {.shape = needed}).ok()) return absl::OkStatus();
    return InvalidArgument("{} has the shape {}, but needs {}", field, ShapeText(*shape),
                           ShapeText(needed));
  };
  RETURN_IF_ERROR(check_length("integer_tensor", integers.shape, TupleMask::kInteger));
  return check_length("float_tensor", floats.shape, TupleMask::kFloat);
}

absl::StatusOr<ValueSpec> MergeType(const KnownStep& step, const v1::MergeDedupDataRequest& request,
                                    OutputField output) {
  ASSIGN_OR_RETURN(const std::optional<TupleMask> mask, ConstantMask(step, request.config()));
  if (!mask) return ValueSpec{.shape = Shape{-1}};
  if (output.element >= mask->tuple_size()) {
    return InvalidArgument("element {} is wanted, but the step's tuple_mask gives {}",
                           output.element, mask->tuple_size());
  }
  const auto [kind, length] = (*mask)[output.element];
  return ValueSpec{step.Type(kind == TupleMask::kInteger ? "integer_tensor" : "float_tensor").dtype,
                   Shape{static_cast<int64_t>(length)}};
}

const OpRegistration kMergeOp(OpDefinition<v1::MergeDedupDataRequest>{
    .needs = kStateless,
    .run = RunMerge,
    .check = CheckMerge,
    .output_type = MergeType,
    .work = DedupWork<v1::MergeDedupDataRequest>,
});

absl::StatusOr<DedupOptions> DecodeSplitOptions(const v1::SplitDedupDataRequest& request) {
  DedupOptions options = DecodeDedupOptions(request.config());
  ASSIGN_OR_RETURN(options.integer_type,
                   wire::DecodeOptionalDType("integer_type", request.integer_type()));
  ASSIGN_OR_RETURN(options.float_type,
                   wire::DecodeOptionalDType("float_type", request.float_type()));
  return options;
}

absl::Status RunSplit(OpCall& call, const v1::SplitDedupDataRequest& request) {
  using Response = v1::SplitDedupDataResponse;
  ASSIGN_OR_RETURN(const DedupOptions options, DecodeSplitOptions(request));
  ASSIGN_OR_RETURN(const Tensor mask, call.Input("tuple_mask", request.tuple_mask()));
  ASSIGN_OR_RETURN(const std::vector<Tensor> tuple, call.Inputs("input", request.input()));
  ASSIGN_OR_RETURN(const DedupVectors vectors,
                   SplitDedupData(call.context(), tuple, mask, options));
  RETURN_IF_ERROR(call.Give(Response::kIntegerTensorFieldNumber, vectors.integer_tensor));
  return call.Give(Response::kFloatTensorFieldNumber, vectors.float_tensor);
}

absl::Status CheckSplit(const KnownStep& step, const v1::SplitDedupDataRequest& request) {
  RETURN_IF_ERROR(step.Require({"tuple_mask"}));
  ASSIGN_OR_RETURN(const DedupOptions options, DecodeSplitOptions(request));
  RETURN_IF_ERROR(CheckDedupDTypes(options.integer_type, options.float_type));
  return ConstantMask(step, request.config()).status();
}

absl::StatusOr<ValueSpec> SplitType(const KnownStep& step, const v1::SplitDedupDataRequest& request,
                                    OutputField output) {
  const bool integers =
      output.field_number == v1::SplitDedupDataResponse::kIntegerTensorFieldNumber;
  ASSIGN_OR_RETURN(const DedupOptions options, DecodeSplitOptions(request));
  ASSIGN_OR_RETURN(const std::optional<TupleMask> mask, ConstantMask(step, request.config()));
  const TupleMask::Kind kind = integers ? TupleMask::kInteger : TupleMask::kFloat;
  ValueSpec vector = {integers ? options.integer_type : options.float_type,
                      Shape{mask ? static_cast<int64_t>(mask->total(kind)) : -1}};
  for (const ValueSpec& element : step.Types("input")) {
    if (!vector.dtype && element.dtype && IsInteger(*element.dtype) == integers) {
      vector.dtype = element.dtype;
    }
  }
  return vector;
}

const OpRegistration kSplitOp(OpDefinition<v1::SplitDedupDataRequest>{
    .needs = kStateless,
    .run = RunSplit,
    .check = CheckSplit,
    .output_type = SplitType,
    .work = DedupWork<v1::SplitDedupDataRequest>,
});

}  // namespace
}  // namespace tensorops::server
