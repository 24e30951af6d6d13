#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <string_view>

#include "core/base/mutex.h"
#include "server/calls/trace.h"
#include "server/metrics/metrics.h"

namespace tensorops::server {

struct SlowCall {
  std::string_view method;
  std::string_view peer;
  const CallRecord& record;
  // Null unless it ran a pipeline.
  const Trace* trace;
  // The headers x-request-id and traceparent, which the request's own fields take the place of.
  std::optional<std::string_view> request_id;
  std::optional<std::string_view> traceparent;
};

// One line, in which the caller's text is quoted and cut short.
std::string DescribeSlowCall(const SlowCall& call);

// Logs a few slow calls each second, and counts the rest. Thread-safe.
class SlowCallLog {
 public:
  static constexpr int kLinesASecond = 5;

  void Add(const SlowCall& call, std::chrono::steady_clock::time_point now);

 private:
  Mutex mutex_;
  std::chrono::steady_clock::time_point second_end_ ABSL_GUARDED_BY(mutex_);
  int lines_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t left_out_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace tensorops::server
