#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <string>
#include <vector>

#include "core/offload/offload.h"

// What a device goes through before it serves. Both steps need an Offload that sends it every op,
// and that nothing else uses meanwhile. `pool` may be null.
namespace tensorops::offload {

// Runs every kernel, in several chunks, and compares with the CPU. The error names the first that
// fails or differs.
absl::Status CheckKernels(Offload& offload, ThreadPool* pool);

// Gives the seconds that `run` takes, which does `work` on the device or on the CPU.
using Timer = absl::FunctionRef<absl::StatusOr<double>(const Workload& work, bool on_device,
                                                       absl::FunctionRef<absl::Status()> run)>;

// The best of a few runs.
absl::StatusOr<double> TimeByClock(const Workload& work, bool on_device,
                                   absl::FunctionRef<absl::Status()> run);

// Times whole ops, transfers included, from the largest size down, for as long as the device wins.
absl::StatusOr<std::vector<Crossover>> MeasureCrossovers(Offload& offload, ThreadPool* pool,
                                                         Timer timer = TimeByClock);

// For a log: where the device won. Empty if it never did.
std::string DescribeWins(std::span<const Crossover> crossovers);

}  // namespace tensorops::offload
