#include "core/ops/dedup.h"

#include <array>

#include "core/base/status.h"
#include "core/ops/scratch.h"
#include "core/ops/tuple_mask.h"
#include "core/runtime/copy.h"
#include "core/tensor/builder.h"
#include "core/tensor/shape.h"

namespace tensorops {
namespace {

using Kind = TupleMask::Kind;

constexpr size_t kElementsPerCheck = 1024;

// What is particular to the integer vector, and to the float vector.
struct KindRules {
  std::string_view tensor_field;
  std::string_view type_field;
  std::string_view allowed_text;
  bool (*allows)(DType);
  DType fallback;
};

constexpr std::array<KindRules, 2> kRules = {{
    {"integer_tensor", "integer_type", "DT_INT32, DT_INT64, DT_UINT32 or DT_UINT64",
     [](DType dtype) {
       return dtype == DType::kInt32 || dtype == DType::kInt64 || dtype == DType::kUint32 ||
              dtype == DType::kUint64;
     },
     DType::kUint32},
    {"float_tensor", "float_type", "DT_HALF, DT_BFLOAT16 or DT_FLOAT",
     [](DType dtype) {
       return dtype == DType::kHalf || dtype == DType::kBfloat16 || dtype == DType::kFloat;
     },
     DType::kFloat},
}};

absl::Status CheckDType(std::string_view field, Kind kind, DType dtype) {
  if (kRules[kind].allows(dtype)) return absl::OkStatus();
  return InvalidArgument("{} is {}, but must be {}", field, DTypeName(dtype),
                         kRules[kind].allowed_text);
}

absl::Status CheckVector(const Tensor& vector, Kind kind, const TupleMask& mask) {
  const std::string_view field = kRules[kind].tensor_field;
  RETURN_IF_ERROR(CheckDType(field, kind, vector.dtype()));
  if (vector.rank() == 1 && vector.size() == mask.total(kind)) return absl::OkStatus();
  return InvalidArgument("{} has the shape {}, but the spans of tuple_mask need [{}]", field,
                         ShapeText(vector.shape()), mask.total(kind));
}

// The dtype that was asked for, else that of the first element of this kind, else the fallback.
absl::StatusOr<DType> ChooseDType(std::optional<DType> requested, Kind kind,
                                  std::span<const Tensor> input, const TupleMask& mask) {
  if (requested) {
    RETURN_IF_ERROR(CheckDType(kRules[kind].type_field, kind, *requested));
    return *requested;
  }
  for (size_t i = 0; i < mask.rows(); ++i) {
    if (mask[i].kind != kind) continue;
    RETURN_IF_ERROR(CheckDType(fmt::format("input[{}]", i), kind, input[i].dtype()));
    return input[i].dtype();
  }
  return kRules[kind].fallback;
}

absl::Status CheckElements(std::span<const Tensor> input, const TupleMask& mask,
                           const std::array<DType, 2>& dtypes) {
  for (size_t i = 0; i < input.size(); ++i) {
    const auto [kind, length] = mask[i];
    if (input[i].dtype() != dtypes[kind] || input[i].rank() != 1 || input[i].size() != length) {
      return InvalidArgument("input[{}] is {}, but {} and tuple_mask[{}] need {}", i,
                             TypeText(input[i]), kRules[kind].type_field, i % mask.rows(),
                             TypeText(dtypes[kind], {static_cast<int64_t>(length)}));
    }
  }
  return absl::OkStatus();
}

// `next` starts at the beginning of each kind's vector.
absl::Status JoinElements(OpContext& context, std::span<const Tensor> input, const TupleMask& mask,
                          std::array<char*, 2> next) {
  ASSIGN_OR_RETURN(auto copies, Scratch<Copy>::Create("input", input.size(), context.budget()));
  size_t end = 0;
  for (size_t i = 0; i < input.size(); ++i) {
    const std::string_view bytes = input[i].bytes();
    char*& destination = next[mask[i].kind];
    end += bytes.size();
    copies.values()[i] = {bytes.data(), destination, end};
    destination += bytes.size();
  }
  return RunCopies(context, copies.values());
}

}  // namespace

absl::StatusOr<std::vector<Tensor>> MergeDedupData(OpContext& context, const DedupVectors& vectors,
                                                   const Tensor& tuple_mask,
                                                   const DedupOptions& options) {
  ASSIGN_OR_RETURN(const TupleMask mask, TupleMask::Create(tuple_mask, options.spmd_cores));
  RETURN_IF_ERROR(CheckVector(vectors.integer_tensor, Kind::kInteger, mask));
  RETURN_IF_ERROR(CheckVector(vectors.float_tensor, Kind::kFloat, mask));
  RETURN_IF_ERROR(context.budget().Charge("output", mask.tuple_size(), sizeof(Tensor)));

  std::vector<Tensor> tuple;
  tuple.reserve(mask.tuple_size());
  std::array<size_t, 2> taken = {};
  for (size_t i = 0; i < mask.tuple_size(); ++i) {
    if (i != 0 && i % kElementsPerCheck == 0) RETURN_IF_ERROR(context.CheckWanted());
    const auto [kind, length] = mask[i];
    const Tensor& vector = kind == Kind::kInteger ? vectors.integer_tensor : vectors.float_tensor;
    tuple.push_back(vector.Rows(taken[kind], length));
    taken[kind] += length;
  }
  return tuple;
}

absl::Status CheckDedupDTypes(std::optional<DType> integers, std::optional<DType> floats) {
  const auto check = [](Kind kind, std::optional<DType> dtype) {
    return dtype ? CheckDType(kRules[kind].tensor_field, kind, *dtype) : absl::OkStatus();
  };
  RETURN_IF_ERROR(check(TupleMask::kInteger, integers));
  return check(TupleMask::kFloat, floats);
}

absl::StatusOr<DedupVectors> SplitDedupData(OpContext& context, std::span<const Tensor> input,
                                            const Tensor& tuple_mask, const DedupOptions& options) {
  ASSIGN_OR_RETURN(const TupleMask mask, TupleMask::Create(tuple_mask, options.spmd_cores));
  if (input.size() != mask.tuple_size()) {
    return InvalidArgument(
        "input has {} tensors, but needs {}: the {} rows of tuple_mask, times {} for the cores",
        input.size(), mask.tuple_size(), mask.rows(), mask.cores());
  }
  std::array<DType, 2> dtypes = {};
  ASSIGN_OR_RETURN(dtypes[Kind::kInteger],
                   ChooseDType(options.integer_type, Kind::kInteger, input, mask));
  ASSIGN_OR_RETURN(dtypes[Kind::kFloat],
                   ChooseDType(options.float_type, Kind::kFloat, input, mask));
  RETURN_IF_ERROR(CheckElements(input, mask, dtypes));

  const auto create = [&](Kind kind) {
    return TensorBuilder::Create(kRules[kind].tensor_field, dtypes[kind],
                                 {static_cast<int64_t>(mask.total(kind))}, context.budget());
  };
  ASSIGN_OR_RETURN(TensorBuilder integers, create(Kind::kInteger));
  ASSIGN_OR_RETURN(TensorBuilder floats, create(Kind::kFloat));
  RETURN_IF_ERROR(JoinElements(context, input, mask, {integers.data(), floats.data()}));
  return DedupVectors{std::move(integers).Finish(), std::move(floats).Finish()};
}

}  // namespace tensorops
