#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "client/load/measures/step.h"
#include "client/load/workload/workload.h"
#include "core/base/mutex.h"
#include "core/base/status.h"

namespace tensorops::load {

// Sorts the outcomes of calls into a Step. Thread-safe.
class Recorder {
 public:
  struct Call {
    size_t kind;
    Clock::time_point due;
    // How late the call was sent. Absent if a delay would not be the generator's fault.
    std::optional<Duration> send_delay = {};
  };

  struct Snapshot {
    int64_t replies;
    int64_t errors;
    Duration p99;
  };

  // The measurement begins at `start`.
  Recorder(Load load, size_t kinds, Clock::time_point start, Duration duration)
      : start_(start), step_{.load = load, .duration = duration} {
    step_.kinds.resize(kinds);
    const int64_t count = std::clamp<int64_t>(duration / kShortestInterval, 1, kMostIntervals);
    interval_ = (duration + Duration(count - 1)) / count;
    for (int64_t i = 0; i < count; ++i) step_.timeline.push_back({i * interval_, interval_});
  }

  void Record(const Call& call, const Outcome& outcome) {
    const bool failed = !outcome.status.ok() || outcome.answer == Answer::kWrong;
    const Lock lock(mutex_);
    if (Interval* const ended_in = IntervalAt(outcome.time)) {
      ++(failed ? ended_in->errors : ended_in->replies);
      if (!failed) ++step_.replies;
    }
    Interval* const due_in = IntervalAt(call.due);
    if (due_in == nullptr) return;
    const Duration latency = outcome.time - call.due;
    due_in->latency.Record(latency);
    for (Tally* const tally : {&step_.total, &step_.kinds[call.kind]}) {
      ++tally->calls;
      if (failed) ++tally->errors;
      if (outcome.answer != Answer::kUnchecked) ++tally->checked;
      tally->latency.Record(latency);
    }
    if (call.send_delay) step_.generator.send_delay.Record(*call.send_delay);
    if (outcome.answer == Answer::kWrong) {
      AddFailures(kWrongAnswer, 1, "the reply differs from the answer that was expected");
    } else if (failed) {
      AddFailures(NameOf(outcome.status), 1, MessageOf(outcome.status));
    }
  }

  void RecordUnsent(int64_t count) {
    if (count <= 0) return;
    const Lock lock(mutex_);
    step_.total.calls += count;
    step_.total.errors += count;
    AddFailures(kNotSent, count, "the step ended before these calls could be sent");
  }

  Snapshot snapshot() {
    const Lock lock(mutex_);
    return {step_.replies, step_.total.errors, step_.total.latency.Quantile(0.99)};
  }

  // `duration` is how much of the measurement ran.
  Step Finish(Duration duration) {
    const Lock lock(mutex_);
    step_.duration = duration;
    std::erase_if(step_.timeline, [&](const Interval& each) { return each.start >= duration; });
    return std::move(step_);
  }

 private:
  static constexpr std::chrono::milliseconds kShortestInterval{100};
  static constexpr int64_t kMostIntervals = 200;

  static std::string NameOf(const absl::Status& failure) {
    const std::string code = absl::StatusCodeToString(failure.code());
    const std::string_view reason = ReasonName(ReasonOf(failure));
    return reason.empty() ? code : fmt::format("{}/{}", code, reason);
  }

  // Null outside the measurement.
  Interval* IntervalAt(Clock::time_point time) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (time < start_ || time >= start_ + step_.duration) return nullptr;
    return &step_.timeline[static_cast<size_t>((time - start_) / interval_)];
  }

  void AddFailures(const std::string& name, int64_t count, std::string_view message)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    constexpr size_t kKeptBytes = 300;
    Failures& failures = step_.failures[name];
    if (failures.count == 0) failures.first_message = message.substr(0, kKeptBytes);
    failures.count += count;
  }

  const Clock::time_point start_;
  Duration interval_;

  Mutex mutex_;
  Step step_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorops::load
