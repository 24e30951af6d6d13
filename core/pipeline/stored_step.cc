#include "core/pipeline/stored_step.h"

#include <algorithm>
#include <utility>

#include "core/base/status.h"
#include "core/maps/table_record.h"
#include "core/tensor/builder.h"
#include "core/tensor/convert.h"
#include "core/tensor/shape.h"

namespace tensorops {
namespace {

constexpr ResultField kStoredResult = {"value"};

// A frame's float64 serves as a model's float32, and its int64 as an int32.
bool IsSameKind(DType left, DType right) {
  return left == right || (IsFloat(left) && IsFloat(right)) ||
         (IsInteger(left) && IsInteger(right));
}

Tensor ZeroOf(DType dtype) {
  return VisitDType(dtype, []<typename T>(T) { return Tensor::Scalar(T()); });
}

absl::StatusOr<Tensor> ChargedConversion(const Tensor& tensor, DType dtype, Budget& budget) {
  if (tensor.dtype() == dtype) return tensor;
  RETURN_IF_ERROR(budget.Charge("value", tensor.size(), ElementBytes(dtype)));
  return ConvertNumbers(tensor, dtype);
}

class StoredStep final : public StepOp {
 public:
  StoredStep(StoredColumn source, TensorSpec declared)
      : source_(std::move(source)),
        declared_(std::move(declared)),
        map_name_(ColumnMapName(source_.table, source_.column)) {}

  std::span<const ResultField> results() const override { return {&kStoredResult, 1}; }
  std::string_view map_name() const override { return map_name_; }
  double constant_string_bytes() const override {
    return source_.default_value ? static_cast<double>(TextBytes(*source_.default_value)) : 0;
  }

  absl::Status Check(const StepTypes& step) const override {
    return step.map == nullptr ? absl::OkStatus() : CheckColumnFits(step.operands[0], *step.map);
  }

  absl::StatusOr<ValueSpec> Infer(const StepTypes& step, size_t, size_t) const override {
    const std::optional<Shape>& keys = step.operands[0].shape;
    if (step.map == nullptr || !keys) return ValueSpec::Of(declared_);
    return ValueSpec{declared_.dtype, ShapeFor(*keys, step.map->value.shape)};
  }

  Work EstimateWork(const StepTypes& step) const override {
    return {MostElements(step.operands[0]) * (10 + 0.1 * step.value_bytes)};
  }

  absl::Status Run(StepRun& run) const override {
    const Tensor& given = run.operands[0][0];
    Budget& budget = run.context.budget();
    if (!run.map->spec()) return InvalidArgument("map {} is not a column", Quoted(map_name_));
    const MapSpec& spec = *run.map->spec();
    RETURN_IF_ERROR(CheckColumnFits(ValueSpec::Of(given), spec));
    // Some models take their ids as floats. The map converts between integers by itself.
    ASSIGN_OR_RETURN(
        const Tensor keys,
        ChargedConversion(given, IsFloat(given.dtype()) ? DType::kInt64 : given.dtype(), budget));
    ASSIGN_OR_RETURN(const LookupResult rows, BatchLookup(run.context, *run.map, keys,
                                                          ZeroOf(spec.value.dtype), run.counts));
    absl::StatusOr<Tensor> values = ChargedConversion(rows.values, declared_.dtype, budget);
    if (!values.ok()) return WithContext(Subject(), values.status());
    if (run.counts.misses != 0) {
      if (!source_.default_value) return UnknownKey(keys, rows.found.values<bool>(), run.counts);
      ASSIGN_OR_RETURN(values, WithDefaults(*values, rows.found.values<bool>(), budget));
    }
    ASSIGN_OR_RETURN(run.results[0].emplace_back(),
                     values->Reshape(ShapeFor(keys.shape(), spec.value.shape)));
    return absl::OkStatus();
  }

 private:
  std::string Subject() const {
    return fmt::format("column {} of table {}", Quoted(source_.column), Quoted(source_.table));
  }

  // Keys may have a last axis of 1 that the input lacks.
  Shape ShapeFor(Shape keys, const Shape& row) const {
    if (keys.size() > 1 && keys.back() == 1 && keys.size() + row.size() > declared_.shape.size()) {
      keys.pop_back();
    }
    return AsDeclared(Concatenate(keys, row), declared_.shape);
  }

  absl::Status CheckColumnFits(const ValueSpec& keys, const MapSpec& column) const {
    const DType key_dtype = keys.dtype.value_or(column.key.dtype);
    const bool are_numbers = IsReal(key_dtype) && IsInteger(column.key.dtype);
    if (!column.key.shape.empty() || (key_dtype != column.key.dtype && !are_numbers)) {
      return InvalidArgument("its keys are {}, but those of table {} are {}", DTypeName(key_dtype),
                             Quoted(source_.table), TypeText(column.key.dtype, column.key.shape));
    }
    const ValueSpec read{declared_.dtype,
                         ShapeFor(keys.shape.value_or(Shape{-1}), column.value.shape)};
    if (!IsSameKind(column.value.dtype, declared_.dtype) || !CheckFits(read, declared_).ok()) {
      return InvalidArgument(
          "it is {}, but each row of {} is {}; load the column with the input's type",
          TypeText(declared_.dtype, declared_.shape), Subject(),
          TypeText(column.value.dtype, column.value.shape));
    }
    const std::optional<Tensor>& fallback = source_.default_value;
    if (!fallback || fallback->rank() == 0 ||
        AsDeclared(fallback->shape(), column.value.shape) == column.value.shape) {
      return absl::OkStatus();
    }
    return InvalidArgument("its default_value is {}, but each row of {} has the shape {}",
                           TypeText(*fallback), Subject(), ShapeText(column.value.shape));
  }

  absl::Status UnknownKey(const Tensor& keys, std::span<const bool> found,
                          LookupCounts& counts) const {
    counts.refusals = counts.misses;
    const auto index = static_cast<size_t>(std::ranges::find(found, false) - found.begin());
    ASSIGN_OR_RETURN(const Tensor flat, keys.Reshape({static_cast<int64_t>(keys.size())}));
    ASSIGN_OR_RETURN(const Tensor key, flat.Rows(index, 1).Reshape({}));
    return Error(Reason::kKeyAbsent,
                 "table {} has no key {}, and its column {} has no default here",
                 Quoted(source_.table), ElementsText(key), Quoted(source_.column));
  }

  // The default has the input's dtype, which the column's might not hold.
  absl::StatusOr<Tensor> WithDefaults(const Tensor& values, std::span<const bool> found,
                                      Budget& budget) const {
    ASSIGN_OR_RETURN(TensorBuilder filled,
                     TensorBuilder::Create("value", values.dtype(), values.shape(), budget));
    std::ranges::copy(values.bytes(), filled.data());
    const std::string_view fallback = source_.default_value->bytes();
    const size_t row_bytes = values.bytes().size() / found.size();
    for (size_t row = 0; row < found.size(); ++row) {
      for (size_t done = 0; !found[row] && done < row_bytes; done += fallback.size()) {
        std::ranges::copy(fallback, filled.data() + row * row_bytes + done);
      }
    }
    if (values.dtype() != DType::kString) return std::move(filled).Finish();
    return std::move(filled).Finish(
        std::make_shared<std::pair<Tensor, Tensor>>(values, *source_.default_value));
  }

  const StoredColumn source_;
  const TensorSpec declared_;
  const std::string map_name_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<const StepOp>> NewStoredStep(StoredColumn source,
                                                            const TensorSpec& declared) {
  RETURN_IF_ERROR(CheckTableName("its table", source.table));
  RETURN_IF_ERROR(CheckColumnName("its column", source.column));
  if (source.default_value && source.default_value->dtype() != declared.dtype) {
    return InvalidArgument("it is {}, but its default_value is {}", DTypeName(declared.dtype),
                           DTypeName(source.default_value->dtype()));
  }
  return std::make_unique<const StoredStep>(std::move(source), declared);
}

}  // namespace tensorops
