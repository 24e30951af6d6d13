#include "core/calibration/startup.h"

#include <algorithm>
#include <array>

#include "core/base/status.h"
#include "core/calibration/trials.h"
#include "core/cuda/kernels/grid.h"

namespace tensorops::offload {
namespace {

using Kind = Workload::Kind;

constexpr size_t kLargestTimedBytes = 32 * kMiB;
// A smaller call runs on the thread that read it, and leaving that costs more than it could save.
constexpr size_t kSmallestTimedBytes = 512 * kKiB;
constexpr int kTimedRuns = 4;
// A narrower win could be noise.
constexpr double kWinningShareOfCpuTime = 0.9;

// Indexed by Kind.
constexpr std::array kKindNames = {"Bucketize of 4-byte values", "Bucketize of 8-byte values",
                                   "per-column Bucketize of 4-byte values",
                                   "per-column Bucketize of 8-byte values", "StatelessShuffle"};

absl::Status CheckTrial(const Trial& trial, Offload& offload, ThreadPool* pool) {
  ASSIGN_OR_RETURN(const Tensor expected, trial.Run(OpContext(pool)));
  ASSIGN_OR_RETURN(const Tensor actual, trial.RunOn(offload, pool));
  if (actual == expected) return absl::OkStatus();
  const auto differs = std::ranges::mismatch(actual.bytes(), expected.bytes()).in1;
  return Error(absl::StatusCode::kInternal, "{} differs from the CPU's at byte {} of its output",
               trial.name, differs - actual.bytes().begin());
}

absl::StatusOr<Crossover> MeasureCrossover(Kind kind, size_t weight, Offload& offload,
                                           ThreadPool* pool, Timer timer) {
  Crossover crossover = {kind, weight, std::nullopt};
  const size_t largest = std::min(kLargestTimedBytes, offload.device_bytes() / 2);
  for (size_t bytes = largest; bytes >= kSmallestTimedBytes; bytes /= 2) {
    const Workload work = {kind, weight, bytes};
    const Trial trial = TypicalTrial(work);
    ASSIGN_OR_RETURN(const double cpu_seconds,
                     timer(work, false, [&] { return trial.Run(OpContext(pool)).status(); }));
    ASSIGN_OR_RETURN(const double device_seconds,
                     timer(work, true, [&] { return trial.RunOn(offload, pool).status(); }));
    if (device_seconds > kWinningShareOfCpuTime * cpu_seconds) break;
    crossover.least_input_bytes = bytes;
  }
  return crossover;
}

}  // namespace

absl::Status CheckKernels(Offload& offload, ThreadPool* pool) {
  // Enough for a stream to be used twice, and for a last chunk that is ragged.
  const size_t bytes =
      (kStreamsPerCall + 1) * std::min(offload.most_chunk_bytes(), ChunkPlan::kSmallestChunkBytes) +
      100;
  for (const DType dtype : {DType::kFloat, DType::kDouble, DType::kInt32, DType::kInt64}) {
    for (const size_t columns : {1, 7}) {
      for (const size_t boundaries : {size_t{100}, cuda::kMostSharedWords}) {
        const size_t rows = (bytes / ElementBytes(dtype) / columns) | 1;
        RETURN_IF_ERROR(CheckTrial(AwkwardSearch(dtype, rows, columns, boundaries), offload, pool));
      }
    }
  }
  for (const size_t row_bytes : {17, 18, 20, 24, 48}) {
    RETURN_IF_ERROR(CheckTrial(TypicalTrial({Kind::kGather, row_bytes, bytes}), offload, pool));
  }
  return absl::OkStatus();
}

absl::StatusOr<double> TimeByClock(const Workload&, bool, absl::FunctionRef<absl::Status()> run) {
  Clock::duration best = Clock::duration::max();
  for (int i = 0; i < kTimedRuns; ++i) {
    const Clock::time_point start = Clock::now();
    RETURN_IF_ERROR(run());
    best = std::min(best, Clock::now() - start);
  }
  return std::chrono::duration<double>(best).count();
}

absl::StatusOr<std::vector<Crossover>> MeasureCrossovers(Offload& offload, ThreadPool* pool,
                                                         Timer timer) {
  std::vector<Crossover> crossovers;
  for (const Kind kind :
       {Kind::kSearch4, Kind::kSearch8, Kind::kColumnSearch4, Kind::kColumnSearch8}) {
    for (const size_t boundaries : {4, 100, 4000}) crossovers.push_back({kind, boundaries, {}});
  }
  for (const size_t row_bytes : {32, 256}) crossovers.push_back({Kind::kGather, row_bytes, {}});
  for (Crossover& crossover : crossovers) {
    ASSIGN_OR_RETURN(crossover,
                     MeasureCrossover(crossover.kind, crossover.weight, offload, pool, timer));
  }
  return crossovers;
}

std::string DescribeWins(std::span<const Crossover> crossovers) {
  std::string text;
  for (const auto& [kind, weight, least_input_bytes] : crossovers) {
    if (!least_input_bytes) continue;
    text += fmt::format("{}{} with {} {} from {} KiB", text.empty() ? "" : "; ",
                        kKindNames[static_cast<size_t>(kind)], weight,
                        kind == Kind::kGather ? "bytes a row" : "boundaries",
                        *least_input_bytes / kKiB);
  }
  return text;
}

}  // namespace tensorops::offload
