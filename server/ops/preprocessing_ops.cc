#include <utility>

#include "core/ops/preprocessing/ops.h"
#include "core/pipeline/pipeline.h"
#include "core/tensor/shape.h"
#include "core/tensor/visit.h"
#include "server/ops/op.h"
#include "tensorops/v1/ops.pb.h"
#include "wire/tensor_decoder.h"

namespace tensorops::server {
namespace {

// The nanoseconds that an op spends on each element of its `input`, and on each byte of a string.
struct Rate {
  double element;
  double string_byte = 0;
};

// An op with one output, whose type function is also its check.
template <typename Request>
OpRegistration FeatureOp(absl::StatusOr<Tensor> (*run)(OpCall&, const Request&),
                         absl::StatusOr<ValueSpec> (*type)(const KnownStep&, const Request&),
                         Rate rate) {
  return OpRegistration(OpDefinition<Request>{
      .needs = kStateless,
      .run =
          [run](OpCall& call, const Request& request) {
            ASSIGN_OR_RETURN(const Tensor output, run(call, request));
            return call.Give(v1::HashResponse::kOutputFieldNumber, output);
          },
      .check = [type](const KnownStep& step,
                      const Request& request) { return type(step, request).status(); },
      .output_type = [type](const KnownStep& step, const Request& request,
                            OutputField) { return type(step, request); },
      .work =
          [rate](const KnownStep& step, const Request&) {
            return Work{step.Elements("input") *
                        (rate.element + rate.string_byte * step.string_bytes())};
          },
      .row_fields = {"input"},
  });
}

// The tensors of the repeated `input`: those supplied, or else those decoded into `decoded`.
template <typename Request>
absl::StatusOr<std::span<const Tensor>> InputList(OpCall& call, const Request& request,
                                                  std::vector<Tensor>& decoded) {
  if (const std::span<const Tensor> supplied = call.Supplied("input"); !supplied.empty()) {
    return supplied;
  }
  ASSIGN_OR_RETURN(decoded, call.Inputs("input", request.input()));
  return std::span<const Tensor>(decoded);
}

// Where the list may go on, a last element of which nothing is known stands for the rest.
std::vector<ValueSpec> InputListTypes(const KnownStep& step) {
  std::vector<ValueSpec> types = step.Types("input");
  const bool may_be_whole_list = types.size() == 1 && !types[0].dtype && !types[0].shape;
  if (may_be_whole_list || types.size() >= Pipeline::kMostParts) types.emplace_back();
  return types;
}

absl::StatusOr<HashOptions> DecodeHashOptions(OpCall& call, const v1::HashRequest& request) {
  HashOptions options = {.num_bins = request.num_bins(), .modulo = request.modulo()};
  std::span<const uint64_t> salt = SpanOf(request.salt());
  Tensor bound;
  if (const std::span<const Tensor> supplied = call.Supplied("salt"); !supplied.empty()) {
    if (!IsInteger(supplied[0].dtype()) || supplied[0].shape() != Shape{2}) {
      return InvalidArgument("salt is bound to {}, but needs 2 integers", TypeText(supplied[0]));
    }
    ASSIGN_OR_RETURN(bound, Cast(call.context(), supplied[0], DType::kUint64));
    salt = bound.values<uint64_t>();
  }
  if (salt.empty()) return options;
  if (salt.size() != 2) return InvalidArgument("salt needs 2 elements, but has {}", salt.size());
  options.salt = std::array{salt[0], salt[1]};
  return options;
}

absl::StatusOr<Tensor> RunHash(OpCall& call, const v1::HashRequest& request) {
  ASSIGN_OR_RETURN(HashOptions options, DecodeHashOptions(call, request));
  ASSIGN_OR_RETURN(options.mask_value, call.OptionalInput("mask_value", request.has_mask_value(),
                                                          request.mask_value()));
  ASSIGN_OR_RETURN(const Tensor input, call.Input("input", request.input()));
  return Hash(call.context(), input, options);
}

absl::StatusOr<ValueSpec> TypeOfHash(const KnownStep& step, const v1::HashRequest& request) {
  RETURN_IF_ERROR(step.Require({"input"}));
  RETURN_IF_ERROR(step.CheckVectors("salt", /*of_floats=*/false));
  ASSIGN_OR_RETURN(HashOptions options, DecodeHashOptions(step.constants(), request));
  if (step.IsBound("salt")) options.salt.emplace();
  return HashType(step.Type("input"), step.Type("mask_value"), options);
}

absl::StatusOr<Tensor> RunCross(OpCall& call, const v1::CrossRequest& request) {
  std::vector<Tensor> decoded;
  ASSIGN_OR_RETURN(const std::span<const Tensor> inputs, InputList(call, request, decoded));
  return Cross(call.context(), inputs, request.num_bins());
}

absl::StatusOr<ValueSpec> TypeOfCross(const KnownStep& step, const v1::CrossRequest& request) {
  const std::vector<ValueSpec> types = InputListTypes(step);
  return CrossType(
      types.size(), [&](size_t i) { return types[i]; }, request.num_bins());
}

absl::StatusOr<Tensor> RunNormalize(OpCall& call, const v1::NormalizeRequest& request) {
  ASSIGN_OR_RETURN(const Tensor input, call.Input("input", request.input()));
  ASSIGN_OR_RETURN(const Tensor mean, call.Input("mean", request.mean()));
  ASSIGN_OR_RETURN(const Tensor variance, call.Input("variance", request.variance()));
  return Normalize(call.context(), input, mean, variance);
}

absl::StatusOr<ValueSpec> TypeOfNormalize(const KnownStep& step, const v1::NormalizeRequest&) {
  RETURN_IF_ERROR(step.Require({"input", "mean", "variance"}));
  return NormalizeType(step.Type("input"), step.Type("mean"), step.Type("variance"));
}

absl::StatusOr<Tensor> RunRescale(OpCall& call, const v1::RescaleRequest& request) {
  ASSIGN_OR_RETURN(const Tensor input, call.Input("input", request.input()));
  ASSIGN_OR_RETURN(const Tensor scale, call.Input("scale", request.scale()));
  ASSIGN_OR_RETURN(const Tensor offset, call.Input("offset", request.offset()));
  return Rescale(call.context(), input, scale, offset);
}

absl::StatusOr<ValueSpec> TypeOfRescale(const KnownStep& step, const v1::RescaleRequest&) {
  RETURN_IF_ERROR(step.Require({"input", "scale", "offset"}));
  return RescaleType(step.Type("input"), step.Type("scale"), step.Type("offset"));
}

absl::StatusOr<Tensor> RunEncode(OpCall& call, const v1::EncodeRequest& request) {
  ASSIGN_OR_RETURN(const Tensor input, call.Input("input", request.input()));
  return Encode(call.context(), input, request.num_tokens(),
                static_cast<EncodeMode>(request.mode()));
}

absl::StatusOr<ValueSpec> TypeOfEncode(const KnownStep& step, const v1::EncodeRequest& request) {
  RETURN_IF_ERROR(step.Require({"input"}));
  return EncodeType(step.Type("input"), request.num_tokens(),
                    static_cast<EncodeMode>(request.mode()));
}

TokenizeOptions DecodeTokenizeOptions(const v1::TokenizeRequest& request) {
  return {.lower = request.lower(),
          .strip_punctuation = request.strip_punctuation(),
          .split = static_cast<TextSplit>(request.split()),
          .ngrams = std::vector<int32_t>(request.ngrams().begin(), request.ngrams().end()),
          .length = request.length()};
}

absl::StatusOr<Tensor> RunTokenize(OpCall& call, const v1::TokenizeRequest& request) {
  ASSIGN_OR_RETURN(const Tensor input, call.Input("input", request.input()));
  return Tokenize(call.context(), input, DecodeTokenizeOptions(request));
}

absl::StatusOr<ValueSpec> TypeOfTokenize(const KnownStep& step,
                                         const v1::TokenizeRequest& request) {
  RETURN_IF_ERROR(step.Require({"input"}));
  if (step.IsBound("ngrams")) return InvalidArgument("ngrams is bound, but must be a constant");
  return TokenizeType(step.Type("input"), DecodeTokenizeOptions(request));
}

absl::StatusOr<Tensor> RunConcat(OpCall& call, const v1::ConcatRequest& request) {
  std::vector<Tensor> decoded;
  ASSIGN_OR_RETURN(const std::span<const Tensor> inputs, InputList(call, request, decoded));
  return Concat(call.context(), inputs, request.flatten());
}

absl::StatusOr<ValueSpec> TypeOfConcat(const KnownStep& step, const v1::ConcatRequest& request) {
  const std::vector<ValueSpec> types = InputListTypes(step);
  return ConcatType(
      types.size(), [&](size_t i) { return types[i]; }, request.flatten());
}

absl::StatusOr<Tensor> RunCast(OpCall& call, const v1::CastRequest& request) {
  ASSIGN_OR_RETURN(const DType dtype, wire::DecodeDType("dtype", request.dtype()));
  ASSIGN_OR_RETURN(const Tensor input, call.Input("input", request.input()));
  return Cast(call.context(), input, dtype);
}

absl::StatusOr<ValueSpec> TypeOfCast(const KnownStep& step, const v1::CastRequest& request) {
  RETURN_IF_ERROR(step.Require({"input"}));
  ASSIGN_OR_RETURN(const DType dtype, wire::DecodeDType("dtype", request.dtype()));
  return CastType(step.Type("input"), dtype);
}

const OpRegistration kFeatureOps[] = {
    FeatureOp(RunHash, TypeOfHash, {.element = 30, .string_byte = 1}),
    FeatureOp(RunCross, TypeOfCross, {.element = 6, .string_byte = 0.3}),
    FeatureOp(RunNormalize, TypeOfNormalize, {.element = 2}),
    FeatureOp(RunRescale, TypeOfRescale, {.element = 2}),
    FeatureOp(RunEncode, TypeOfEncode, {.element = 5}),
    FeatureOp(RunTokenize, TypeOfTokenize, {.element = 40, .string_byte = 5}),
    FeatureOp(RunConcat, TypeOfConcat, {.element = 0.5}),
    FeatureOp(RunCast, TypeOfCast, {.element = 2}),
};

}  // namespace
}  // namespace tensorops::server
