#include "server/services/read_ops.h"

#include <algorithm>
#include <utility>

#include "core/base/status.h"
#include "core/ops/bucketize.h"
#include "core/ops/dedup.h"
#include "core/ops/shuffle.h"
#include "core/tensor/shape.h"
#include "core/tensor/visit.h"
#include "wire/tensor_decoder.h"

namespace tensorops::server {
namespace {

template <typename T>
std::span<const T> SpanOf(const google::protobuf::RepeatedField<T>& values) {
  return {values.data(), static_cast<size_t>(values.size())};
}

absl::StatusOr<Tensor> TensorField(OpCall& call, std::string_view field,
                                   const v1::Tensor& message) {
  const std::span<const Tensor> supplied = call.Supplied(field);
  return supplied.empty() ? call.Decode(field, message) : supplied[0];
}

absl::StatusOr<std::optional<Tensor>> OptionalField(OpCall& call, std::string_view field,
                                                    bool in_request, const v1::Tensor& message) {
  if (!in_request && call.Supplied(field).empty()) return std::optional<Tensor>();
  ASSIGN_OR_RETURN(Tensor tensor, TensorField(call, field, message));
  return std::optional(std::move(tensor));
}

// Doubles are refused, as rounding them would move values between buckets unnoticed.
absl::StatusOr<std::span<const float>> FloatList(std::string_view field, const Tensor& vector) {
  if (vector.dtype() == DType::kFloat && vector.rank() == 1) return vector.values<float>();
  return InvalidArgument("{} is bound to {}, but needs a DT_FLOAT vector", field, TypeText(vector));
}

template <typename To>
absl::StatusOr<std::vector<To>> IntegerList(OpCall& call, std::string_view field,
                                            const google::protobuf::RepeatedField<To>& values) {
  const std::span<const Tensor> supplied = call.Supplied(field);
  const size_t size = supplied.empty() ? SpanOf(values).size() : supplied[0].size();
  RETURN_IF_ERROR(call.request_budget().Charge(field, size, sizeof(To)));
  if (supplied.empty()) return std::vector<To>(values.begin(), values.end());

  const Tensor& vector = supplied[0];
  return VisitDType(vector.dtype(), [&]<typename From>(From) -> absl::StatusOr<std::vector<To>> {
    if constexpr (kIsInteger<From>) {
      const std::span<const From> from = vector.values<From>();
      const auto fits = [](From value) { return std::in_range<To>(value); };
      if (vector.rank() == 1 && std::all_of(from.begin(), from.end(), fits)) {
        return std::vector<To>(from.begin(), from.end());
      }
    }
    return InvalidArgument("{} is bound to {}, but needs a vector of integers that {} can hold",
                           field, Summary(vector), DTypeName(DTypeOf<To>()));
  });
}

absl::StatusOr<std::vector<Tensor>> DecodeTuple(OpCall& call,
                                                const v1::SplitDedupDataRequest& request) {
  const std::span<const Tensor> supplied = call.Supplied("input");
  const size_t count = supplied.size() + static_cast<size_t>(request.input_size());
  RETURN_IF_ERROR(call.request_budget().Charge("input", count, sizeof(Tensor)));
  std::vector<Tensor> tuple(supplied.begin(), supplied.end());
  if (!tuple.empty()) return tuple;
  tuple.reserve(count);
  for (const v1::Tensor& element : request.input()) {
    ASSIGN_OR_RETURN(Tensor decoded, call.Decode(fmt::format("input[{}]", tuple.size()), element));
    tuple.push_back(std::move(decoded));
  }
  return tuple;
}

}  // namespace

absl::StatusOr<BoundaryLists> DecodeBoundaries(OpCall& call, const v1::BucketizeRequest& request) {
  const std::span<const Tensor> flat = call.Supplied("boundaries");
  const std::span<const Tensor> columns = call.Supplied("column_boundaries");
  BoundaryLists boundaries = {
      .lists = {}, .per_column = !request.column_boundaries().empty() || !columns.empty()};
  if (boundaries.per_column && (!request.boundaries().empty() || !flat.empty())) {
    return InvalidArgument("got both boundaries and column_boundaries, but just one is needed");
  }
  if (!boundaries.per_column && flat.empty()) {
    boundaries.lists.push_back(SpanOf(request.boundaries()));
  }
  for (const auto& column : request.column_boundaries()) {
    boundaries.lists.push_back(SpanOf(column.values()));
  }
  for (const Tensor& vector : boundaries.per_column ? columns : flat) {
    const std::string field = boundaries.per_column
                                  ? fmt::format("column_boundaries.{}", boundaries.lists.size())
                                  : "boundaries";
    ASSIGN_OR_RETURN(const std::span<const float> list, FloatList(field, vector));
    boundaries.lists.push_back(list);
  }
  return boundaries;
}

absl::Status RunOp(OpCall& call, const v1::BucketizeRequest& request) {
  ASSIGN_OR_RETURN(const Tensor input, TensorField(call, "input", request.input()));
  ASSIGN_OR_RETURN(const BoundaryLists boundaries, DecodeBoundaries(call, request));
  ASSIGN_OR_RETURN(const Tensor output,
                   boundaries.per_column ? BucketizeColumns(call.context(), input, boundaries.lists)
                                         : Bucketize(call.context(), input, boundaries.lists[0]));
  return call.Give(v1::BucketizeResponse::kOutputFieldNumber, output);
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

absl::Status RunOp(OpCall& call, const v1::StatelessShuffleRequest& request) {
  using Response = v1::StatelessShuffleResponse;
  ASSIGN_OR_RETURN(const ShuffleOptions options, DecodeShuffleOptions(call, request));
  ASSIGN_OR_RETURN(const Tensor value, TensorField(call, "value", request.value()));
  ASSIGN_OR_RETURN(const ShuffleResult result, StatelessShuffle(call.context(), value, options));
  RETURN_IF_ERROR(call.Give(Response::kOutputFieldNumber, result.output));
  if (!result.permutation) return absl::OkStatus();
  return call.Give(Response::kPermutationFieldNumber, *result.permutation);
}

DedupOptions DecodeDedupOptions(const v1::EmbeddingConfig& config) {
  if (!config.spmd_sharding().enabled()) return {};
  return {.spmd_cores = config.spmd_sharding().num_cores_per_replica()};
}

absl::Status RunOp(OpCall& call, const v1::MergeDedupDataRequest& request) {
  DedupVectors vectors;
  ASSIGN_OR_RETURN(vectors.integer_tensor,
                   TensorField(call, "integer_tensor", request.integer_tensor()));
  ASSIGN_OR_RETURN(vectors.float_tensor, TensorField(call, "float_tensor", request.float_tensor()));
  ASSIGN_OR_RETURN(const Tensor mask, TensorField(call, "tuple_mask", request.tuple_mask()));
  ASSIGN_OR_RETURN(
      const std::vector<Tensor> tuple,
      MergeDedupData(call.context(), vectors, mask, DecodeDedupOptions(request.config())));
  for (const Tensor& element : tuple) {
    RETURN_IF_ERROR(call.Give(v1::MergeDedupDataResponse::kOutputFieldNumber, element));
  }
  return absl::OkStatus();
}

absl::StatusOr<DedupOptions> DecodeSplitOptions(const v1::SplitDedupDataRequest& request) {
  DedupOptions options = DecodeDedupOptions(request.config());
  ASSIGN_OR_RETURN(options.integer_type,
                   wire::DecodeOptionalDType("integer_type", request.integer_type()));
  ASSIGN_OR_RETURN(options.float_type,
                   wire::DecodeOptionalDType("float_type", request.float_type()));
  return options;
}

absl::Status RunOp(OpCall& call, const v1::SplitDedupDataRequest& request) {
  using Response = v1::SplitDedupDataResponse;
  ASSIGN_OR_RETURN(const DedupOptions options, DecodeSplitOptions(request));
  ASSIGN_OR_RETURN(const Tensor mask, TensorField(call, "tuple_mask", request.tuple_mask()));
  ASSIGN_OR_RETURN(const std::vector<Tensor> tuple, DecodeTuple(call, request));
  ASSIGN_OR_RETURN(const DedupVectors vectors,
                   SplitDedupData(call.context(), tuple, mask, options));
  RETURN_IF_ERROR(call.Give(Response::kIntegerTensorFieldNumber, vectors.integer_tensor));
  return call.Give(Response::kFloatTensorFieldNumber, vectors.float_tensor);
}

absl::Status RunOp(OpCall& call, const v1::TensorMapLookupRequest& request) {
  ASSIGN_OR_RETURN(const Map* const map, call.OpenMap(request.map_name()));
  ASSIGN_OR_RETURN(const Tensor key, TensorField(call, "key", request.key()));
  ASSIGN_OR_RETURN(const auto dtype,
                   wire::DecodeOptionalDType("value_dtype", request.value_dtype()));
  ASSIGN_OR_RETURN(const Tensor value, LookupOne(call.context(), *map, key, dtype, call.counts()));
  return call.Give(v1::TensorMapLookupResponse::kValueFieldNumber, value);
}

absl::StatusOr<std::optional<Combiner>> DecodeCombiner(int number, bool shapes_bags) {
  if (number == v1::COMBINER_SUM) return std::optional(Combiner::kSum);
  if (number == v1::COMBINER_MEAN) return std::optional(Combiner::kMean);
  if (number != v1::COMBINER_UNSPECIFIED) {
    return InvalidArgument("combiner is {}, but needs to be 1 (sum) or 2 (mean)", number);
  }
  if (shapes_bags)
    return InvalidArgument("row_splits and skip_key need a combiner, but it is unset");
  return std::optional<Combiner>();
}

absl::Status RunOp(OpCall& call, const v1::BatchLookupRequest& request) {
  using Response = v1::BatchLookupResponse;
  ASSIGN_OR_RETURN(const Map* const map, call.OpenMap(request.map_name()));
  ASSIGN_OR_RETURN(const Tensor keys, TensorField(call, "keys", request.keys()));
  ASSIGN_OR_RETURN(
      const auto fallback,
      OptionalField(call, "default_value", request.has_default_value(), request.default_value()));
  ASSIGN_OR_RETURN(auto row_splits, OptionalField(call, "row_splits", request.has_row_splits(),
                                                  request.row_splits()));
  ASSIGN_OR_RETURN(auto skip_key,
                   OptionalField(call, "skip_key", request.has_skip_key(), request.skip_key()));
  ASSIGN_OR_RETURN(const auto combiner, DecodeCombiner(request.combiner(), row_splits || skip_key));
  std::optional<Pooling> pooling;
  if (combiner) pooling = {*combiner, std::move(row_splits), std::move(skip_key)};
  ASSIGN_OR_RETURN(const LookupResult result,
                   BatchLookup(call.context(), *map, keys, fallback, call.counts(), pooling));
  RETURN_IF_ERROR(call.Give(Response::kFoundFieldNumber, result.found));
  return call.Give(Response::kValuesFieldNumber, result.values);
}

}  // namespace tensorops::server
