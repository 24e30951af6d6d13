// Measures tensorops beside its peers, and prints one row for each work, number of callers and
// server, as TSV. scripts/bench-wire starts the servers and gives the arguments.

#include <fmt/core.h>

#include <algorithm>
#include <cstdio>
#include <iterator>
#include <map>
#include <numeric>

#include "tests/bench/wire/bucketize_caller.h"
#include "tests/bench/wire/lookup_callers.h"
#include "wire/grpc_bridge.h"

namespace tensorops::bench {
namespace {

constexpr size_t kCallerCounts[] = {1, 2, 4, 16};

struct Rounds {
  int count;
  load::Duration duration;
};

// A server, and its samples at each of kCallerCounts.
class Side {
 public:
  Side(std::string name, pid_t server, const std::function<std::unique_ptr<Caller>()>& connect)
      : name_(std::move(name)), server_(server) {
    std::generate_n(std::back_inserter(callers_), std::end(kCallerCounts)[-1], connect);
  }

  const std::string& name() const { return name_; }

  void Run(size_t callers, load::Duration duration) {
    samples_[callers].push_back(Measure(std::span(callers_).first(callers), server_, duration));
  }

  // Over the rounds, ascending.
  std::vector<double> Sorted(size_t callers, double Sample::*figure) const {
    std::vector<double> values;
    for (const Sample& sample : samples_.at(callers)) values.push_back(sample.*figure);
    std::sort(values.begin(), values.end());
    return values;
  }

  double Median(size_t callers, double Sample::*figure) const {
    const std::vector<double> values = Sorted(callers, figure);
    return std::midpoint(values[(values.size() - 1) / 2], values[values.size() / 2]);
  }

  // A figure at the number of callers that suits this server best.
  double Best(double Sample::*figure) const {
    std::vector<double> medians;
    for (const size_t callers : kCallerCounts) medians.push_back(Median(callers, figure));
    const auto [least, most] = std::minmax_element(medians.begin(), medians.end());
    return figure == &Sample::calls_per_second ? *most : *least;
  }

 private:
  std::string name_;
  pid_t server_;
  std::vector<std::unique_ptr<Caller>> callers_;
  std::map<size_t, std::vector<Sample>> samples_;
};

void PrintRow(std::string_view work, const Side& side, size_t callers) {
  const std::vector<double> rates = side.Sorted(callers, &Sample::calls_per_second);
  const auto median = [&](double Sample::*figure) { return side.Median(callers, figure); };
  fmt::print("{}\t{}\t{}\t{:.0f}\t{:.0f}\t{:.0f}\t{:.1f}\t{:.1f}\t{:.1f}\t{:.1f}\n", work,
             side.name(), callers, median(&Sample::calls_per_second), rates.front(), rates.back(),
             median(&Sample::p50_us), median(&Sample::p99_us),
             median(&Sample::server_cpu_us_per_call), median(&Sample::client_cpu_us_per_call));
}

void Compare(std::string_view work, Side ours, Side peer, Rounds rounds) {
  // The sides alternate, and swap places each round, so that drift in the machine favours neither.
  for (int round = 0; round < rounds.count; ++round) {
    for (const size_t callers : kCallerCounts) {
      (round % 2 == 0 ? ours : peer).Run(callers, rounds.duration);
      (round % 2 == 0 ? peer : ours).Run(callers, rounds.duration);
    }
  }
  for (const Side* const side : {&ours, &peer}) {
    for (const size_t callers : kCallerCounts) PrintRow(work, *side, callers);
  }
  const auto ratio = [&](double Sample::*figure) { return ours.Best(figure) / peer.Best(figure); };
  fmt::print(
      "# {}, as multiples of {}, each side at its best: throughput {:.2f}, p50 {:.2f}, work for a "
      "second of server CPU {:.2f}\n",
      work, peer.name(), ratio(&Sample::calls_per_second), ratio(&Sample::p50_us),
      1 / ratio(&Sample::server_cpu_us_per_call));
}

struct Server {
  std::string address;
  pid_t process;
};

void CompareBucketize(const Server& ours, const Server& echo, Rounds rounds) {
  const auto callers_of = [](const Server& server, BucketizeCaller::Expect expect) {
    return [=] { return std::make_unique<BucketizeCaller>(server.address, expect); };
  };
  Compare("bucketize",
          {"tensorops", ours.process, callers_of(ours, BucketizeCaller::Expect::kBuckets)},
          {"echo", echo.process, callers_of(echo, BucketizeCaller::Expect::kEcho)}, rounds);
}

void CompareLookup(const Server& ours, const Server& redis, Rounds rounds) {
  const auto connect_ours = [&] { return std::make_unique<TensoropsLookupCaller>(ours.address); };
  const auto connect_redis = [port = std::stoi(redis.address)] {
    return std::make_unique<RedisLookupCaller>(port);
  };
  connect_ours()->LoadTable();
  connect_redis()->LoadTable();
  Compare("lookup", {"tensorops", ours.process, connect_ours},
          {"redis", redis.process, connect_redis}, rounds);
}

void Run(const std::vector<std::string>& arguments) {
  if (arguments.size() != 8) {
    throw std::runtime_error(
        "needs: ROUNDS SECONDS TENSOROPS_ADDRESS PID ECHO_ADDRESS PID REDIS_PORT PID");
  }
  const Rounds rounds{std::stoi(arguments[0]), load::FromSeconds(std::stod(arguments[1]))};
  if (rounds.count < 1) throw std::runtime_error("needs at least one round");
  const auto server_at = [&](size_t i) {
    return Server{arguments[i], std::stoi(arguments[i + 1])};
  };
  fmt::print("work\tserver\tcallers\tcalls/s\tleast\tmost\tp50_us\tp99_us\tserver_us\tclient_us\n");
  CompareBucketize(server_at(2), server_at(4), rounds);
  CompareLookup(server_at(2), server_at(6), rounds);
}

}  // namespace
}  // namespace tensorops::bench

int main(int argc, char** argv) {
  tensorops::wire::TuneProcessForGrpc();
  try {
    tensorops::bench::Run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s: %s\n", argv[0], error.what());
    return EXIT_FAILURE;
  }
}
