#include <memory>
#include <utility>

#include "core/ops/bucketize.h"
#include "core/tensor/builder.h"
#include "core/tensor/shape.h"
#include "server/ops/op.h"
#include "tensorops/v1/ops.pb.h"

namespace tensorops::server {
namespace {

struct BoundaryLists {
  // Views of the request, or of what the call supplies.
  absl::InlinedVector<std::span<const float>, 1> lists;
  bool per_column = false;
};

Subnormals SubnormalsOf(const v1::BucketizeRequest& request) {
  return request.keep_subnormals() ? Subnormals::kKept : Subnormals::kZero;
}

// Doubles are refused, as rounding them would move values between buckets unnoticed.
absl::StatusOr<std::span<const float>> FloatList(std::string_view field, const Tensor& vector) {
  if (vector.dtype() == DType::kFloat && vector.rank() == 1) return vector.values<float>();
  return InvalidArgument("{} is bound to {}, but needs a DT_FLOAT vector", field, TypeText(vector));
}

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

absl::Status RunBucketize(OpCall& call, const v1::BucketizeRequest& request) {
  ASSIGN_OR_RETURN(const Tensor input, call.Input("input", request.input()));
  ASSIGN_OR_RETURN(const BoundaryLists boundaries, DecodeBoundaries(call, request));
  ASSIGN_OR_RETURN(
      const Tensor output,
      boundaries.per_column
          ? BucketizeColumns(call.context(), input, boundaries.lists, SubnormalsOf(request))
          : Bucketize(call.context(), input, boundaries.lists[0], SubnormalsOf(request)));
  return call.Give(v1::BucketizeResponse::kOutputFieldNumber, output);
}

absl::Status CheckBucketize(const KnownStep& step, const v1::BucketizeRequest& request) {
  RETURN_IF_ERROR(step.Require({"input"}));
  RETURN_IF_ERROR(step.CheckVectors("boundaries", /*of_floats=*/true));
  RETURN_IF_ERROR(step.CheckVectors("column_boundaries", /*of_floats=*/true));
  const size_t columns = step.Types("column_boundaries").size() +
                         static_cast<size_t>(request.column_boundaries_size());
  if (columns != 0 && (step.IsBound("boundaries") || !request.boundaries().empty())) {
    return InvalidArgument("got both boundaries and column_boundaries, but just one is needed");
  }
  const ValueSpec input = step.Type("input");
  if (columns != 0 && input.shape &&
      (input.shape->empty() ||
       (input.shape->back() != -1 && static_cast<size_t>(input.shape->back()) != columns))) {
    return InvalidArgument("column_boundaries has {} lists, which do not suit the input's shape {}",
                           columns, ShapeText(*input.shape));
  }
  if (!input.dtype) return absl::OkStatus();
  // The op itself knows best which dtypes it takes.
  OpContext context;
  return Bucketize(context, TensorBuilder(*input.dtype, {0}, 0).Finish(), {}, SubnormalsOf(request))
      .status();
}

absl::StatusOr<ValueSpec> BucketizeType(const KnownStep& step, const v1::BucketizeRequest&,
                                        OutputField) {
  return ValueSpec{DType::kInt32, step.Type("input").shape};
}

// Boundaries in an RPC's request take less time to index than to parse, and a step's constant ones
// are indexed ahead. So only bound ones count.
Work BucketizeWork(const KnownStep& step, const v1::BucketizeRequest&) {
  const ValueSpec input = step.Type("input");
  const double boundaries = step.Elements("boundaries") + step.Elements("column_boundaries");
  return {.nanoseconds = 1.5 * MostElements(input) + 5 * boundaries,
          .offloadable_bytes = MostBytes(input)};
}

// Builds the search tables of constant boundaries once.
absl::StatusOr<PreparedRun> PrepareBucketize(const KnownStep& step,
                                             const v1::BucketizeRequest& request, Budget& budget) {
  if (step.IsBound("boundaries") || step.IsBound("column_boundaries")) return PreparedRun();
  ASSIGN_OR_RETURN(const BoundaryLists boundaries, DecodeBoundaries(step.constants(), request));
  ASSIGN_OR_RETURN(
      PreparedBoundaries tables,
      boundaries.per_column
          ? PreparedBoundaries::PerColumn(boundaries.lists, budget, SubnormalsOf(request))
          : PreparedBoundaries::Flat(boundaries.lists[0], budget, SubnormalsOf(request)));
  return PreparedRun(
      [tables = std::make_shared<const PreparedBoundaries>(std::move(tables))](OpCall& call) {
        ASSIGN_OR_RETURN(const Tensor output,
                         tables->Bucketize(call.context(), call.Supplied("input")[0]));
        return call.Give(v1::BucketizeResponse::kOutputFieldNumber, output);
      });
}

const OpRegistration kBucketizeOp(OpDefinition<v1::BucketizeRequest>{
    .needs = kStateless,
    .run = RunBucketize,
    .check = CheckBucketize,
    .output_type = BucketizeType,
    .work = BucketizeWork,
    .prepare = PrepareBucketize,
    .row_fields = {"input"},
});

}  // namespace
}  // namespace tensorops::server
