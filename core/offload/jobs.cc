#include "core/offload/jobs.h"

#include "core/base/memory.h"
#include "core/base/status.h"
#include "core/offload/offload.h"
#include "core/offload/search_trees.h"

namespace tensorops::offload {
namespace {

using Kind = Workload::Kind;

template <typename T>
std::string_view BytesOf(std::span<T> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

// Uploads `count` words, as `fill` makes them.
template <typename Word>
absl::Status UploadWords(Transfer& transfer, size_t count,
                         absl::FunctionRef<absl::Status(std::span<Word>)> fill, char* to) {
  const std::shared_ptr<char> buffer = AllocateBuffer(count * sizeof(Word));
  const std::span words(reinterpret_cast<Word*>(buffer.get()), count);
  RETURN_IF_ERROR(fill(words));
  return transfer.Upload(BytesOf(words), to);
}

Kind KindOfSearch(size_t value_bytes, size_t columns) {
  if (columns == 1) return value_bytes == 4 ? Kind::kSearch4 : Kind::kSearch8;
  return value_bytes == 4 ? Kind::kColumnSearch4 : Kind::kColumnSearch8;
}

}  // namespace

template <typename T>
absl::StatusOr<bool> TryBucketize(const OpContext& context, std::span<const T> values,
                                  std::span<const cpu::BoundaryIndex> columns,
                                  std::span<int32_t> buckets) {
  if (context.offload() == nullptr) return false;
  const TreeLayout layout(columns);
  const auto write_trees = [&](std::span<int32_t> words) {
    layout.Write(words);
    return absl::OkStatus();
  };
  const auto job = [&](Transfer& transfer) -> absl::Status {
    if (!layout.addressable()) return absl::ResourceExhaustedError("too many boundaries");
    RETURN_IF_ERROR(
        UploadWords<int32_t>(transfer, layout.words(), write_trees, transfer.resident()));
    const std::span output(reinterpret_cast<char*>(buckets.data()), buckets.size_bytes());
    return transfer.Map(values.size(), BytesOf(values), output, [&](const Transfer::Chunk& chunk) {
      return cuda::BucketizeLaunch<T>{
          .trees = layout.At(transfer.resident()),
          .values = reinterpret_cast<const T*>(chunk.input),
          .buckets = reinterpret_cast<int32_t*>(chunk.output),
          .count = chunk.count,
          .first_column = static_cast<uint32_t>(chunk.first % columns.size())};
    });
  };
  const size_t tree_bytes = layout.words() * sizeof(int32_t);
  const Workload work = {KindOfSearch(sizeof(T), columns.size()),
                         layout.boundaries() / columns.size(), values.size_bytes(), tree_bytes};
  return context.offload()->TryRun(context, work, {tree_bytes, values.size_bytes()}, job);
}

template absl::StatusOr<bool> TryBucketize(const OpContext&, std::span<const float>,
                                           std::span<const cpu::BoundaryIndex>, std::span<int32_t>);
template absl::StatusOr<bool> TryBucketize(const OpContext&, std::span<const double>,
                                           std::span<const cpu::BoundaryIndex>, std::span<int32_t>);
template absl::StatusOr<bool> TryBucketize(const OpContext&, std::span<const int32_t>,
                                           std::span<const cpu::BoundaryIndex>, std::span<int32_t>);
template absl::StatusOr<bool> TryBucketize(const OpContext&, std::span<const int64_t>,
                                           std::span<const cpu::BoundaryIndex>, std::span<int32_t>);

// Any row can be the first one wanted, so the whole table goes up before any of it comes down.
absl::StatusOr<bool> TryGather(const OpContext& context, std::span<const char> table,
                               size_t row_bytes,
                               absl::FunctionRef<absl::Status(std::span<uint32_t>)> fill_order,
                               std::span<char> output) {
  if (context.offload() == nullptr) return false;
  const size_t rows = table.size() / row_bytes;
  const size_t order_bytes = RoundUp(rows * sizeof(uint32_t), kDeviceAlignment);
  const auto job = [&](Transfer& transfer) -> absl::Status {
    char* const device_order = transfer.resident();
    char* const device_table = device_order + order_bytes;
    RETURN_IF_ERROR(UploadWords(transfer, rows, fill_order, device_order));
    RETURN_IF_ERROR(transfer.Upload(BytesOf(table), device_table));
    return transfer.Map(output.size(), {}, output, [&](const Transfer::Chunk& chunk) {
      return cuda::GatherLaunch{.table = device_table,
                                .order = reinterpret_cast<const uint32_t*>(device_order),
                                .rows = rows,
                                .row_bytes = row_bytes,
                                .output = chunk.output,
                                .first = chunk.first,
                                .size = chunk.count};
    });
  };
  return context.offload()->TryRun(context, {Kind::kGather, row_bytes, table.size(), order_bytes},
                                   {order_bytes + table.size(), output.size()}, job);
}

}  // namespace tensorops::offload
