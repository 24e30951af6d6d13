#pragma once

#include <absl/status/status.h>

#include <condition_variable>
#include <cstdint>
#include <set>
#include <span>

#include "core/base/mutex.h"
#include "core/redis/waiting.h"

namespace tensorops::redis {

// The ids of some work that this server's threads are doing, so that others can wait for it. Waits
// fail once their context is unwanted. Thread-safe.
class InProgress {
 public:
  // First waits for any other work with that id to end.
  absl::Status Begin(const OpContext& context, uint64_t id);
  void End(uint64_t id);
  // Returns once none of `ids` is in progress, or at `give_up`.
  absl::Status AwaitEnd(const OpContext& context, std::span<const uint64_t> ids,
                        Clock::time_point give_up);

 private:
  Mutex mutex_;
  std::condition_variable_any ended_;
  std::set<uint64_t> ids_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorops::redis
