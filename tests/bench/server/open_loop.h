#pragma once

#include <atomic>
#include <cmath>
#include <functional>
#include <mutex>
#include <thread>

#include "tests/bench/server/measure.h"

namespace tensorops::bench {

using Done = std::function<void(const absl::Status&)>;
// Starts one call.
using Send = std::function<void(const Done&)>;

struct Outcome {
  // Of the calls that succeeded, from when each was due to be sent.
  std::vector<double> latencies;
  size_t refused = 0;
  size_t expired = 0;
};

// Sends at a fixed rate, whatever the replies do.
inline Outcome OpenLoop(double rate, double seconds, const Send& send) {
  Outcome outcome;
  std::mutex mutex;
  std::atomic<size_t> finished = 0;
  const auto calls = static_cast<size_t>(rate * seconds);
  const Clock::time_point start = Clock::now();
  for (size_t i = 0; i < calls; ++i) {
    const auto due =
        start + std::chrono::nanoseconds(std::llround(1e9 * static_cast<double>(i) / rate));
    std::this_thread::sleep_until(due);
    send([&, due](const absl::Status& status) {
      {
        const std::lock_guard lock(mutex);
        if (status.ok()) {
          outcome.latencies.push_back(SecondsSince(due));
        } else if (ReasonOf(status) == Reason::kOverloaded) {
          ++outcome.refused;
        } else if (absl::IsDeadlineExceeded(status)) {
          ++outcome.expired;
        } else {
          Check(status);
        }
      }
      ++finished;
    });
  }
  while (finished != calls) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return outcome;
}

}  // namespace tensorops::bench
