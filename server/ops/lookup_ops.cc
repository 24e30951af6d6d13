#include <utility>

#include "core/maps/map_rules.h"
#include "core/maps/pooling.h"
#include "core/tensor/shape.h"
#include "server/ops/op.h"
#include "tensorops/v1/maps.pb.h"
#include "wire/tensor_decoder.h"

namespace tensorops::server {
namespace {

absl::Status RunLookup(OpCall& call, const v1::TensorMapLookupRequest& request) {
  ASSIGN_OR_RETURN(const Tensor key, call.Input("key", request.key()));
  ASSIGN_OR_RETURN(const auto dtype,
                   wire::DecodeOptionalDType("value_dtype", request.value_dtype()));
  Tensor value;
  const auto look_up = [&](const Map& map) {
    ASSIGN_OR_RETURN(value, LookupOne(call.context(), map, key, dtype, call.counts()));
    return absl::OkStatus();
  };
  ASSIGN_OR_RETURN(const uint64_t position, call.ReadMap(look_up));
  v1::TensorMapLookupResponse others;
  others.set_position(position);
  call.GiveOtherFields(others);
  return call.Give(v1::TensorMapLookupResponse::kValueFieldNumber, value);
}

absl::Status CheckLookup(const KnownStep& step, const v1::TensorMapLookupRequest& request) {
  RETURN_IF_ERROR(CheckMapName("map_name", request.map_name()));
  RETURN_IF_ERROR(step.Require({"key"}));
  return wire::DecodeOptionalDType("value_dtype", request.value_dtype()).status();
}

absl::StatusOr<ValueSpec> LookupType(const KnownStep& step,
                                     const v1::TensorMapLookupRequest& request, OutputField) {
  if (step.map() != nullptr) return ValueSpec::Of(step.map()->value);
  return ValueSpec{DTypeFromNumber(request.value_dtype())};
}

// An untyped map's value may be a list of short strings, each of which is decoded and encoded.
Work LookupWork(const KnownStep& step, const v1::TensorMapLookupRequest&) {
  return {step.value_bytes() * (step.map() == nullptr ? 8 : 0.1)};
}

const OpRegistration kLookupOp(OpDefinition<v1::TensorMapLookupRequest>{
    .needs = kSmallRead,
    .run = RunLookup,
    .check = CheckLookup,
    .output_type = LookupType,
    .work = LookupWork,
});

// Without its tensors. None if the lookup is not pooled. `shapes_bags` tells that row_splits or
// skip_key is given.
absl::StatusOr<std::optional<Pooling>> DecodePooling(const v1::BatchLookupRequest& request,
                                                     bool shapes_bags, bool has_weights) {
  if (!v1::Combiner_IsValid(request.combiner())) {
    return InvalidArgument(
        "combiner is {}, but needs to be 1 (sum), 2 (mean), 3 (sqrtn) or 4 (max)",
        static_cast<int>(request.combiner()));
  }
  if (!v1::Arithmetic_IsValid(request.arithmetic())) {
    return InvalidArgument("arithmetic is {}, but needs to be 0 or 1 (PyTorch's)",
                           static_cast<int>(request.arithmetic()));
  }
  if (request.combiner() == v1::COMBINER_UNSPECIFIED) {
    if (!shapes_bags && !has_weights) return std::optional<Pooling>();
    return InvalidArgument("{} need a combiner, but it is unset",
                           shapes_bags ? "row_splits and skip_key" : "weights");
  }
  const Pooling pooling = {.combiner = static_cast<Combiner>(request.combiner()),
                           .arithmetic = static_cast<Arithmetic>(request.arithmetic())};
  RETURN_IF_ERROR(CheckPoolingRule(pooling.combiner, pooling.arithmetic, has_weights));
  return std::optional(pooling);
}

absl::Status BothKindsOfBags() { return InvalidArgument("give row_splits or offsets, not both"); }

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
  if (step.Has("offsets")) {
    const std::optional<Shape> offsets = step.Type("offsets").shape;
    return Shape{offsets && offsets->size() == 1 ? offsets->front() : -1};
  }
  if (!step.Has("row_splits")) return Shape(batch->begin(), batch->end() - 1);
  const std::optional<Shape> splits = step.Type("row_splits").shape;
  return Shape{splits && splits->size() == 1 && splits->front() > 0 ? splits->front() - 1 : -1};
}

absl::Status RunBatchLookup(OpCall& call, const v1::BatchLookupRequest& request) {
  using Response = v1::BatchLookupResponse;
  ASSIGN_OR_RETURN(const Tensor keys, call.Input("keys", request.keys()));
  ASSIGN_OR_RETURN(
      const auto fallback,
      call.OptionalInput("default_value", request.has_default_value(), request.default_value()));
  ASSIGN_OR_RETURN(auto row_splits, call.OptionalInput("row_splits", request.has_row_splits(),
                                                       request.row_splits()));
  ASSIGN_OR_RETURN(const auto offsets,
                   call.OptionalInput("offsets", request.has_offsets(), request.offsets()));
  if (offsets) {
    if (row_splits) return BothKindsOfBags();
    ASSIGN_OR_RETURN(row_splits, SplitsOfOffsets(*offsets, keys, call.context().budget()));
  }
  ASSIGN_OR_RETURN(auto skip_key,
                   call.OptionalInput("skip_key", request.has_skip_key(), request.skip_key()));
  ASSIGN_OR_RETURN(auto weights,
                   call.OptionalInput("weights", request.has_weights(), request.weights()));
  ASSIGN_OR_RETURN(std::optional<Pooling> pooling,
                   DecodePooling(request, row_splits || skip_key, weights.has_value()));
  if (pooling) {
    pooling->row_splits = std::move(row_splits);
    pooling->skip_key = std::move(skip_key);
    pooling->weights = std::move(weights);
  }
  LookupResult result;
  Response others;
  const auto look_up = [&](const Map& map) {
    result = {};
    others.set_map_id(map.id());
    ASSIGN_OR_RETURN(result,
                     BatchLookup(call.context(), map, keys, fallback, call.counts(), pooling));
    return absl::OkStatus();
  };
  ASSIGN_OR_RETURN(const uint64_t position, call.ReadMap(look_up));
  RETURN_IF_ERROR(call.Give(Response::kFoundFieldNumber, result.found));
  RETURN_IF_ERROR(call.Give(Response::kValuesFieldNumber, result.values));
  others.set_position(position);
  call.GiveOtherFields(others);
  return absl::OkStatus();
}

absl::Status CheckOneForEachKey(const KnownStep& step) {
  const std::optional<Shape> batch = BatchShape(step);
  if (!batch) return absl::OkStatus();
  const auto check = [&](std::string_view field, Shape needed) {
    const std::optional<Shape> given = step.Type(field).shape;
    if (!given || MergeSizes(needed, *given)) return absl::OkStatus();
    return InvalidArgument("{} has the shape {}, but one for each key needs {}", field,
                           ShapeText(*given), ShapeText(needed));
  };
  RETURN_IF_ERROR(check("weights", *batch));
  const Shape& row = step.map()->value.shape;
  const bool is_one = step.Type("default_value").shape.value_or(Shape()).size() <= row.size();
  return is_one ? absl::OkStatus() : check("default_value", Concatenate(*batch, row));
}

absl::Status CheckBatchLookup(const KnownStep& step, const v1::BatchLookupRequest& request) {
  RETURN_IF_ERROR(CheckMapName("map_name", request.map_name()));
  RETURN_IF_ERROR(step.Require({"keys"}));
  RETURN_IF_ERROR(step.CheckVectors("row_splits", /*of_floats=*/false));
  RETURN_IF_ERROR(step.CheckVectors("offsets", /*of_floats=*/false));
  if (step.Has("row_splits") && step.Has("offsets")) return BothKindsOfBags();
  const bool shapes_bags = step.Has("row_splits") || step.Has("offsets") || step.Has("skip_key");
  if (const std::optional<DType> dtype = step.Type("weights").dtype;
      dtype && dtype != DType::kFloat) {
    return InvalidArgument("weights is {}, but needs DT_FLOAT", DTypeName(*dtype));
  }
  RETURN_IF_ERROR(CheckOneForEachKey(step));
  return DecodePooling(request, shapes_bags, step.Has("weights")).status();
}

absl::StatusOr<ValueSpec> BatchLookupType(const KnownStep& step,
                                          const v1::BatchLookupRequest& request,
                                          OutputField output) {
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

Work BatchLookupWork(const KnownStep& step, const v1::BatchLookupRequest&) {
  return {step.Elements("keys") * (10 + 0.1 * step.value_bytes())};
}

const OpRegistration kBatchLookupOp(OpDefinition<v1::BatchLookupRequest>{
    .needs = kSmallRead,
    .run = RunBatchLookup,
    .check = CheckBatchLookup,
    .output_type = BatchLookupType,
    .work = BatchLookupWork,
    .row_fields = {"keys", "weights"},
});

}  // namespace
}  // namespace tensorops::server
