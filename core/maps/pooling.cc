#include "core/maps/pooling.h"

#include <absl/container/inlined_vector.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "core/base/bytes.h"
#include "core/base/status.h"
#include "core/cpu/row_sums.h"
#include "core/ops/scratch.h"
#include "core/tensor/builder.h"
#include "core/tensor/shape.h"

namespace tensorops {
namespace {

// Bag i holds the keys from splits[i] to splits[i + 1].
struct Bags {
  Shape shape;
  Scratch<size_t> splits;
};

absl::StatusOr<cpu::RowType> RowTypeOf(DType dtype) {
  if (dtype == DType::kFloat) return cpu::RowType::kFloat;
  if (dtype == DType::kHalf) return cpu::RowType::kHalf;
  if (dtype == DType::kBfloat16) return cpu::RowType::kBfloat16;
  return InvalidArgument(
      "combiner needs a map of DT_FLOAT, DT_HALF or DT_BFLOAT16 values, but this one holds {}",
      DTypeName(dtype));
}

absl::StatusOr<Bags> BagsOfLastAxis(const Shape& batch, Budget& budget) {
  if (batch.empty()) {
    return InvalidArgument("keys is a single key, but combiner needs an axis of keys to pool");
  }
  Shape shape(batch.begin(), batch.end() - 1);
  ASSIGN_OR_RETURN(const size_t count, CountElements(shape));
  ASSIGN_OR_RETURN(auto splits, Scratch<size_t>::Create("keys", count + 1, budget));
  for (size_t i = 0; i <= count; ++i) splits.values()[i] = i * static_cast<size_t>(batch.back());
  return Bags{std::move(shape), std::move(splits)};
}

template <typename T>
absl::Status CopySplits(std::span<const T> given, int64_t keys, std::span<size_t> splits) {
  if (given.front() != 0 || given.back() != keys) {
    return InvalidArgument(
        "row_splits runs from {} to {}, but must run from 0 to {}, the number of keys",
        given.front(), given.back(), keys);
  }
  if (const auto fall = std::is_sorted_until(given.begin(), given.end()); fall != given.end()) {
    return InvalidArgument("row_splits must not decrease, but row_splits[{}] = {} follows {}",
                           fall - given.begin(), *fall, *(fall - 1));
  }
  std::copy(given.begin(), given.end(), splits.begin());
  return absl::OkStatus();
}

absl::StatusOr<Bags> BagsOfSplits(const Shape& batch, const Tensor& given, Budget& budget) {
  if (batch.size() != 1) {
    return InvalidArgument("row_splits needs a 1-D batch of keys, but the batch has the shape {}",
                           ShapeText(batch));
  }
  const bool narrow = given.dtype() == DType::kInt32;
  if ((!narrow && given.dtype() != DType::kInt64) || given.rank() != 1 || given.size() == 0) {
    return InvalidArgument(
        "row_splits is {}, but must be a DT_INT32 or DT_INT64 vector that starts with 0",
        TypeText(given));
  }
  ASSIGN_OR_RETURN(auto splits, Scratch<size_t>::Create("row_splits", given.size(), budget));
  RETURN_IF_ERROR(narrow ? CopySplits(given.values<int32_t>(), batch[0], splits.values())
                         : CopySplits(given.values<int64_t>(), batch[0], splits.values()));
  return Bags{{given.shape()[0] - 1}, std::move(splits)};
}

// The order of additions is fixed, so threads share whole bags and never one bag.
absl::InlinedVector<size_t, 4> PieceEnds(std::span<const size_t> splits, size_t value_bytes) {
  const size_t keys_per_piece = std::clamp<size_t>(256 * kKiB / value_bytes, 64, 1024);
  absl::InlinedVector<size_t, 4> ends;
  for (size_t end = 0; end < splits.back(); ends.push_back(end)) {
    end = *std::lower_bound(splits.begin(), splits.end() - 1, end + keys_per_piece);
  }
  return ends;
}

absl::Status CheckWeights(const Shape& batch, const Pooling& pooling) {
  if (!pooling.weights) return absl::OkStatus();
  if (pooling.weights->dtype() == DType::kFloat && pooling.weights->shape() == batch) {
    return absl::OkStatus();
  }
  return InvalidArgument("weights is {}, but the keys need {}", TypeText(*pooling.weights),
                         TypeText(DType::kFloat, batch));
}

cpu::Accumulation AccumulationOf(const Pooling& pooling, cpu::RowType type) {
  if (pooling.combiner == Combiner::kMax) return cpu::Accumulation::kGreatest;
  // With a padding_idx, PyTorch leaves its fused kernel for floats, but has no other for codes.
  const bool fused =
      pooling.arithmetic == Arithmetic::kPyTorch && (cpu::IsQuantised(type) || !pooling.skip_key);
  return fused ? cpu::Accumulation::kFused : cpu::Accumulation::kRounded;
}

// Only a null pointer borrows from the top bit, which every instruction set can test many at once.
bool HasNull(std::span<const char* const> pointers) {
  std::array<uintptr_t, 8> borrows = {};
  const auto add = [&](size_t lane, size_t i) {
    const auto address = reinterpret_cast<uintptr_t>(pointers[i]);
    borrows[lane] |= (address - 1) & ~address;
  };
  size_t i = 0;
  for (; i + borrows.size() <= pointers.size(); i += borrows.size()) {
    for (size_t lane = 0; lane < borrows.size(); ++lane) add(lane, i + lane);
  }
  for (; i < pointers.size(); ++i) add(0, i);
  return std::any_of(borrows.begin(), borrows.end(),
                     [](uintptr_t bits) { return bits >> 63 != 0; });
}

// Adds values to their bags' sums as a map shows them. Different bags may come on different
// threads.
struct BagAdder {
  void operator()(size_t first, std::span<const char* const> values) const {
    const bool has_absent = HasNull(values);
    if (!skip && !has_absent) {
      std::fill_n(&found[first], values.size(), true);
      return Add(first, values, nullptr);
    }
    std::array<const char*, 512> rows;
    // A default is never encoded, and so is no row like the others of an encoded map.
    std::array<const char*, rows.size()> stand_ins;
    for (size_t done = 0; done < values.size(); done += rows.size()) {
      const size_t count = std::min(rows.size(), values.size() - done);
      for (size_t i = 0; i < count; ++i) {
        const size_t key = first + done + i;
        const bool skipped = Skips(key);
        rows[i] = skipped ? nullptr : values[done + i];
        found[key] = rows[i] != nullptr;
        stand_ins[i] = nullptr;
        if (values[done + i] == nullptr && !skipped && batch.fallback) {
          (is_encoded ? stand_ins : rows)[i] = batch.FallbackFor(key).data();
        }
      }
      Add(first + done, std::span(rows).first(count),
          is_encoded && has_absent ? stand_ins.data() : nullptr);
    }
  }

  void Add(size_t first, std::span<const char* const> rows, const char* const* stand_ins) const {
    const bool is_max = pooling.combiner == Combiner::kMax;
    std::optional<cpu::SubnormalsFlushed> flushed;
    if (pooling.arithmetic == Arithmetic::kDefault && !is_max) flushed.emplace();
    const size_t end = first + rows.size();
    size_t bag = BagOf(first);
    cpu::AddToBags({.type = type,
                    .accumulation = AccumulationOf(pooling, type),
                    .row_size = row_size,
                    .first = first,
                    .rows = rows,
                    .weights = weights == nullptr ? nullptr : weights + first,
                    .stand_ins = stand_ins,
                    .continues = is_max ? begun[bag] != 0 : splits[bag] < first},
                   &splits[bag], &sums[bag * row_size]);
    if (is_max) {
      bag = BagOf(end - 1);
      for (size_t key = std::max(first, splits[bag]); key < end && begun[bag] == 0; ++key) {
        begun[bag] = found[key] || (batch.fallback && !Skips(key));
      }
    } else if (pooling.combiner != Combiner::kSum) {
      for (; bag + 1 < splits.size() && splits[bag + 1] <= end; ++bag) Divide(bag);
    }
  }

  size_t BagOf(size_t key) const {
    return static_cast<size_t>(std::upper_bound(splits.begin(), splits.end(), key) -
                               splits.begin() - 1);
  }

  bool Skips(size_t key) const {
    if (!skip) return false;
    const Column& keys = batch.keys;
    // Ids are nearly always eight bytes, which need no call to memcmp.
    if (keys.width() != sizeof(uint64_t)) return keys[key] == (*skip)[0];
    return LoadUnaligned<uint64_t>(keys[key].data()) == LoadUnaligned<uint64_t>((*skip)[0].data());
  }

  void Divide(size_t bag) const {
    const bool by_root = pooling.combiner == Combiner::kSqrtn;
    size_t kept = splits[bag + 1] - splits[bag];
    float total = 0;
    for (size_t key = splits[bag]; (skip || weights != nullptr) && key < splits[bag + 1]; ++key) {
      if (Skips(key)) {
        --kept;
      } else if (weights != nullptr) {
        total += by_root ? weights[key] * weights[key] : weights[key];
      }
    }
    if (weights == nullptr) total = static_cast<float>(kept);
    const std::span<float> sum = sums.subspan(bag * row_size, row_size);
    if (total == 0) return std::fill(sum.begin(), sum.end(), 0.0f);
    cpu::DivideSums(by_root ? std::sqrt(total) : total, sum);
  }

  const KeyBatch& batch;
  const Pooling& pooling;
  const std::optional<Column>& skip;
  const float* weights;
  std::span<const size_t> splits;
  cpu::RowType type;
  bool is_encoded;
  size_t row_size;
  std::span<float> sums;
  std::span<bool> found;
  // For a maximum: whether each bag has taken in a row.
  std::span<uint8_t> begun;
};

}  // namespace

absl::Status CheckPoolingRule(Combiner combiner, Arithmetic arithmetic, bool has_weights) {
  if (has_weights && combiner == Combiner::kMax) {
    return InvalidArgument("weights are given, but the combiner max takes none");
  }
  if (arithmetic != Arithmetic::kPyTorch) return absl::OkStatus();
  if (combiner == Combiner::kSqrtn) {
    return InvalidArgument("arithmetic is PyTorch's, which has no combiner sqrtn");
  }
  if (has_weights && combiner != Combiner::kSum) {
    return InvalidArgument(
        "arithmetic is PyTorch's, which takes weights only for the combiner sum");
  }
  return absl::OkStatus();
}

absl::StatusOr<Tensor> SplitsOfOffsets(const Tensor& offsets, const Tensor& keys, Budget& budget) {
  const bool narrow = offsets.dtype() == DType::kInt32;
  if ((!narrow && offsets.dtype() != DType::kInt64) || offsets.rank() != 1 || keys.rank() == 0) {
    return InvalidArgument(
        "offsets is {} and keys is {}, but they must be a DT_INT32 or DT_INT64 vector and a batch",
        TypeText(offsets), TypeText(keys));
  }
  ASSIGN_OR_RETURN(TensorBuilder built, TensorBuilder::Create("offsets", DType::kInt64,
                                                              {offsets.shape()[0] + 1}, budget));
  const std::span<int64_t> splits = built.values<int64_t>();
  for (size_t i = 0; i < offsets.size(); ++i) {
    splits[i] = narrow ? offsets.values<int32_t>()[i] : offsets.values<int64_t>()[i];
  }
  splits.back() = keys.shape()[0];
  if (splits.front() != 0 || !std::is_sorted(splits.begin(), splits.end())) {
    return InvalidArgument(
        "offsets must start with 0, never decrease, and stay within {}, the number of keys",
        splits.back());
  }
  return std::move(built).Finish();
}

absl::StatusOr<Tensor> PoolValues(OpContext& context, const Map& map, const KeyBatch& batch,
                                  const Pooling& pooling, const std::optional<Column>& skip,
                                  std::span<bool> found) {
  Budget& budget = context.budget();
  const TensorSpec& value = map.spec()->value;
  const RowCodec codec = map.codec();
  ASSIGN_OR_RETURN(const cpu::RowType plain_type, RowTypeOf(value.dtype));
  RETURN_IF_ERROR(
      CheckPoolingRule(pooling.combiner, pooling.arithmetic, pooling.weights.has_value()));
  RETURN_IF_ERROR(CheckWeights(batch.shape, pooling));
  const size_t value_bytes = codec.values().width();
  const size_t row_size = value_bytes / ElementBytes(value.dtype);
  RETURN_IF_ERROR(budget.AnnounceRead(batch.keys.size(), value_bytes));
  ASSIGN_OR_RETURN(Bags bags, pooling.row_splits
                                  ? BagsOfSplits(batch.shape, *pooling.row_splits, budget)
                                  : BagsOfLastAxis(batch.shape, budget));
  ASSIGN_OR_RETURN(
      TensorBuilder pooled,
      TensorBuilder::Create("values", DType::kFloat, Concatenate(bags.shape, value.shape), budget,
                            context.BufferFor("values")));

  const std::span<const size_t> splits = bags.splits.values();
  const std::span<float> sums = pooled.values<float>();
  for (size_t bag = 0; bag + 1 < splits.size(); ++bag) {
    if (splits[bag] == splits[bag + 1]) std::fill_n(&sums[bag * row_size], row_size, 0.0f);
  }
  std::vector<uint8_t> begun;
  if (pooling.combiner == Combiner::kMax) {
    RETURN_IF_ERROR(budget.Charge("keys", splits.size()));
    begun.resize(splits.size());
  }
  const BagAdder add = {
      .batch = batch,
      .pooling = pooling,
      .skip = skip,
      .weights = pooling.weights ? pooling.weights->values<float>().data() : nullptr,
      .splits = splits,
      .type = codec.encoding() != nullptr ? codec.encoding()->row_type : plain_type,
      .is_encoded = codec.encoding() != nullptr,
      .row_size = row_size,
      .sums = sums,
      .found = found,
      .begun = begun};
  RETURN_IF_ERROR(map.Visit(context, batch.keys, PieceEnds(splits, value_bytes), add));
  return std::move(pooled).Finish();
}

}  // namespace tensorops
