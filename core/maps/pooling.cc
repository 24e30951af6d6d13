#include "core/maps/pooling.h"

#include <algorithm>
#include <array>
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
std::vector<size_t> PieceEnds(std::span<const size_t> splits, size_t value_bytes) {
  const size_t keys_per_piece = std::clamp<size_t>(256 * kKiB / value_bytes, 64, 1024);
  std::vector<size_t> ends;
  for (size_t end = 0; end < splits.back(); ends.push_back(end)) {
    end = *std::lower_bound(splits.begin(), splits.end() - 1, end + keys_per_piece);
  }
  return ends;
}

// Adds values to their bags' sums as a map shows them. Different bags may come on different
// threads.
struct BagAdder {
  void operator()(size_t first, std::span<const char* const> values) const {
    if (!skip && std::find(values.begin(), values.end(), nullptr) == values.end()) {
      std::fill_n(&found[first], values.size(), true);
      return Add(first, values);
    }
    std::array<const char*, 512> rows;
    for (size_t done = 0; done < values.size(); done += rows.size()) {
      const size_t count = std::min(rows.size(), values.size() - done);
      for (size_t i = 0; i < count; ++i) {
        const char* const value = values[done + i];
        const bool skipped = Skips(first + done + i);
        found[first + done + i] = value != nullptr && !skipped;
        const char* const row = value != nullptr ? value : fallback;
        rows[i] = skipped ? nullptr : row;
      }
      Add(first + done, std::span(rows).first(count));
    }
  }

  void Add(size_t first, std::span<const char* const> rows) const {
    const cpu::SubnormalsFlushed flushed;
    auto bag = static_cast<size_t>(std::upper_bound(splits.begin(), splits.end(), first) -
                                   splits.begin() - 1);
    cpu::AddToBags(flushed, {type, row_size, first, rows}, &splits[bag], &sums[bag * row_size]);
    if (combiner != Combiner::kMean) return;
    for (; bag + 1 < splits.size() && splits[bag + 1] <= first + rows.size(); ++bag) {
      if (const size_t kept = KeptKeys(bag); kept != 0) {
        cpu::DivideSums(flushed, static_cast<float>(kept), sums.subspan(bag * row_size, row_size));
      }
    }
  }

  bool Skips(size_t key) const {
    if (!skip) return false;
    // Ids are nearly always eight bytes, which need no call to memcmp.
    if (keys.width() != sizeof(uint64_t)) return keys[key] == (*skip)[0];
    return LoadUnaligned<uint64_t>(keys[key].data()) == LoadUnaligned<uint64_t>((*skip)[0].data());
  }

  size_t KeptKeys(size_t bag) const {
    size_t kept = splits[bag + 1] - splits[bag];
    for (size_t key = splits[bag]; skip && key < splits[bag + 1]; ++key) kept -= Skips(key);
    return kept;
  }

  const Column& keys;
  const std::optional<Column>& skip;
  const char* fallback;
  std::span<const size_t> splits;
  Combiner combiner;
  cpu::RowType type;
  size_t row_size;
  std::span<float> sums;
  std::span<bool> found;
};

}  // namespace

absl::StatusOr<Tensor> PoolValues(OpContext& context, const Map& map, const KeyBatch& batch,
                                  const Pooling& pooling, const std::optional<Column>& skip,
                                  std::span<bool> found) {
  Budget& budget = context.budget();
  const TensorSpec& value = map.spec()->value;
  ASSIGN_OR_RETURN(const cpu::RowType type, RowTypeOf(value.dtype));
  const RowCodec codec = map.codec();
  const size_t value_bytes = codec.values().width();
  const size_t row_size = value_bytes / ElementBytes(value.dtype);
  RETURN_IF_ERROR(budget.AnnounceRead(batch.keys.size(), value_bytes));
  ASSIGN_OR_RETURN(Bags bags, pooling.row_splits
                                  ? BagsOfSplits(batch.shape, *pooling.row_splits, budget)
                                  : BagsOfLastAxis(batch.shape, budget));
  ASSIGN_OR_RETURN(
      TensorBuilder pooled,
      TensorBuilder::Create("values", DType::kFloat, Concatenate(bags.shape, value.shape), budget));

  const std::span<const size_t> splits = bags.splits.values();
  const std::span<float> sums = pooled.values<float>();
  for (size_t bag = 0; bag + 1 < splits.size(); ++bag) {
    if (splits[bag] == splits[bag + 1]) std::fill_n(&sums[bag * row_size], row_size, 0.0f);
  }
  const BagAdder add = {.keys = batch.keys,
                        .skip = skip,
                        .fallback = batch.fallback ? (*batch.fallback)[0].data() : nullptr,
                        .splits = splits,
                        .combiner = pooling.combiner,
                        .type = type,
                        .row_size = row_size,
                        .sums = sums,
                        .found = found};
  const auto decode_and_add = [&](size_t first, std::span<const char* const> rows) {
    std::vector<float> floats(row_size);
    for (const char* row : rows) {
      if (row != nullptr) {
        codec.encoding()->decode(row, floats);
        row = reinterpret_cast<const char*>(floats.data());
      }
      add(first++, {&row, 1});
    }
  };
  RETURN_IF_ERROR(map.Visit(context, batch.keys, PieceEnds(splits, value_bytes),
                            codec.encoding() == nullptr ? ValueVisitor(add) : decode_and_add));
  return std::move(pooled).Finish();
}

}  // namespace tensorops
