#include "core/ops/shuffle.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>
#include <optional>

#include "core/base/status.h"
#include "core/cpu/gather.h"
#include "core/cpu/swap.h"
#include "core/offload/jobs.h"
#include "core/ops/random_stream.h"
#include "core/ops/scratch.h"
#include "core/runtime/copy.h"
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

// Shuffles the row numbers. `permutation` gets them too, unless it is empty.
absl::Status DrawOrder(const OpContext& context, const cpu::RandomStream& stream,
                       std::span<uint32_t> order, std::span<int64_t> permutation) {
  RETURN_IF_ERROR(FillWithIdentity(context, order));
  const std::span bytes(reinterpret_cast<char*>(order.data()), order.size_bytes());
  RETURN_IF_ERROR(ShuffleInPlace(context, stream, bytes, sizeof(uint32_t)));
  return context.ForRanges(permutation.size(), kIndicesPerPiece, [&](size_t begin, size_t end) {
    std::copy(&order[begin], order.data() + end, &permutation[begin]);
  });
}

// Narrow rows are swapped themselves. Others, and all on a device, move once, when their order is
// known. `permutation` is empty if unwanted.
absl::Status ShuffleRows(OpContext& context, const cpu::RandomStream& stream,
                         std::span<const char> table, size_t row_bytes, std::span<char> output,
                         std::span<int64_t> permutation) {
  const size_t rows = table.size() / row_bytes;
  const bool swap = permutation.empty() && cpu::CanSwapRows(row_bytes);
  std::optional<Scratch<uint32_t>> scratch;
  if (!swap) {
    ASSIGN_OR_RETURN(
        scratch, Scratch<uint32_t>::Create("the order of value's rows", rows, context.budget()));
  }
  const auto draw_order = [&](std::span<uint32_t> order) {
    return DrawOrder(context, stream, order, permutation);
  };
  ASSIGN_OR_RETURN(const bool done,
                   offload::TryGather(context, table, row_bytes, draw_order, output));
  if (done) return absl::OkStatus();

  if (swap) {
    const Copy whole = {table.data(), output.data(), output.size()};
    RETURN_IF_ERROR(RunCopies(context, {&whole, 1}));
    return ShuffleInPlace(context, stream, output, row_bytes);
  }
  RETURN_IF_ERROR(draw_order(scratch->values()));
  return context.ForRanges(
      rows, DivideRoundingUp(kBytesPerPiece, row_bytes), [&](size_t begin, size_t end) {
        cpu::GatherRows(table, row_bytes, scratch->values().subspan(begin, end - begin),
                        output.subspan(begin * row_bytes));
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
  RETURN_IF_ERROR(
      ShuffleRows(context, stream, value.bytes(), table.size() / rows, table, permutation));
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
