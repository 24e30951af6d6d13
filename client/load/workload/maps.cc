#include "client/load/workload/maps.h"

#include <algorithm>
#include <memory>
#include <random>
#include <utility>

#include "client/load/workload/synthetic_rows.h"
#include "core/base/status.h"
#include "core/tensor/shape.h"

namespace tensorops::load {
namespace {

constexpr int64_t kFloatsPerBatch = 1 << 18;

absl::Status ShowProgress(std::string_view action, const MapPlan& plan, int64_t rows_done,
                          const Controls& controls) {
  controls.show_progress(fmt::format("{} {}: {} rows", action, Quoted(plan.name), rows_done));
  return controls.stop ? absl::CancelledError("interrupted") : absl::OkStatus();
}

Tensor SyntheticKeys(uint64_t first_row, std::span<const uint64_t> rows) {
  TensorBuilder keys(DType::kInt64, {std::ssize(rows)}, rows.size());
  std::transform(rows.begin(), rows.end(), keys.values<int64_t>().begin(),
                 [&](uint64_t row) { return SyntheticKey(first_row + row); });
  return std::move(keys).Finish();
}

// The first keys of a map's export, of any dtype and shape.
struct KeySample {
  TensorSpec spec;
  size_t elements_per_key = 0;
  // The keys' elements, concatenated. Strings are views into `batches`.
  std::string elements = {};
  std::vector<Tensor> batches = {};
};

Tensor SampledKeys(const std::shared_ptr<const KeySample>& sample, std::span<const uint64_t> rows) {
  const size_t key_bytes = sample->elements_per_key * ElementBytes(sample->spec.dtype);
  TensorBuilder keys(sample->spec.dtype, Concatenate({std::ssize(rows)}, sample->spec.shape),
                     rows.size() * sample->elements_per_key);
  char* next = keys.data();
  for (const uint64_t row : rows) next += sample->elements.copy(next, key_bytes, row * key_bytes);
  return sample->spec.dtype == DType::kString ? std::move(keys).Finish(sample)
                                              : std::move(keys).Finish();
}

}  // namespace

absl::StatusOr<TargetMap> SampleExisting(const Client& server, const MapPlan& plan,
                                         const Controls& controls) {
  ASSIGN_OR_RETURN(ExportStream stream, server.ExportMap(plan.name));
  const MapInfo& info = stream.info();
  if (!info.spec || info.size == 0) {
    return InvalidArgument("{} is {}, so there are no batches to look up in it", Quoted(plan.name),
                           info.spec ? "empty" : "untyped");
  }
  const auto sample = std::make_shared<KeySample>(KeySample{.spec = info.spec->key});
  ASSIGN_OR_RETURN(sample->elements_per_key, CountElements(sample->spec.shape));
  int64_t rows = 0;
  while (rows < plan.rows) {
    ASSIGN_OR_RETURN(const std::optional<MapEntries> entries, stream.Next());
    if (!entries) break;
    sample->elements += entries->keys.bytes();
    if (sample->spec.dtype == DType::kString) sample->batches.push_back(entries->keys);
    rows += entries->keys.shape().front();
    RETURN_IF_ERROR(ShowProgress("Reading keys of", plan, rows, controls));
  }
  // Encoded rows come back larger than they are kept.
  const size_t row_bytes = std::max(
      static_cast<size_t>(info.bytes / info.size),
      CountElements(info.spec->value.shape).value_or(0) * ElementBytes(info.spec->value.dtype));
  return TargetMap{
      .name = plan.name,
      .rows = static_cast<uint64_t>(std::min(rows, plan.rows)),
      .row_bytes = row_bytes,
      .keys_of = [sample](std::span<const uint64_t> rows) { return SampledKeys(sample, rows); }};
}

absl::StatusOr<TargetMap> Maps::Provide(const MapPlan& plan, const Controls& controls) {
  if (plan.existing) return SampleExisting(servers_.front(), plan, controls);
  std::random_device entropy;
  const std::string name = fmt::format("tensorops-load-{:08x}{:08x}", entropy(), entropy());
  // No two maps share a key, so that a read of the wrong one cannot pass.
  const int64_t first_row = std::exchange(rows_made_, rows_made_ + plan.rows);
  for (const Client& server : servers_) {
    // A replica that shares an earlier server's store already has the map.
    if (&server != &servers_.front() && server.GetMap(name).ok()) continue;
    RETURN_IF_ERROR(Import(server, name, plan, first_row, controls));
  }
  return TargetMap{.name = name,
                   .rows = static_cast<uint64_t>(plan.rows),
                   .row_bytes = sizeof(int64_t) + sizeof(float) * static_cast<size_t>(plan.width),
                   .synthetic_width = plan.width,
                   .encoding = plan.encoding,
                   .keys_of = std::bind_front(SyntheticKeys, static_cast<uint64_t>(first_row))};
}

absl::Status Maps::Import(const Client& server, const std::string& name, const MapPlan& plan,
                          int64_t first_row, const Controls& controls) {
  const MapSpec spec{.key = {DType::kInt64}, .value = {DType::kFloat, {plan.width}}};
  ImportHeader header = {.map_name = name, .spec = spec};
  if (plan.encoding != RowEncoding::kNone) header.options = MapOptions{plan.encoding};
  ASSIGN_OR_RETURN(ImportStream stream, server.ImportMap(header));
  const int64_t batch_rows = kFloatsPerBatch / plan.width;
  for (int64_t first = 0; first < plan.rows; first += batch_rows) {
    RETURN_IF_ERROR(ShowProgress("Loading", plan, first, controls));
    RETURN_IF_ERROR(stream.Write(SyntheticRows(
        first_row + first, std::min(batch_rows, plan.rows - first), plan.width, plan.encoding)));
  }
  const absl::StatusOr<MapInfo> info = stream.Commit();
  // A commit whose reply was lost may still have taken effect.
  if (info.ok() || absl::IsUnavailable(info.status()) || absl::IsDeadlineExceeded(info.status())) {
    made_.push_back({&server, name, info.ok() ? info->map_id : 0});
  }
  return info.status();
}

std::vector<std::string> Maps::RemoveMade() {
  std::vector<std::string> leftovers;
  for (const Made& map : std::exchange(made_, {})) {
    const absl::Status status = map.server->DeleteMap(map.name, map.id);
    if (status.ok() || ReasonOf(status) == Reason::kMapAbsent) continue;
    leftovers.push_back(
        fmt::format("The map {0} could not be removed ({1}). To remove it: "
                    "tensorops map delete {0}",
                    map.name, MessageOf(status)));
  }
  return leftovers;
}

}  // namespace tensorops::load
