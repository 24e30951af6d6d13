#pragma once

#include <absl/status/statusor.h>
#include <sys/types.h>
#include <unistd.h>

#include <atomic>
#include <ctime>
#include <functional>
#include <future>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "client/load/measures/histogram.h"
#include "client/load/workload/random.h"

// One closed loop that drives every server alike. A failure throws, and so ends the benchmark.
namespace tensorops::bench {

inline void Must(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

template <typename T>
T Must(absl::StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

// One thread's connection, with blocking calls. Only Call is timed.
class Caller {
 public:
  virtual ~Caller() = default;
  virtual void DrawRequest(load::Random& random) = 0;
  // From the request in memory to the answer in memory, as one array.
  virtual void Call() = 0;
  virtual bool AnswerIsRight() const = 0;
};

struct Sample {
  double calls_per_second;
  double p50_us;
  double p99_us;
  // User and system time, over all the threads of the process.
  double server_cpu_us_per_call;
  double client_cpu_us_per_call;
};

inline double CpuMicroseconds(pid_t process) {
  clockid_t clock = 0;
  timespec time = {};
  if (clock_getcpuclockid(process, &clock) != 0 || clock_gettime(clock, &time) != 0) {
    throw std::runtime_error("cannot read the CPU time of process " + std::to_string(process));
  }
  return static_cast<double>(time.tv_sec) * 1e6 + static_cast<double>(time.tv_nsec) / 1e3;
}

// Runs each caller on a thread of its own for `duration`, after a warm-up of a quarter of that.
inline Sample Measure(std::span<const std::unique_ptr<Caller>> callers, pid_t server,
                      load::Duration duration) {
  constexpr size_t kCheckInterval = 16;
  enum class Phase { kWarmUp, kMeasure, kEnd };
  std::atomic<Phase> phase = Phase::kWarmUp;
  const auto loop = [&phase](Caller& caller) {
    load::Random random{std::random_device()()};
    std::vector<load::Duration> latencies;
    for (size_t calls = 0; phase != Phase::kEnd; ++calls) {
      caller.DrawRequest(random);
      const auto start = load::Clock::now();
      caller.Call();
      if (phase == Phase::kMeasure) latencies.push_back(load::Clock::now() - start);
      if (calls % kCheckInterval == 0 && !caller.AnswerIsRight()) {
        throw std::runtime_error("a server gave a wrong answer");
      }
    }
    return latencies;
  };
  std::vector<std::future<std::vector<load::Duration>>> threads;
  for (const auto& caller : callers) {
    threads.push_back(std::async(std::launch::async, loop, std::ref(*caller)));
  }

  std::this_thread::sleep_for(duration / 4);
  const double server_before = CpuMicroseconds(server);
  const double client_before = CpuMicroseconds(getpid());
  const auto start = load::Clock::now();
  phase = Phase::kMeasure;
  std::this_thread::sleep_for(duration);
  phase = Phase::kEnd;
  const double seconds = load::ToSeconds(load::Clock::now() - start);
  const double server_cpu = CpuMicroseconds(server) - server_before;
  const double client_cpu = CpuMicroseconds(getpid()) - client_before;

  load::Histogram latency;
  for (auto& thread : threads) {
    for (const load::Duration each : thread.get()) latency.Record(each);
  }
  const auto calls = static_cast<double>(latency.count());
  if (calls == 0) throw std::runtime_error("no call ended in a round; give a longer one");
  return {calls / seconds, load::ToSeconds(latency.Quantile(0.5)) * 1e6,
          load::ToSeconds(latency.Quantile(0.99)) * 1e6, server_cpu / calls, client_cpu / calls};
}

}  // namespace tensorops::bench
