#include <utility>

#include "core/maps/map_rules.h"
#include "core/tensor/shape.h"
#include "server/ops/op.h"
#include "tensorops/v1/maps.pb.h"
#include "wire/tensor_decoder.h"

namespace tensorops::server {
namespace {

absl::Status RunLookup(OpCall& call, const v1::TensorMapLookupRequest& request) {
  ASSIGN_OR_RETURN(const Map* const map, call.OpenMap(request.map_name()));
  ASSIGN_OR_RETURN(const Tensor key, call.Input("key", request.key()));
  ASSIGN_OR_RETURN(const auto dtype,
                   wire::DecodeOptionalDType("value_dtype", request.value_dtype()));
  ASSIGN_OR_RETURN(const Tensor value, LookupOne(call.context(), *map, key, dtype, call.counts()));
  return call.Give(v1::TensorMapLookupResponse::kValueFieldNumber, value);
}

absl::Status CheckLookup(const KnownStep& step, const v1::TensorMapLookupRequest& request) {
  RETURN_IF_ERROR(CheckMapName("map_name", request.map_name()));
  RETURN_IF_ERROR(step.Require({"key"}));
  return wire::DecodeOptionalDType("value_dtype", request.value_dtype()).status();
}

absl::StatusOr<ValueSpec> LookupType(const KnownStep& step,
                                     const v1::TensorMapLookupRequest& request, OutputPlace) {
  if (step.map() != nullptr) return ValueSpec::Of(step.map()->value);
  return ValueSpec{DTypeFromNumber(request.value_dtype())};
}

const OpRegistration kLookupOp(OpDefinition<v1::TensorMapLookupRequest>{
    .needs = kSmallRead,
    .run = RunLookup,
    .check = CheckLookup,
    .output_type = LookupType,
});

// None if the lookup is not pooled. `shapes_bags` tells that row_splits or skip_key is given.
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

// The shape of `keys` less the axes of one key.
std::optional<Shape> BatchShape(const KnownStep& step) {
  std::optional<Shape> shape = step.Type("keys").shape;
  const MapSpec* const map = step.map();
  if (!shape || map == nullptr || shape->size() < map->key.shape.size()) return std::nullopt;
  shape->resize(shape->size() - map->key.shape.size());
  return shape;
}

// None if the batch cannot be pooled; the run will say why.
std::optional<Shape> BagShape(const KnownStep& step, const std::optional<Shape>& batch) {
  if (!batch || batch->empty()) return std::nullopt;
  if (!step.Has("row_splits")) return Shape(batch->begin(), batch->end() - 1);
  const std::optional<Shape> splits = step.Type("row_splits").shape;
  return Shape{splits && splits->size() == 1 && splits->front() > 0 ? splits->front() - 1 : -1};
}

absl::Status RunBatchLookup(OpCall& call, const v1::BatchLookupRequest& request) {
  using Response = v1::BatchLookupResponse;
  ASSIGN_OR_RETURN(const Map* const map, call.OpenMap(request.map_name()));
  ASSIGN_OR_RETURN(const Tensor keys, call.Input("keys", request.keys()));
  ASSIGN_OR_RETURN(
      const auto fallback,
      call.OptionalInput("default_value", request.has_default_value(), request.default_value()));
  ASSIGN_OR_RETURN(auto row_splits, call.OptionalInput("row_splits", request.has_row_splits(),
                                                       request.row_splits()));
  ASSIGN_OR_RETURN(auto skip_key,
                   call.OptionalInput("skip_key", request.has_skip_key(), request.skip_key()));
  ASSIGN_OR_RETURN(const auto combiner, DecodeCombiner(request.combiner(), row_splits || skip_key));
  std::optional<Pooling> pooling;
  if (combiner) pooling = {*combiner, std::move(row_splits), std::move(skip_key)};
  ASSIGN_OR_RETURN(const LookupResult result,
                   BatchLookup(call.context(), *map, keys, fallback, call.counts(), pooling));
  RETURN_IF_ERROR(call.Give(Response::kFoundFieldNumber, result.found));
  RETURN_IF_ERROR(call.Give(Response::kValuesFieldNumber, result.values));
  Response others;
  others.set_map_id(map->id());
  call.GiveOtherFields(others);
  return absl::OkStatus();
}

absl::Status CheckBatchLookup(const KnownStep& step, const v1::BatchLookupRequest& request) {
  RETURN_IF_ERROR(CheckMapName("map_name", request.map_name()));
  RETURN_IF_ERROR(step.Require({"keys"}));
  RETURN_IF_ERROR(step.CheckVectors("row_splits", /*of_floats=*/false));
  const bool shapes_bags = step.Has("row_splits") || step.Has("skip_key");
  return DecodeCombiner(request.combiner(), shapes_bags).status();
}

absl::StatusOr<ValueSpec> BatchLookupType(const KnownStep& step,
                                          const v1::BatchLookupRequest& request,
                                          OutputPlace output) {
  const std::optional<Shape> batch = BatchShape(step);
  if (output.field_number == v1::BatchLookupResponse::kFoundFieldNumber) {
    return ValueSpec{DType::kBool, batch};
  }
  const bool pooled = request.combiner() != v1::COMBINER_UNSPECIFIED;
  ValueSpec values;
  if (pooled) values.dtype = DType::kFloat;
  if (const MapSpec* const map = step.map()) {
    if (!pooled) values.dtype = map->value.dtype;
    if (const std::optional<Shape> rows = pooled ? BagShape(step, batch) : batch) {
      values.shape = Concatenate(*rows, map->value.shape);
    }
  }
  return values;
}

const OpRegistration kBatchLookupOp(OpDefinition<v1::BatchLookupRequest>{
    .needs = kSmallRead,
    .run = RunBatchLookup,
    .check = CheckBatchLookup,
    .output_type = BatchLookupType,
});

}  // namespace
}  // namespace tensorops::server
