#pragma once

#include <absl/status/status.h>

#include <atomic>
#include <chrono>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "core/base/mutex.h"
#include "core/maps/store.h"
#include "core/onnx/model.h"
#include "core/runtime/quota.h"
#include "core/runtime/thread_pool.h"
#include "server/models/inspect.h"

namespace tensorops::server {

// Why a model is loaded.
enum class LoadPurpose {
  // It must fit in the store's memory, and the publisher hears of a failure.
  kPublish,
  // The store has it already. So it is loaded even past the store's limit, and a failure is logged.
  kServe,
};

// The model in one map, from the request to load it until its last user lets go. Thread-safe.
class StoredModel : public std::enable_shared_from_this<StoredModel> {
 public:
  // `label` names it in errors and in the log.
  StoredModel(MapStore& store, uint64_t map_id, std::string label, LoadPurpose purpose)
      : store_(store), map_id_(map_id), label_(std::move(label)), purpose_(purpose) {}

  // Null until it is loaded and warmed up. From then on it never changes.
  const onnx::Model* model() const { return loaded_.load(std::memory_order_acquire); }
  // Only for a model that is loaded.
  const ModelTraits& traits() const { return traits_; }
  // The outcome of the latest attempt to load it.
  std::shared_future<absl::Status> attempt() const;

 private:
  friend class ModelLoader;
  using Clock = std::chrono::steady_clock;

  // Null unless an attempt is due, which the caller must then make with Attempt.
  std::shared_ptr<std::promise<absl::Status>> BeginAttempt();
  absl::Status Attempt();
  absl::Status Load();
  // Stops any load and frees the store's memory. Gives the session, which is slow to destroy.
  std::shared_ptr<const onnx::Model> Abandon();

  MapStore& store_;
  const uint64_t map_id_;
  const std::string label_;
  const LoadPurpose purpose_;
  Cancellation abandoned_;
  ModelTraits traits_;
  std::atomic<const onnx::Model*> loaded_ = nullptr;

  mutable Mutex mutex_;
  std::shared_future<absl::Status> attempt_ ABSL_GUARDED_BY(mutex_);
  // The end of time during an attempt, and after one that is final.
  Clock::time_point next_attempt_ ABSL_GUARDED_BY(mutex_) = Clock::time_point::min();
  bool has_warned_ ABSL_GUARDED_BY(mutex_) = false;
  std::shared_ptr<const onnx::Model> model_ ABSL_GUARDED_BY(mutex_);
  std::optional<Reservation> memory_ ABSL_GUARDED_BY(mutex_);
};

// Loads models on background threads of its own, each map's once. No method but Stop waits.
// Thread-safe. It must outlive what Find has given.
class ModelLoader {
 public:
  // A model's rows are split as for `compute_threads`, whichever threads a call gets. So the same
  // call always gives the same bytes.
  explicit ModelLoader(size_t compute_threads) : compute_threads_(compute_threads) {}

  size_t compute_threads() const { return compute_threads_; }
  // One for each call that waits for a load.
  Quota& waiting_calls() { return waiting_calls_; }

  // The map's model, which is new unless another caller still has it.
  std::shared_ptr<StoredModel> Find(MapStore& store, uint64_t map_id, std::string label,
                                    LoadPurpose purpose);
  // Starts the first attempt to load the model, or the next after a failure that may pass.
  void LoadIfDue(StoredModel& model);
  // Whether an attempt is queued or running.
  bool busy() const { return attempts_ != 0; }

  // Ends all loads and frees all models. Call it after the last run, and before the store goes.
  void Stop();

 private:
  void Release(StoredModel& model);

  // Leaves some of the threads that read a remote store to other pipelines' calls.
  static constexpr size_t kMostWaitingCalls = 48;

  const size_t compute_threads_;
  Quota waiting_calls_{kMostWaitingCalls};
  std::atomic<size_t> attempts_ = 0;
  Mutex mutex_;
  // By map id. A handle counts a model's users alone, and not a load in progress.
  std::map<uint64_t, std::weak_ptr<StoredModel>> handles_ ABSL_GUARDED_BY(mutex_);
  // Null before the first load, and after Stop.
  std::unique_ptr<ThreadPool> threads_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorops::server
