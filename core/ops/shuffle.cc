#include "core/ops/shuffle.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>

#include "core/base/status.h"
#include "core/cpu/gather.h"
#include "core/cpu/swap.h"
#include "core/ops/copy.h"
#include "core/ops/random_stream.h"
#include "core/ops/scratch.h"
#include "core/tensor/builder.h"

namespace tensorops {
namespace {

constexpr size_t kMostRows = std::numeric_limits<int32_t>::max();
constexpr size_t kSwapsPerBlock = 2048;
constexpr size_t kSwapsPerCheck = 32 * kSwapsPerBlock;
constexpr size_t kIndicesPerPiece = kBytesPerPiece / sizeof(uint32_t);

// Each swap depends on those before it, so this part takes one thread. Their partners do not, and
// drawing a block of them first lets the kernel fetch rows before it needs them.
absl::Status ShuffleInPlace(const OpContext& context, const cpu::RandomStream& stream,
                            std::span<char> table, size_t row_bytes) {
  const size_t rows = table.size() / row_bytes;
  std::array<uint32_t, kSwapsPerBlock> block;
  for (size_t first = 0; first + 1 < rows; first += block.size()) {
    if (first != 0 && first % kSwapsPerCheck == 0) RETURN_IF_ERROR(context.CheckWanted());
    const std::span partners(block.data(), std::min(block.size(), rows - 1 - first));
    cpu::DrawSwapPartners(stream, rows, first, partners);
    cpu::SwapRows(table, row_bytes, first, partners);
  }
  return absl::OkStatus();
}

template <typename Index>
absl::Status FillWithIdentity(const OpContext& context, std::span<Index> order) {
  return context.ForRanges(order.size(), kIndicesPerPiece, [&](size_t begin, size_t end) {
    std::iota(&order[begin], order.data() + end, static_cast<Index>(begin));
  });
}

// Shuffles the row numbers, and then moves each row once. `permutation` is empty if unwanted.
absl::Status ShuffleByGathering(OpContext& context, const cpu::RandomStream& stream,
                                std::span<const char> table, size_t row_bytes,
                                std::span<char> output, std::span<int64_t> permutation) {
  const size_t rows = table.size() / row_bytes;
  ASSIGN_OR_RETURN(auto scratch,
                   Scratch<uint32_t>::Create("the order of value's rows", rows, context.budget()));
  RETURN_IF_ERROR(FillWithIdentity(context, scratch.values()));
  RETURN_IF_ERROR(ShuffleInPlace(context, stream, scratch.bytes(), sizeof(uint32_t)));
  return context.ForRanges(
      rows, DivideRoundingUp(kBytesPerPiece, row_bytes), [&](size_t begin, size_t end) {
        const std::span order = scratch.values().subspan(begin, end - begin);
        cpu::GatherRows(table, row_bytes, order, output.subspan(begin * row_bytes));
        if (!permutation.empty()) std::copy(order.begin(), order.end(), &permutation[begin]);
      });
}

// For a value with elements and at least two rows.
absl::StatusOr<Tensor> Shuffled(OpContext& context, const cpu::RandomStream& stream,
                                const Tensor& value, std::span<int64_t> permutation) {
  const auto rows = static_cast<size_t>(value.shape()[0]);
  if (rows > kMostRows) {
    return InvalidArgument("value has {} rows, but at most {} can be shuffled", rows, kMostRows);
  }
  ASSIGN_OR_RETURN(TensorBuilder output,
                   TensorBuilder::Create("output", value.dtype(), value.shape(), context.budget()));
  const std::span table(output.data(), value.bytes().size());
  const size_t row_bytes = table.size() / rows;
  if (permutation.empty() && cpu::CanSwapRows(row_bytes)) {
    const Copy whole = {value.bytes().data(), table.data(), table.size()};
    RETURN_IF_ERROR(RunCopies(context, {&whole, 1}));
    RETURN_IF_ERROR(ShuffleInPlace(context, stream, table, row_bytes));
  } else {
    RETURN_IF_ERROR(
        ShuffleByGathering(context, stream, value.bytes(), row_bytes, table, permutation));
  }
  if (value.dtype() != DType::kString) return std::move(output).Finish();
  return std::move(output).Finish(std::make_shared<Tensor>(value));
}

}  // namespace

absl::StatusOr<ShuffleResult> StatelessShuffle(OpContext& context, const Tensor& value,
                                               const ShuffleOptions& options) {
  ASSIGN_OR_RETURN(const cpu::RandomStream stream, StreamFor(options));
  const int64_t rows = value.rank() == 0 ? 0 : value.shape()[0];

  std::optional<TensorBuilder> permutation;
  if (options.return_permutation) {
    ASSIGN_OR_RETURN(permutation,
                     TensorBuilder::Create("permutation", DType::kInt64, {rows}, context.budget()));
  }
  const std::span order = permutation ? permutation->values<int64_t>() : std::span<int64_t>();

  ShuffleResult result = {value};
  if (rows < 2 || value.size() == 0) {
    RETURN_IF_ERROR(FillWithIdentity(context, order));
  } else {
    ASSIGN_OR_RETURN(result.output, Shuffled(context, stream, value, order));
  }
  if (permutation) result.permutation = std::move(*permutation).Finish();
  return result;
}

}  // namespace tensorops
