#pragma once

#include <absl/status/statusor.h>

#include <atomic>
#include <memory>
#include <utility>

#include "core/base/status.h"
#include "core/maps/store.h"
#include "core/offload/offload.h"
#include "core/pipeline/item_cache.h"
#include "core/runtime/quota.h"
#include "core/runtime/thread_pool.h"
#include "server/calls/map_counters.h"
#include "server/calls/slow_clients.h"
#include "server/config/config.h"
#include "server/pipelines/registry.h"
#include "server/shared_memory/regions.h"

namespace tensorops::server {

// What all calls act on. Thread-safe.
class Backend {
 public:
  enum class Phase {
    kRecovering,
    kServing,
    // Unready, so that balancers move away, but still serving.
    kDraining,
    // Taking no new calls.
    kClosing,
  };

  explicit Backend(Config settings)
      : config(std::move(settings)),
        inflight_bytes(config.max_inflight_bytes),
        compute("compute", config.threads) {}
  // Models draw on the store's memory, and so go before it does.
  ~Backend() { pipelines.model_loader().Stop(); }

  // Call it only once.
  void SetStore(std::unique_ptr<MapStore> store) {
    store_ = std::move(store);
    if (store_->remote())
      remote_steps_ = std::make_unique<ThreadPool>("remote-steps", kRemoteStepThreads);
    has_store_ = true;
  }

  absl::StatusOr<MapStore*> store() const {
    if (has_store_) return store_.get();
    return Error(Reason::kOverloaded, "the server is still loading its maps");
  }

  // Where a pipeline's steps wait for a remote store, all at once. Null if store() is local.
  ThreadPool* remote_steps() const { return remote_steps_.get(); }

  const Config config;
  std::atomic<Phase> phase = Phase::kRecovering;
  Quota inflight_bytes;
  // The part of those that writes hold, so that a store that takes none leaves some for reads.
  Quota write_bytes{config.max_inflight_bytes / 2};
  SlowClients slow_clients{inflight_bytes};
  std::atomic<size_t> refused_connections = 0;
  MapCounters map_counters;
  PipelineRegistry pipelines{config.threads};
  ItemCache item_cache{config.item_cache_bytes};
  Regions regions{config};
  // Replaced, if at all, before any other thread uses the backend.
  std::unique_ptr<offload::Offload> device = std::make_unique<offload::Offload>();
  ThreadPool compute;

 private:
  static constexpr size_t kRemoteStepThreads = 32;

  std::unique_ptr<MapStore> store_;
  std::unique_ptr<ThreadPool> remote_steps_;
  std::atomic<bool> has_store_ = false;
};

}  // namespace tensorops::server
