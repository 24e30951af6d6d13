#include <sched.h>
#include <unistd.h>

#include <atomic>
#include <functional>
#include <mutex>
#include <random>
#include <thread>

#include "tests/bench/server/measure.h"
#include "tests/support/server_process.h"

namespace tensorops::bench {
namespace {

struct Outcome {
  // Of the calls that succeeded, from when each was due to be sent.
  std::vector<double> latencies;
  size_t refused = 0;
  size_t expired = 0;
};

// Sends at a fixed rate, whatever the replies do.
template <typename Send>
Outcome OpenLoop(double rate, double seconds, Send send) {
  Outcome outcome;
  std::mutex mutex;
  std::atomic<size_t> finished = 0;
  const auto calls = static_cast<size_t>(rate * seconds);
  const Clock::time_point start = Clock::now();
  for (size_t i = 0; i < calls; ++i) {
    const auto due =
        start + std::chrono::nanoseconds(std::llround(1e9 * static_cast<double>(i) / rate));
    std::this_thread::sleep_until(due);
    send().OnDone([&, due](const auto& result) {
      {
        const std::lock_guard lock(mutex);
        if (result.ok()) {
          outcome.latencies.push_back(SecondsSince(due));
        } else if (ReasonOf(result.status()) == Reason::kOverloaded) {
          ++outcome.refused;
        } else if (absl::IsDeadlineExceeded(result.status())) {
          ++outcome.expired;
        } else {
          Check(result.status());
        }
      }
      ++finished;
    });
  }
  while (finished != calls) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return outcome;
}

// Imports, grows and deletes a table until it is stopped. It stands for a client on another
// machine, so it gives way to the client that is being timed.
void Churn(const std::string& address, const std::stop_token& stop, std::atomic<int>& rounds) {
  [[maybe_unused]] const int niceness = nice(19);
  const Client client = Connect(address);
  const Tensor values = Checked(
      Tensor::Vector<float>(std::vector<float>(1'000 * kRowFloats)).Reshape({1'000, kRowFloats}));
  for (; !stop.stop_requested(); ++rounds) {
    ImportTable(client, "other", 1'000'000);
    std::vector<int64_t> keys(1'000);
    for (int64_t next = -1; next > -100'000;) {
      for (int64_t& key : keys) key = next--;
      Check(client.BatchInsert("other", Tensor::Vector<int64_t>(keys), values));
    }
    Check(client.DeleteMap("other"));
  }
}

}  // namespace

void MeasureLookupsDuringImport() {
  constexpr int64_t kRows = 1'000'000;
  const TempDir data;
  const ServerProcess server({"--store=dir:" + data.path()});
  const Client client = Connect(server.address());
  ImportTable(client, "served", kRows);
  std::mt19937_64 random(1);
  const auto look_up = [&](double seconds, std::vector<double>& latencies) {
    const Outcome outcome = OpenLoop(500, seconds, [&] {
      std::vector<int64_t> keys(1'024);
      for (int64_t& key : keys) key = static_cast<int64_t>(random() % kRows);
      return client.async().BatchLookup("served", Tensor::Vector<int64_t>(keys));
    });
    if (outcome.refused + outcome.expired != 0) throw std::runtime_error("a lookup failed");
    latencies.insert(latencies.end(), outcome.latencies.begin(), outcome.latencies.end());
  };
  std::vector<double> warm_up;
  std::vector<double> quiet;
  std::vector<double> busy;
  std::atomic<int> rounds = 0;
  look_up(1, warm_up);
  for (int turn = 0; turn < 3; ++turn) {
    look_up(4, quiet);
    const std::jthread churn(
        [&](const std::stop_token& stop) { Churn(server.address(), stop, rounds); });
    look_up(4, busy);
  }
  fmt::print("500 lookups a second of 1,024 keys, beside {} imports of 1M rows\n", rounds.load());
  for (const double fraction : {0.5, 0.99}) {
    fmt::print("  p{:.0f}  quiet {:.2f} ms, busy {:.2f} ms  {:.2f}x\n", fraction * 100,
               Quantile(quiet, fraction) * 1e3, Quantile(busy, fraction) * 1e3,
               Quantile(busy, fraction) / Quantile(quiet, fraction));
  }
}

void MeasureOverload() {
  // Only a call that costs the server much more than it costs the client can overload a server that
  // shares its machine. This one brings 100,000 keys for the price of sending 100 kB.
  const ServerProcess server;
  const Client client = Connect(server.address());
  Checked(client.EmptyTensorMap("table", MapSpec{{DType::kInt64}, {DType::kUint8}}));
  const Tensor keys = Tensor::Vector<uint8_t>(std::vector<uint8_t>(100'000, 1));
  Check(client.BatchInsert("table", keys, keys));
  const AsyncClient hurried = client.WithTimeout(absl::Milliseconds(50)).async();
  const auto send = [&] { return hurried.BatchLookup("table", keys); };

  std::atomic<int> answered = 0;
  double peak = 0;
  for (const int callers : {2, 4, 8}) {
    answered = 0;
    const Clock::time_point start = Clock::now();
    std::vector<std::jthread> threads(static_cast<size_t>(callers));
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        while (SecondsSince(start) < 2) answered += send().Get().ok() ? 1 : 0;
      });
    }
    threads.clear();
    peak = std::max(peak, answered / SecondsSince(start));
  }

  std::vector<double> health;
  std::jthread prober([&, probe = Connect(server.address())](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::milliseconds(50))) {
      const Clock::time_point start = Clock::now();
      Checked(probe.IsServing());
      health.push_back(SecondsSince(start));
    }
  });
  const Clock::time_point start = Clock::now();
  const Outcome flood = OpenLoop(5 * peak, 10, send);
  const double seconds = SecondsSince(start);
  prober = {};
  const Outcome after = OpenLoop(peak / 2, 1, send);

  const double goodput = static_cast<double>(flood.latencies.size()) / seconds;
  fmt::print("Overload, with 50 ms deadlines: the peak is {:.0f} calls a second\n", peak);
  fmt::print("  5 times that, sent in {:.1f} s: {:.0f} succeed a second  {:.0f}% of the peak\n",
             seconds, goodput, 100 * goodput / peak);
  fmt::print("  {} refused, {} expired; health p99 {:.1f} ms\n", flood.refused, flood.expired,
             Quantile(health, 0.99) * 1e3);
  fmt::print("  the next second, at half the peak: {} of {} succeed\n", after.latencies.size(),
             after.latencies.size() + after.refused + after.expired);
}

}  // namespace tensorops::bench
