#include "server/executor/executor.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>

namespace tensorops::server {
namespace {

// They mostly wait for the disk, and the more writers wait at once, the more share each sync.
constexpr size_t kDiskThreads = 32;
// Each has one call's round trips in flight.
constexpr size_t kRemoteThreads = 64;
constexpr std::chrono::milliseconds kRegionSweepInterval{500};

size_t BulkThreads(const Config& config) { return std::max<size_t>(2, config.threads / 4); }

}  // namespace

Executor::Executor(Backend& backend, const Methods& methods, const AccessControl& access,
                   Metrics& metrics)
    : backend_(backend),
      config_(backend.config),
      unknown_{nullptr, &metrics.ForMethod("unknown")},
      admission_(backend, access),
      remote_read_threads_("remote-reads", config_.has_remote_store() ? kRemoteThreads : 0),
      write_threads_("writes", config_.has_remote_store() ? kRemoteThreads : kDiskThreads),
      export_threads_("exports", BulkThreads(config_), ThreadPool::Priority::kBackground),
      import_threads_("imports", BulkThreads(config_), ThreadPool::Priority::kBackground) {
  for (const Method& method : methods) {
    routes_[method.path()] = {&method, &metrics.ForMethod(method.name)};
  }
  if (!config_.shared_memory_prefix.empty()) {
    region_sweeper_ = std::thread(&Executor::SweepRegions, this, stop_.get_future());
  }
}

Executor::~Executor() {
  stop_.set_value();
  if (region_sweeper_.joinable()) region_sweeper_.join();
}

// Frees the shared memory of callers who have gone.
void Executor::SweepRegions(std::future<void> stopped) {
  pthread_setname_np(pthread_self(), "regions");
  while (stopped.wait_for(kRegionSweepInterval) == std::future_status::timeout) {
    backend_.regions.Sweep();
    backend_.regions.RemoveOrphans();
  }
}

const Executor::Route& Executor::Find(std::string_view path) const {
  const auto route = routes_.find(path);
  return route == routes_.end() ? unknown_ : route->second;
}

TaskQueue* Executor::QueueFor(Placement placement) {
  switch (placement) {
    case Placement::kCompute:
    case Placement::kParseFirst:
      return &compute_;
    case Placement::kRemoteReads:
      return &remote_reads_;
    case Placement::kWrites:
      return &writes_;
    case Placement::kExports:
      return &exports_;
    case Placement::kImports:
      return &imports_;
    case Placement::kInline:
    case Placement::kInlineWithHelp:
      break;
  }
  return nullptr;
}

}  // namespace tensorops::server
