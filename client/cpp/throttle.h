#pragma once

#include <absl/status/status.h>
#include <absl/time/time.h>

#include <cstddef>
#include <map>
#include <string>
#include <string_view>

#include "core/base/mutex.h"

namespace tensorops::client_internal {

// Holds back the calls that an overloaded server would refuse. Receiving a request only to refuse
// it takes the processor time with which the server would have answered another.
//
// Each refusal lowers a method's limit to the calls that are still in flight, and successes raise
// it slowly, so the server goes on refusing a few calls. Thread-safe.
class Throttle {
 public:
  static constexpr size_t kLowestLimit = 16;
  // Few enough that a flooded server refuses again before the limit ends.
  static constexpr size_t kSuccessesPerRaise = 8;
  // A limit ends this long after the last refusal.
  static constexpr absl::Duration kLimitLifetime = absl::Milliseconds(20);

  // If true, the call counts as in flight until End.
  bool TryBegin(std::string_view method, absl::Time now);
  void End(std::string_view method, const absl::Status& outcome, absl::Time now);

 private:
  struct Calls {
    size_t in_flight = 0;
    size_t successes = 0;
    size_t limit = 0;
    absl::Time limit_end = absl::InfinitePast();
  };

  Calls& Of(std::string_view method) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Mutex mutex_;
  std::map<std::string, Calls, std::less<>> methods_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorops::client_internal
