#include "server/open_device.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "core/base/status.h"
#include "core/calibration/startup.h"
#include "core/cuda/open.h"

namespace tensorops::server {
namespace {

using offload::Offload;

constexpr size_t kMostLanes = 32;

void LogFailure(const absl::Status& cause, bool set_aside) {
  if (set_aside) {
    spdlog::error("the GPU is set aside until the server restarts: {}", MessageOf(cause));
  } else {
    spdlog::warn("the GPU failed an op: {}", MessageOf(cause));
  }
}

// Where the device is to be used, for the log.
absl::StatusOr<std::string> Prepare(const Config& config, Offload& offload, ThreadPool& compute) {
  RETURN_IF_ERROR(offload::CheckKernels(offload, &compute));
  if (config.device == "cuda") return "every Bucketize and StatelessShuffle";
  ASSIGN_OR_RETURN(auto crossovers, offload::MeasureCrossovers(offload, &compute));
  std::string wins = offload::DescribeWins(crossovers);
  if (wins.empty()) return absl::NotFoundError("faster than the CPU at no size measured");
  offload.OffloadOnlyPast(std::move(crossovers));
  return wins;
}

absl::StatusOr<std::unique_ptr<Offload>> OpenGpu(const Config& config, ThreadPool& compute) {
  ASSIGN_OR_RETURN(const std::shared_ptr<offload::Device> device, cuda::OpenDevice());
  // Of several compute threads, one is always free of the device.
  const size_t lanes = std::clamp<size_t>(compute.threads() - 1, 1, kMostLanes);
  absl::StatusOr<std::unique_ptr<Offload>> offload = Offload::Create(
      device, {.device_bytes = config.max_device_bytes, .lanes = lanes, .on_failure = LogFailure});
  if (!offload.ok()) return WithContext(device->name() + ", --max-device-bytes", offload.status());
  const absl::StatusOr<std::string> uses = Prepare(config, **offload, compute);
  if (!uses.ok()) return WithContext(device->name(), uses.status());
  (*offload)->ResetCounts();
  spdlog::info("using {} for {}", device->name(), *uses);
  return offload;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Offload>> OpenDevice(const Config& config, ThreadPool& compute) {
  if (config.device == "cpu") return std::make_unique<Offload>();
  absl::StatusOr<std::unique_ptr<Offload>> offload = OpenGpu(config, compute);
  if (offload.ok()) return offload;
  if (config.device == "cuda") return WithContext("--device cuda", offload.status());
  spdlog::warn("--device auto uses no GPU: {}", MessageOf(offload.status()));
  return std::make_unique<Offload>();
}

}  // namespace tensorops::server
