// Measures tensorops beside its peers, and prints one row for each work, number of callers and
// server, as TSV. `scripts/bench wire` starts the servers and gives the arguments.

#include <fmt/format.h>

#include <cstdio>

#include "tests/bench/wire/bucketize_caller.h"
#include "tests/bench/wire/lookup_callers.h"
#include "tests/bench/wire/sides.h"
#include "wire/grpc_bridge.h"

namespace tensorops::bench {
namespace {

void Compare(std::string_view work, Side ours, Side peer, Rounds rounds) {
  Alternate(work, ours, peer, rounds);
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
  PrintHeader();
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
