#include "server/pipelines/forecasts.h"

#include <algorithm>
#include <initializer_list>
#include <optional>

#include "core/base/status.h"
#include "core/maps/map_rules.h"
#include "core/ops/bucketize.h"
#include "core/ops/dedup.h"
#include "core/ops/random_stream.h"
#include "core/ops/tuple_mask.h"
#include "core/tensor/builder.h"
#include "core/tensor/shape.h"
#include "core/tensor/visit.h"
#include "wire/tensor_decoder.h"

namespace tensorops::server {
namespace {

absl::Status Require(const KnownStep& step, std::initializer_list<std::string_view> fields) {
  for (const std::string_view field : fields) {
    if (!step.fields.Has(field)) return InvalidArgument("{} is neither bound nor given", field);
  }
  return absl::OkStatus();
}

// For a field that takes lists of numbers.
absl::Status CheckVectors(const KnownStep& step, std::string_view field, bool of_floats) {
  for (const ValueSpec& spec : step.fields.Specs(field, step.forecast)) {
    const std::string_view needed = of_floats ? "a DT_FLOAT vector" : "a vector of integers";
    if (spec.dtype && (of_floats ? spec.dtype != DType::kFloat : !IsInteger(*spec.dtype))) {
      return InvalidArgument("{} is {}, but needs {}", field, DTypeName(*spec.dtype), needed);
    }
    if (spec.shape && spec.shape->size() != 1) {
      return InvalidArgument("{} has the shape {}, but needs {}", field, ShapeText(*spec.shape),
                             needed);
    }
  }
  return absl::OkStatus();
}

// None if the mask is bound, or too long to read again for each reference to the step.
absl::StatusOr<std::optional<TupleMask>> ConstantMask(const KnownStep& step,
                                                      const v1::EmbeddingConfig& config) {
  const std::span<const Tensor> constant = step.fields.Constant("tuple_mask");
  if (constant.empty() || constant[0].size() > 2 * Pipeline::kMostBindings) {
    return std::optional<TupleMask>();
  }
  ASSIGN_OR_RETURN(const TupleMask mask,
                   TupleMask::Create(constant[0], DecodeDedupOptions(config).spmd_cores));
  return std::optional(mask);
}

// The shape of `keys` less the axes of one key.
std::optional<Shape> BatchShape(const KnownStep& step) {
  std::optional<Shape> shape = step.Spec("keys").shape;
  const MapSpec* const map = step.forecast.map;
  if (!shape || map == nullptr || shape->size() < map->key.shape.size()) return std::nullopt;
  shape->resize(shape->size() - map->key.shape.size());
  return shape;
}

// None if the batch cannot be pooled; the run will say why.
std::optional<Shape> BagShape(const KnownStep& step, const std::optional<Shape>& batch) {
  if (!batch || batch->empty()) return std::nullopt;
  if (!step.fields.Has("row_splits")) return Shape(batch->begin(), batch->end() - 1);
  const std::optional<Shape> splits = step.Spec("row_splits").shape;
  return Shape{splits && splits->size() == 1 && splits->front() > 0 ? splits->front() - 1 : -1};
}

}  // namespace

absl::Status CheckOp(const KnownStep& step, const v1::BucketizeRequest& request) {
  RETURN_IF_ERROR(Require(step, {"input"}));
  RETURN_IF_ERROR(CheckVectors(step, "boundaries", /*of_floats=*/true));
  RETURN_IF_ERROR(CheckVectors(step, "column_boundaries", /*of_floats=*/true));
  const size_t columns = step.fields.Specs("column_boundaries", step.forecast).size() +
                         static_cast<size_t>(request.column_boundaries_size());
  if (columns != 0 && (step.fields.IsBound("boundaries") || !request.boundaries().empty())) {
    return InvalidArgument("got both boundaries and column_boundaries, but just one is needed");
  }
  const ValueSpec input = step.Spec("input");
  if (columns != 0 && input.shape &&
      (input.shape->empty() ||
       (input.shape->back() != -1 && static_cast<size_t>(input.shape->back()) != columns))) {
    return InvalidArgument("column_boundaries has {} lists, which do not suit the input's shape {}",
                           columns, ShapeText(*input.shape));
  }
  if (!input.dtype) return absl::OkStatus();
  // The op itself knows best which dtypes it takes.
  OpContext context;
  return Bucketize(context, TensorBuilder(*input.dtype, {0}, 0).Finish(), {}).status();
}

absl::StatusOr<ValueSpec> InferOp(const KnownStep& step, const v1::BucketizeRequest&, ResultPlace) {
  return ValueSpec{DType::kInt32, step.Spec("input").shape};
}

absl::Status CheckOp(const KnownStep& step, const v1::StatelessShuffleRequest& request) {
  RETURN_IF_ERROR(Require(step, {"value"}));
  ASSIGN_OR_RETURN(ShuffleOptions options, DecodeShuffleOptions(step.constants, request));
  for (const std::string_view field : {"seed", "key", "counter"}) {
    RETURN_IF_ERROR(CheckVectors(step, field, /*of_floats=*/false));
  }
  // Any numbers will do for the bound lists, to check the constant ones and how they combine.
  const auto stand_in = [&](std::string_view field, auto& list, int64_t usual_length) {
    if (!step.fields.IsBound(field)) return;
    const int64_t length = step.Spec(field).shape.value_or(Shape{-1}).front();
    list.resize(static_cast<size_t>(length == -1 ? usual_length : std::min<int64_t>(length, 16)));
  };
  stand_in("seed", options.seed, 2);
  stand_in("key", options.key, 1);
  stand_in("counter", options.counter, 2);
  return StreamFor(options).status();
}

absl::StatusOr<ValueSpec> InferOp(const KnownStep& step, const v1::StatelessShuffleRequest& request,
                                  ResultPlace result) {
  ValueSpec value = step.Spec("value");
  if (result.field_number == v1::StatelessShuffleResponse::kOutputFieldNumber) return value;
  if (!request.return_permutation()) {
    return InvalidArgument("the step gives no permutation unless it sets return_permutation");
  }
  const int64_t rows = !value.shape ? -1 : value.shape->empty() ? 0 : value.shape->front();
  return ValueSpec{DType::kInt64, Shape{rows}};
}

absl::Status CheckOp(const KnownStep& step, const v1::MergeDedupDataRequest& request) {
  RETURN_IF_ERROR(Require(step, {"integer_tensor", "float_tensor", "tuple_mask"}));
  const ValueSpec integers = step.Spec("integer_tensor");
  const ValueSpec floats = step.Spec("float_tensor");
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

absl::StatusOr<ValueSpec> InferOp(const KnownStep& step, const v1::MergeDedupDataRequest& request,
                                  ResultPlace result) {
  ASSIGN_OR_RETURN(const std::optional<TupleMask> mask, ConstantMask(step, request.config()));
  if (!mask) return ValueSpec{.shape = Shape{-1}};
  if (result.element >= mask->tuple_size()) {
    return InvalidArgument("element {} is wanted, but the step's tuple_mask gives {}",
                           result.element, mask->tuple_size());
  }
  const auto [kind, length] = (*mask)[result.element];
  return ValueSpec{step.Spec(kind == TupleMask::kInteger ? "integer_tensor" : "float_tensor").dtype,
                   Shape{static_cast<int64_t>(length)}};
}

absl::Status CheckOp(const KnownStep& step, const v1::SplitDedupDataRequest& request) {
  RETURN_IF_ERROR(Require(step, {"tuple_mask"}));
  ASSIGN_OR_RETURN(const DedupOptions options, DecodeSplitOptions(request));
  RETURN_IF_ERROR(CheckDedupDTypes(options.integer_type, options.float_type));
  return ConstantMask(step, request.config()).status();
}

absl::StatusOr<ValueSpec> InferOp(const KnownStep& step, const v1::SplitDedupDataRequest& request,
                                  ResultPlace result) {
  const bool integers =
      result.field_number == v1::SplitDedupDataResponse::kIntegerTensorFieldNumber;
  ASSIGN_OR_RETURN(const DedupOptions options, DecodeSplitOptions(request));
  ASSIGN_OR_RETURN(const std::optional<TupleMask> mask, ConstantMask(step, request.config()));
  const TupleMask::Kind kind = integers ? TupleMask::kInteger : TupleMask::kFloat;
  ValueSpec vector = {integers ? options.integer_type : options.float_type,
                      Shape{mask ? static_cast<int64_t>(mask->total(kind)) : -1}};
  for (const ValueSpec& element : step.fields.Specs("input", step.forecast)) {
    if (!vector.dtype && element.dtype && IsInteger(*element.dtype) == integers) {
      vector.dtype = element.dtype;
    }
  }
  return vector;
}

absl::Status CheckOp(const KnownStep& step, const v1::TensorMapLookupRequest& request) {
  RETURN_IF_ERROR(CheckMapName("map_name", request.map_name()));
  RETURN_IF_ERROR(Require(step, {"key"}));
  return wire::DecodeOptionalDType("value_dtype", request.value_dtype()).status();
}

absl::StatusOr<ValueSpec> InferOp(const KnownStep& step, const v1::TensorMapLookupRequest& request,
                                  ResultPlace) {
  if (step.forecast.map != nullptr) return ValueSpec::Of(step.forecast.map->value);
  return ValueSpec{DTypeFromNumber(request.value_dtype())};
}

absl::Status CheckOp(const KnownStep& step, const v1::BatchLookupRequest& request) {
  RETURN_IF_ERROR(CheckMapName("map_name", request.map_name()));
  RETURN_IF_ERROR(Require(step, {"keys"}));
  RETURN_IF_ERROR(CheckVectors(step, "row_splits", /*of_floats=*/false));
  const bool shapes_bags = step.fields.Has("row_splits") || step.fields.Has("skip_key");
  return DecodeCombiner(request.combiner(), shapes_bags).status();
}

absl::StatusOr<ValueSpec> InferOp(const KnownStep& step, const v1::BatchLookupRequest& request,
                                  ResultPlace result) {
  const std::optional<Shape> batch = BatchShape(step);
  if (result.field_number == v1::BatchLookupResponse::kFoundFieldNumber) {
    return ValueSpec{DType::kBool, batch};
  }
  const bool pooled = request.combiner() != v1::COMBINER_UNSPECIFIED;
  ValueSpec values;
  if (pooled) values.dtype = DType::kFloat;
  if (const MapSpec* const map = step.forecast.map) {
    if (!pooled) values.dtype = map->value.dtype;
    if (const std::optional<Shape> rows = pooled ? BagShape(step, batch) : batch) {
      values.shape = Concatenate(*rows, map->value.shape);
    }
  }
  return values;
}

}  // namespace tensorops::server
