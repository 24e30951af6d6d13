#include <sched.h>

#include <cstdio>
#include <random>

#include "tests/bench/server/open_loop.h"
#include "tests/support/server_process.h"

namespace tensorops::bench {

void Churn(const std::string& address, double seconds, bool grow) {
  // This stands for a client on another machine, so it takes only idle time.
  const sched_param none{};
  sched_setscheduler(0, SCHED_IDLE, &none);
  const Client client = Connect(address);
  const Tensor values = Checked(
      Tensor::Vector<float>(std::vector<float>(1'000 * kRowFloats)).Reshape({1'000, kRowFloats}));
  int rounds = 0;
  for (const Clock::time_point start = Clock::now(); SecondsSince(start) < seconds; ++rounds) {
    ImportTable(client, "other", 1'000'000);
    if (!grow) continue;
    std::vector<int64_t> keys(1'000);
    for (int64_t next = -1; next > -100'000;) {
      for (int64_t& key : keys) key = next--;
      Check(client.BatchInsert("other", Tensor::Vector<int64_t>(keys), values));
    }
    Check(client.DeleteMap("other"));
  }
  fmt::print("{}\n", rounds);
}

void MeasureLookupsDuringImport() {
  constexpr int64_t kRows = 1'000'000;
  // A busy host stops a virtual machine for tens of milliseconds, which spoils a whole round.
  constexpr int kRounds = 9;
  constexpr int kSeconds = 2;
  const TempDir data;
  const ServerProcess server({"--store=dir:" + data.path()});
  const Client client = Connect(server.address());
  ImportTable(client, "served", kRows);
  std::mt19937_64 random(1);
  const auto look_up = [&](double seconds) {
    const Outcome outcome = OpenLoop(500, seconds, [&](const Done& done) {
      std::vector<int64_t> keys(1'024);
      for (int64_t& key : keys) key = static_cast<int64_t>(random() % kRows);
      client.async()
          .BatchLookup("served", Tensor::Vector<int64_t>(keys))
          .OnDone([done](const auto& result) { done(result.status()); });
    });
    if (outcome.refused + outcome.expired != 0) throw std::runtime_error("a lookup failed");
    return outcome.latencies;
  };
  look_up(1);
  const std::string self = std::filesystem::read_symlink("/proc/self/exe");
  for (const bool grow : {false, true}) {
    std::vector<std::vector<double>> quiet;
    std::vector<std::vector<double>> busy;
    int imports = 0;
    for (int round = 0; round < kRounds; ++round) {
      quiet.push_back(look_up(kSeconds));
      FILE* const churn = popen(
          fmt::format("'{}' churn {} {} {}", self, server.address(), kSeconds, grow).c_str(), "r");
      busy.push_back(look_up(kSeconds));
      int more = 0;
      // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): our own child wrote it.
      if (std::fscanf(churn, "%d", &more) != 1 || pclose(churn) != 0) {
        throw std::runtime_error("the importer failed");
      }
      imports += more;
    }
    fmt::print("500 lookups a second of 1,024 keys, beside {} imports of 1M rows{}\n", imports,
               grow ? ", each then grown and deleted" : "");
    for (const double fraction : {0.5, 0.99}) {
      std::vector<double> quiet_times;
      std::vector<double> busy_times;
      std::vector<double> ratios;
      for (size_t round = 0; round < kRounds; ++round) {
        quiet_times.push_back(Quantile(quiet[round], fraction));
        busy_times.push_back(Quantile(busy[round], fraction));
        ratios.push_back(busy_times.back() / quiet_times.back());
      }
      fmt::print("  p{:.0f}  quiet {:.2f} ms, busy {:.2f} ms  {:.2f}x ({:.2f} to {:.2f})\n",
                 fraction * 100, Quantile(quiet_times, 0.5) * 1e3, Quantile(busy_times, 0.5) * 1e3,
                 Quantile(ratios, 0.5), std::ranges::min(ratios), std::ranges::max(ratios));
    }
  }
}

}  // namespace tensorops::bench
