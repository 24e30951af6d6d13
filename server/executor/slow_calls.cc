#include "server/executor/slow_calls.h"

#include <absl/strings/str_split.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <functional>
#include <vector>

#include "core/base/status.h"

namespace tensorops::server {
namespace {

constexpr size_t kStepsShown = 3;

std::string Milliseconds(double seconds) { return fmt::format("{:.3f} ms", seconds * 1e3); }

// From a W3C traceparent: VERSION-TRACE-PARENT-FLAGS. Empty if that is not valid.
std::string_view TraceIdOf(std::string_view traceparent) {
  const std::vector<std::string_view> parts = absl::StrSplit(traceparent, absl::MaxSplits('-', 4));
  if (parts.size() < 4) return {};
  const std::string_view id = parts[1];
  const bool is_valid = id.size() == 32 && id.find_first_not_of("0123456789abcdef") == id.npos &&
                        id.find_first_not_of('0') != id.npos;
  return is_valid ? id : std::string_view();
}

std::string DescribeRun(const Trace& trace) {
  std::string text;
  if (!trace.pipeline.empty()) {
    text += fmt::format("; pipeline {} version {}", Quoted(trace.pipeline), trace.version);
  }
  if (trace.rows) text += fmt::format("; {} rows", *trace.rows);
  if (trace.steps.empty()) return text;
  std::vector<Trace::Timing> slowest(std::min(kStepsShown, trace.steps.size()));
  std::ranges::partial_sort_copy(trace.steps, slowest, std::greater(), &Trace::Timing::seconds,
                                 &Trace::Timing::seconds);
  text += fmt::format("; wait {}; slowest steps", Milliseconds(trace.wait_seconds));
  for (const Trace::Timing& step : slowest) {
    text += fmt::format("{} {} {}", &step == slowest.data() ? "" : ",", Quoted(step.name),
                        Milliseconds(step.seconds));
  }
  return text + "; encoding " + Milliseconds(trace.encoding_seconds);
}

}  // namespace

std::string DescribeSlowCall(const SlowCall& call) {
  const CallRecord& record = call.record;
  std::string text = fmt::format(
      "slow call: {} from {} took {} ({} queued, {} working): {}", call.method, call.peer,
      Milliseconds(Seconds(record.total).count()), Milliseconds(Seconds(record.queue).count()),
      Milliseconds(Seconds(record.compute).count()),
      absl::StatusCodeToString(record.status.code()));
  std::string_view request_id = call.request_id.value_or("");
  std::string_view traceparent = call.traceparent.value_or("");
  if (call.trace != nullptr) {
    text += DescribeRun(*call.trace);
    if (!call.trace->request_id.empty()) request_id = call.trace->request_id;
    if (!call.trace->traceparent.empty()) traceparent = call.trace->traceparent;
  }
  if (!request_id.empty()) text += "; request id " + Quoted(request_id);
  if (const std::string_view id = TraceIdOf(traceparent); !id.empty()) {
    text += fmt::format("; trace id {}", id);
  }
  return text;
}

void SlowCallLog::Add(const SlowCall& call, std::chrono::steady_clock::time_point now) {
  size_t left_out = 0;
  {
    const Lock lock(mutex_);
    if (now >= second_end_) {
      second_end_ = now + std::chrono::seconds(1);
      lines_ = 0;
    }
    if (lines_ == kLinesASecond) {
      ++left_out_;
      return;
    }
    ++lines_;
    left_out = std::exchange(left_out_, 0);
  }
  spdlog::warn("{}{}", DescribeSlowCall(call),
               left_out == 0 ? "" : fmt::format("; {} more since the last line", left_out));
}

}  // namespace tensorops::server
