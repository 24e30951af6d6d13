#include <algorithm>
#include <vector>

#include "core/ops/random_stream.h"
#include "core/ops/shuffle.h"
#include "core/tensor/convert.h"
#include "core/tensor/shape.h"
#include "core/tensor/visit.h"
#include "server/ops/op.h"
#include "tensorops/v1/ops.pb.h"

namespace tensorops::server {
namespace {

template <typename To>
absl::StatusOr<std::vector<To>> IntegerList(OpCall& call, std::string_view field,
                                            const google::protobuf::RepeatedField<To>& values) {
  const std::span<const Tensor> supplied = call.Supplied(field);
  const size_t size = supplied.empty() ? SpanOf(values).size() : supplied[0].size();
  RETURN_IF_ERROR(call.request_budget().Charge(field, size, sizeof(To)));
  if (supplied.empty()) return std::vector<To>(values.begin(), values.end());

  const Tensor& vector = supplied[0];
  if (IsInteger(vector.dtype()) && vector.rank() == 1) {
    if (const absl::StatusOr<Tensor> list = ConvertNumbers(vector, DTypeOf<To>()); list.ok()) {
      return std::vector<To>(list->values<To>().begin(), list->values<To>().end());
    }
  }
  return InvalidArgument("{} is bound to {}, but needs a vector of integers that {} can hold",
                         field, Summary(vector), DTypeName(DTypeOf<To>()));
}

absl::StatusOr<ShuffleOptions> DecodeShuffleOptions(OpCall& call,
                                                    const v1::StatelessShuffleRequest& request) {
  if (!v1::RngAlgorithm_IsValid(request.alg())) {
    return InvalidArgument("alg is {}, but needs to be 1 (Philox), 2 (ThreeFry) or 3 (auto-select)",
                           static_cast<int>(request.alg()));
  }
  const bool threefry = request.alg() == v1::RNG_ALGORITHM_THREEFRY;
  ShuffleOptions options{.alg = threefry ? RngAlgorithm::kThreeFry : RngAlgorithm::kPhilox,
                         .return_permutation = request.return_permutation()};
  ASSIGN_OR_RETURN(options.seed, IntegerList(call, "seed", request.seed()));
  ASSIGN_OR_RETURN(options.key, IntegerList(call, "key", request.key()));
  ASSIGN_OR_RETURN(options.counter, IntegerList(call, "counter", request.counter()));
  return options;
}

absl::Status RunShuffle(OpCall& call, const v1::StatelessShuffleRequest& request) {
  using Response = v1::StatelessShuffleResponse;
  ASSIGN_OR_RETURN(const ShuffleOptions options, DecodeShuffleOptions(call, request));
  ASSIGN_OR_RETURN(const Tensor value, call.Input("value", request.value()));
  ASSIGN_OR_RETURN(const ShuffleResult result, StatelessShuffle(call.context(), value, options));
  RETURN_IF_ERROR(call.Give(Response::kOutputFieldNumber, result.output));
  if (!result.permutation) return absl::OkStatus();
  return call.Give(Response::kPermutationFieldNumber, *result.permutation);
}

absl::Status CheckShuffle(const KnownStep& step, const v1::StatelessShuffleRequest& request) {
  RETURN_IF_ERROR(step.Require({"value"}));
  ASSIGN_OR_RETURN(ShuffleOptions options, DecodeShuffleOptions(step.constants(), request));
  for (const std::string_view field : {"seed", "key", "counter"}) {
    RETURN_IF_ERROR(step.CheckVectors(field, /*of_floats=*/false));
  }
  // Any numbers will do for the bound lists, to check the constant ones and how they combine.
  const auto stand_in = [&](std::string_view field, auto& list, int64_t usual_length) {
    if (!step.IsBound(field)) return;
    const int64_t length = step.Type(field).shape.value_or(Shape{-1}).front();
    list.resize(static_cast<size_t>(length == -1 ? usual_length : std::min<int64_t>(length, 16)));
  };
  stand_in("seed", options.seed, 2);
  stand_in("key", options.key, 1);
  stand_in("counter", options.counter, 2);
  return StreamFor(options).status();
}

absl::StatusOr<ValueSpec> ShuffleType(const KnownStep& step,
                                      const v1::StatelessShuffleRequest& request,
                                      OutputField output) {
  ValueSpec value = step.Type("value");
  if (output.field_number == v1::StatelessShuffleResponse::kOutputFieldNumber) return value;
  if (!request.return_permutation()) {
    return InvalidArgument("the step gives no permutation unless it sets return_permutation");
  }
  const int64_t rows = !value.shape ? -1 : value.shape->empty() ? 0 : value.shape->front();
  return ValueSpec{DType::kInt64, Shape{rows}};
}

Work ShuffleWork(const KnownStep& step, const v1::StatelessShuffleRequest&) {
  const ValueSpec value = step.Type("value");
  const int64_t rows = value.shape && !value.shape->empty() ? value.shape->front() : 0;
  return {.nanoseconds = 8 * static_cast<double>(rows), .offloadable_bytes = MostBytes(value)};
}

const OpRegistration kShuffleOp(OpDefinition<v1::StatelessShuffleRequest>{
    .needs = kStateless,
    .run = RunShuffle,
    .check = CheckShuffle,
    .output_type = ShuffleType,
    .work = ShuffleWork,
});

}  // namespace
}  // namespace tensorops::server
