// Times each kernel on resident data, and each op with its transfers, beside the CPU path and the
// device's own copies. It checks every output, and exits with 1 if one is wrong or anything fails,
// and with 2 if a target is missed at the largest size.
//
// Usage: gpu_bench LARGEST_MIB CSV_FILE

#include <absl/strings/numbers.h>

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <vector>

#include "core/base/status.h"
#include "core/calibration/trials.h"
#include "core/cuda/open.h"
#include "core/ops/shuffle.h"
#include "core/runtime/machine.h"
#include "core/runtime/thread_pool.h"
#include "tests/cuda/trees.h"

namespace tensorops::offload {
namespace {

using Kind = Workload::Kind;
using Action = absl::FunctionRef<absl::Status()>;

constexpr double kResidentTarget = 0.7;
constexpr double kTransferTarget = 0.8;
constexpr int kRounds = 7;
// Queued at once, as in torch_peer.py, so that the wait for them is a small part of a round.
constexpr int kLaunchesPerRound = 20;

struct Case {
  // What torch_peer.py calls it.
  std::string_view op;
  Kind kind;
  size_t weight;
};

constexpr Case kCases[] = {
    {"float32", Kind::kSearch4, 10},   {"float32", Kind::kSearch4, 100},
    {"float32", Kind::kSearch4, 1000}, {"float32", Kind::kSearch4, 100'000},
    {"float64", Kind::kSearch8, 100},  {"columns", Kind::kColumnSearch4, 100},
    {"gather", Kind::kGather, 64},     {"gather", Kind::kGather, 256},
    {"gather", Kind::kGather, 1024}};

// The median, after a round to warm up.
absl::StatusOr<double> Seconds(Action round) {
  RETURN_IF_ERROR(round());
  std::vector<double> seconds;
  for (int i = 0; i < kRounds; ++i) {
    const Clock::time_point start = Clock::now();
    RETURN_IF_ERROR(round());
    seconds.push_back(std::chrono::duration<double>(Clock::now() - start).count());
  }
  std::ranges::sort(seconds);
  return seconds[kRounds / 2];
}

// One stream, and memory that lasts as long as it does.
class Workbench {
 public:
  Workbench(Device& device, std::unique_ptr<Stream> stream)
      : device_(device), stream_(std::move(stream)) {}

  absl::StatusOr<double> CopySeconds(Memory source, size_t size) {
    ASSIGN_OR_RETURN(const char* const from, Allocate(source, size));
    ASSIGN_OR_RETURN(char* const to, Allocate(Memory::kDevice, size));
    return QueuedSeconds([&] { return stream_->Copy(to, from, size); });
  }

  absl::StatusOr<double> KernelSeconds(const Trial& trial, std::string_view expected) {
    ASSIGN_OR_RETURN(char* const output, Allocate(Memory::kDevice, expected.size()));
    ASSIGN_OR_RETURN(const cuda::Launch launch, Prepare(trial, output));
    ASSIGN_OR_RETURN(const double seconds, QueuedSeconds([&] { return stream_->Run(launch); }));
    ASSIGN_OR_RETURN(char* const pinned, Allocate(Memory::kPinned, expected.size()));
    RETURN_IF_ERROR(stream_->Copy(pinned, output, expected.size()));
    RETURN_IF_ERROR(Finish());
    if (std::string_view(pinned, expected.size()) == expected) return seconds;
    return absl::InternalError("the kernel's output differs from the CPU's");
  }

 private:
  absl::StatusOr<char*> Allocate(Memory memory, size_t size) {
    ASSIGN_OR_RETURN(allocations_.emplace_back(), device_.Allocate(memory, size));
    return allocations_.back().get();
  }

  absl::StatusOr<const char*> Upload(std::string_view bytes) {
    ASSIGN_OR_RETURN(char* const pinned, Allocate(Memory::kPinned, bytes.size()));
    ASSIGN_OR_RETURN(char* const copy, Allocate(Memory::kDevice, bytes.size()));
    std::ranges::copy(bytes, pinned);
    RETURN_IF_ERROR(stream_->Copy(copy, pinned, bytes.size()));
    return copy;
  }

  absl::StatusOr<cuda::Launch> Prepare(const Trial& trial, char* output) {
    ASSIGN_OR_RETURN(const char* const input, Upload(trial.input.bytes()));
    if (trial.boundaries.empty()) return PrepareGather(trial.input, input, output);
    const Trees trees(trial.boundaries);
    ASSIGN_OR_RETURN(const char* const words, Upload(trees.bytes()));
    const auto search = [&]<typename T>(T) -> cuda::Launch {
      return cuda::BucketizeLaunch<T>{trees.At(words), reinterpret_cast<const T*>(input),
                                      reinterpret_cast<int32_t*>(output), trial.input.size(), 0};
    };
    return trial.input.dtype() == DType::kFloat ? search(float{}) : search(double{});
  }

  absl::StatusOr<cuda::Launch> PrepareGather(const Tensor& value, const char* table, char* output) {
    OpContext cpu;
    ASSIGN_OR_RETURN(const ShuffleResult shuffled,
                     StatelessShuffle(cpu, value, {.seed = {1, 2}, .return_permutation = true}));
    const std::span permutation = shuffled.permutation->values<int64_t>();
    const std::vector<uint32_t> order(permutation.begin(), permutation.end());
    ASSIGN_OR_RETURN(const char* const copy, Upload(Tensor::Vector(std::span(order)).bytes()));
    return cuda::GatherLaunch{.table = table,
                              .order = reinterpret_cast<const uint32_t*>(copy),
                              .rows = order.size(),
                              .row_bytes = value.size() / order.size(),
                              .output = output,
                              .first = 0,
                              .size = value.size()};
  }

  absl::StatusOr<double> QueuedSeconds(Action enqueue) {
    ASSIGN_OR_RETURN(const double round, Seconds([&] {
                       for (int i = 0; i < kLaunchesPerRound; ++i) RETURN_IF_ERROR(enqueue());
                       return Finish();
                     }));
    return round / kLaunchesPerRound;
  }

  absl::Status Finish() {
    for (bool idle = false; !idle;) {
      ASSIGN_OR_RETURN(idle, stream_->IsIdle());
    }
    return absl::OkStatus();
  }

  Device& device_;
  std::vector<std::shared_ptr<char>> allocations_;
  std::unique_ptr<Stream> stream_;
};

struct Figures {
  double cpu_seconds;
  double offloaded_seconds;
  double kernel_seconds;
  // Of the rate at which the device copies within its memory, reads and writes counted.
  double resident_share;
  // Of the rate at which it copies from pinned memory.
  double transfer_share;
};

absl::StatusOr<Figures> Measure(const Workload& work, Device& device, Offload& offload,
                                ThreadPool& pool) {
  const Trial trial = TypicalTrial(work);
  ASSIGN_OR_RETURN(const Tensor expected, trial.Run(OpContext(&pool)));
  ASSIGN_OR_RETURN(const Tensor actual, trial.RunOn(offload, &pool));
  if (actual != expected) return absl::InternalError("the op's output differs from the CPU's");

  Figures figures = {};
  ASSIGN_OR_RETURN(figures.cpu_seconds,
                   Seconds([&] { return trial.Run(OpContext(&pool)).status(); }));
  ASSIGN_OR_RETURN(figures.offloaded_seconds,
                   Seconds([&] { return trial.RunOn(offload, &pool).status(); }));

  ASSIGN_OR_RETURN(std::unique_ptr<Stream> stream, device.NewStream());
  Workbench bench(device, std::move(stream));
  const size_t input = trial.input.bytes().size();
  ASSIGN_OR_RETURN(figures.kernel_seconds, bench.KernelSeconds(trial, expected.bytes()));
  ASSIGN_OR_RETURN(const double copy_seconds,
                   bench.CopySeconds(Memory::kDevice, (input + expected.bytes().size()) / 2));
  ASSIGN_OR_RETURN(const double upload_seconds, bench.CopySeconds(Memory::kPinned, input));
  figures.resident_share = copy_seconds / figures.kernel_seconds;
  // A search's downloads overlap its uploads. A gather's cannot.
  const double crossings = work.kind == Kind::kGather ? 2 : 1;
  figures.transfer_share = crossings * upload_seconds / figures.offloaded_seconds;
  return figures;
}

// Gives whether every target was met.
absl::StatusOr<bool> Run(size_t largest_bytes, const char* csv_path) {
  ASSIGN_OR_RETURN(const std::shared_ptr<Device> device, cuda::OpenDevice());
  ASSIGN_OR_RETURN(
      const std::unique_ptr<Offload> offload,
      Offload::Create(device, {.device_bytes = std::max(1024 * kMiB, 2 * largest_bytes)}));
  ThreadPool pool("compute", UsableCpus());
  std::ofstream csv(csv_path);
  csv << "op,weight,input_bytes,cpu_seconds,offloaded_seconds,kernel_seconds\n";
  fmt::print("{}, and {} CPU threads\n", device->name(), pool.threads());
  fmt::print("{:<56}{:>9}{:>10}{:>10}{:>10}{:>9}{:>9}\n", "", "KiB", "CPU us", "GPU us",
             "kernel us", "of copy", "of link");

  bool all_met = true;
  for (const auto& [op, kind, weight] : kCases) {
    const std::string name = TypicalTrial({kind, weight, 0}).name;
    for (const size_t divisor : {1024, 64, 8, 1}) {
      const size_t bytes = largest_bytes / divisor;
      const absl::StatusOr<Figures> figures =
          Measure({kind, weight, bytes}, *device, *offload, pool);
      if (!figures.ok()) return WithContext(name, figures.status());
      const auto& [cpu, offloaded, kernel, resident_share, transfer_share] = *figures;
      std::string missed;
      if (divisor == 1 && resident_share < kResidentTarget) missed += "  MISSED: copy";
      if (divisor == 1 && transfer_share < kTransferTarget) missed += "  MISSED: link";
      all_met &= missed.empty();
      fmt::print("{:<56}{:>9}{:>10.1f}{:>10.1f}{:>10.1f}{:>8.0f}%{:>8.0f}%{}\n", name, bytes / kKiB,
                 cpu * 1e6, offloaded * 1e6, kernel * 1e6, resident_share * 100,
                 transfer_share * 100, missed);
      std::fflush(stdout);
      csv << fmt::format("{},{},{},{},{},{}\n", op, weight, bytes, cpu, offloaded, kernel);
    }
  }
  if (!csv.flush()) return InvalidArgument("cannot write {}", csv_path);
  return all_met;
}

}  // namespace
}  // namespace tensorops::offload

int main(int argc, char** argv) {
  uint32_t largest_mib = 0;
  if (argc != 3 || !absl::SimpleAtoi(argv[1], &largest_mib) || largest_mib == 0) {
    fmt::print(stderr, "Usage: gpu_bench LARGEST_MIB CSV_FILE\n");
    return 1;
  }
  const absl::StatusOr<bool> met = tensorops::offload::Run(largest_mib * tensorops::kMiB, argv[2]);
  if (met.ok()) return *met ? 0 : 2;
  fmt::print(stderr, "{}\n", tensorops::MessageOf(met.status()));
  return 1;
}
