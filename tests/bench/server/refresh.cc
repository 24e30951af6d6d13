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
  const TempDir data;
  const ServerProcess server({"--store=dir:" + data.path()});
  const Client client = Connect(server.address());
  ImportTable(client, "served", kRows);
  std::mt19937_64 random(1);
  const auto look_up = [&](double seconds, std::vector<double>& latencies) {
    const Outcome outcome = OpenLoop(500, seconds, [&](const Done& done) {
      std::vector<int64_t> keys(1'024);
      for (int64_t& key : keys) key = static_cast<int64_t>(random() % kRows);
      client.async()
          .BatchLookup("served", Tensor::Vector<int64_t>(keys))
          .OnDone([done](const auto& result) { done(result.status()); });
    });
    if (outcome.refused + outcome.expired != 0) throw std::runtime_error("a lookup failed");
    latencies.insert(latencies.end(), outcome.latencies.begin(), outcome.latencies.end());
  };
  std::vector<double> warm_up;
  look_up(1, warm_up);
  const std::string self = std::filesystem::read_symlink("/proc/self/exe");
  for (const bool grow : {false, true}) {
    std::vector<double> quiet;
    std::vector<double> busy;
    int rounds = 0;
    for (int turn = 0; turn < 3; ++turn) {
      look_up(3, quiet);
      FILE* const churn =
          popen(fmt::format("'{}' churn {} 3 {}", self, server.address(), grow).c_str(), "r");
      look_up(3, busy);
      int more = 0;
      // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): our own child wrote it.
      if (std::fscanf(churn, "%d", &more) != 1 || pclose(churn) != 0) {
        throw std::runtime_error("the importer failed");
      }
      rounds += more;
    }
    fmt::print("500 lookups a second of 1,024 keys, beside {} imports of 1M rows{}\n", rounds,
               grow ? ", each then grown and deleted" : "");
    for (const double fraction : {0.5, 0.99}) {
      fmt::print("  p{:.0f}  quiet {:.2f} ms, busy {:.2f} ms  {:.2f}x\n", fraction * 100,
                 Quantile(quiet, fraction) * 1e3, Quantile(busy, fraction) * 1e3,
                 Quantile(busy, fraction) / Quantile(quiet, fraction));
    }
  }
}

}  // namespace tensorops::bench
