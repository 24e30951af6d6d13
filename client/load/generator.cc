#include "client/load/generator.h"

#include <sys/prctl.h>

#include <algorithm>
#include <deque>
#include <future>
#include <thread>

#include "client/load/measures/step.h"
#include "client/load/measures/thread_demand.h"
#include "client/load/recorder.h"
#include "core/base/bytes.h"
#include "core/base/mutex.h"

namespace tensorops::load {
namespace {

// How often progress is shown, and how long a stop can go unnoticed.
constexpr std::chrono::milliseconds kTick{100};
// How long past the end of a step an open loop may go on sending calls that are overdue.
constexpr std::chrono::seconds kCatchUpTime{1};

// Bounds the memory that an open loop takes when the server stalls.
int64_t MaxCallsInFlight(const Workload& workload) {
  constexpr double kMostBytes = 1024 * kMiB;
  return static_cast<int64_t>(std::clamp(kMostBytes / workload.mean_call_bytes(), 8.0, 10'000.0));
}

// Counts calls in flight. Thread-safe, and may be destroyed once AwaitNone has returned.
class InFlight {
 public:
  // Waits until fewer than `limit` calls are in flight. Returns whether it had to wait.
  bool Enter(int64_t limit) {
    const Lock lock(mutex_);
    const bool was_full = count_ >= limit;
    while (count_ >= limit) fell_.Wait(mutex_);
    ++count_;
    return was_full;
  }

  void Leave() {
    const Lock lock(mutex_);
    --count_;
    fell_.WakeAll();
  }

  void AwaitNone() {
    const Lock lock(mutex_);
    while (count_ > 0) fell_.Wait(mutex_);
  }

 private:
  Mutex mutex_;
  Condition fell_;
  int64_t count_ ABSL_GUARDED_BY(mutex_) = 0;
};

class Generator {
 public:
  Generator(const Workload& workload, std::span<const Client> connections, Load load,
            const Timing& timing, const Controls& controls)
      : workload_(workload),
        connections_(connections),
        load_(load),
        timing_(timing),
        controls_(controls) {}

  std::optional<Step> Run() {
    std::promise<void> measured;
    std::vector<std::thread> senders = StartSenders(measured.get_future().share());
    StartCallers();

    ShowProgressUntil(measurement_start_);
    const ThreadDemand demand;
    ShowProgressUntil(end_);
    const Duration duration = std::min(Clock::now(), end_) - measurement_start_;
    const double busiest_thread = demand.BusiestShare();
    measured.set_value();

    for (std::thread& sender : senders) sender.join();
    in_flight_.AwaitNone();
    if (duration <= Duration::zero()) return std::nullopt;
    Step step = recorder_.Finish(duration);
    step.generator.busiest_thread = busiest_thread;
    return step;
  }

 private:
  // Used by one thread at a time.
  struct Caller {
    AsyncClient client;
    Random random{std::random_device()()};
  };

  void StartCallers() {
    for (int i = 0; i < load_.concurrency; ++i) {
      in_flight_.Enter(load_.concurrency);
      const Client& connection = connections_[callers_.size() % connections_.size()];
      CallAgain(callers_.emplace_back(Caller{connection.async()}));
    }
  }

  // The closed loop. Each reply sends the next call from the thread that delivers it.
  void CallAgain(Caller& caller) {
    const Workload::Call call = workload_.Draw(caller.random);
    const Recorder::Call record{.kind = call.kind, .due = Clock::now()};
    if (record.due >= end_ || controls_.stop) return in_flight_.Leave();
    call.send(caller.client, [this, &caller, record](const Outcome& outcome) {
      recorder_.Record(record, outcome);
      CallAgain(caller);
    });
  }

  // The threads stay until `measured`, because ThreadDemand sees only those that are alive.
  std::vector<std::thread> StartSenders(const std::shared_future<void>& measured) {
    std::vector<std::thread> senders;
    for (size_t i = 0; load_.is_open() && i < connections_.size(); ++i) {
      senders.emplace_back([this, i, measured] {
        // By default Linux may end a sleep 50 microseconds late, which would count as latency.
        prctl(PR_SET_TIMERSLACK, 1);
        SendOnSchedule(i);
        measured.wait();
      });
    }
    return senders;
  }

  // One connection's share of the open loop. Poisson shares add up to a Poisson process, and fixed
  // ones are staggered. The schedule never slips: a call that goes late is timed from when it was
  // due, so a stall costs every call that it delays.
  void SendOnSchedule(size_t connection) {
    Caller caller{connections_[connection].async()};
    const int64_t limit = MaxCallsInFlight(workload_);
    const double rate = load_.rate / static_cast<double>(connections_.size());
    const bool poisson = timing_.arrivals == Arrivals::kPoisson;
    std::exponential_distribution<double> gap(rate);
    const double first = static_cast<double>(connection) / load_.rate;
    double offset = 0;
    // True from a wait for the server's backlog until the sender has caught up with its schedule.
    bool held_back = false;
    for (double sent = 0;; ++sent) {
      offset = poisson ? offset + gap(caller.random) : first + sent / rate;
      const Clock::time_point due = start_ + FromSeconds(offset);
      if (due >= end_) return;
      const Workload::Call call = workload_.Draw(caller.random);
      if (Clock::now() < due) held_back = false;
      if (!SleepUntil(due)) return;
      held_back |= in_flight_.Enter(limit);

      const Clock::time_point now = Clock::now();
      if (now >= end_ + kCatchUpTime) {
        const double seconds_left = ToSeconds(end_ - std::max(due, measurement_start_));
        recorder_.RecordUnsent(static_cast<int64_t>(std::ceil(seconds_left * rate)));
        return in_flight_.Leave();
      }
      Recorder::Call record{.kind = call.kind, .due = due};
      if (!held_back) record.send_delay = now - due;
      call.send(caller.client, [this, record](const Outcome& outcome) {
        recorder_.Record(record, outcome);
        in_flight_.Leave();
      });
    }
  }

  // False if the test was stopped.
  bool SleepUntil(Clock::time_point time) const {
    for (auto now = Clock::now(); now < time && !controls_.stop; now = Clock::now()) {
      std::this_thread::sleep_until(std::min(time, now + kTick));
    }
    return !controls_.stop;
  }

  void ShowProgressUntil(Clock::time_point time) {
    while (SleepUntil(std::min(time, Clock::now() + kTick)) && Clock::now() < time) {
      controls_.show_progress(fmt::format("{}: {}", LoadText(load_), ProgressText()));
    }
  }

  std::string ProgressText() {
    const double seconds = ToSeconds(Clock::now() - measurement_start_);
    if (seconds <= 0) return "warming up";
    const Recorder::Snapshot so_far = recorder_.snapshot();
    return fmt::format("{:.0f} of {}, {} replies/s, p99 {}, {} errors", std::floor(seconds),
                       DurationText(timing_.duration),
                       NumberText(static_cast<double>(so_far.replies) / seconds),
                       DurationText(so_far.p99), so_far.errors);
  }

  const Workload& workload_;
  const std::span<const Client> connections_;
  const Load load_;
  const Timing timing_;
  const Controls& controls_;
  const Clock::time_point start_ = Clock::now();
  const Clock::time_point measurement_start_ = start_ + timing_.warmup;
  const Clock::time_point end_ = measurement_start_ + timing_.duration;

  Recorder recorder_{load_, workload_.kinds(), measurement_start_, timing_.duration};
  InFlight in_flight_;
  std::deque<Caller> callers_;
};

}  // namespace

std::optional<Step> RunStep(const Workload& workload, std::span<const Client> connections,
                            Load load, const Timing& timing, const Controls& controls) {
  return Generator(workload, connections, load, timing, controls).Run();
}

}  // namespace tensorops::load
