// Measures BatchLookup on a Redis cluster beside direct reads of the same rows.

#include <cstdio>

#include "tests/bench/redis/direct_caller.h"
#include "tests/bench/wire/sides.h"
#include "tests/support/server_process.h"
#include "wire/grpc_bridge.h"

namespace tensorops::bench {
namespace {

void Run(Rounds rounds) {
  RedisCluster cluster(1);
  const ServerProcess server({"--store=" + cluster.nodes().front().url()});
  const auto connect_ours = [&] {
    return std::make_unique<TensoropsLookupCaller>(server.address());
  };
  const auto start = load::Clock::now();
  connect_ours()->LoadTable();
  const double seconds = load::ToSeconds(load::Clock::now() - start);
  const MapInfo table = Must(Must(Client::Create({{server.address()}})).ListMaps()).front();
  fmt::print("# imported {} rows in {:.1f} s; Redis puts them at {} bytes each\n", table.size,
             seconds, table.bytes / table.size);

  const auto connect_direct = [&] { return std::make_unique<DirectCaller>(cluster, table.map_id); };
  Side ours("tensorops", server.pid(), connect_ours);
  // Direct reads have no server between, so their server_us is that of one of the three primaries.
  Side direct("direct", cluster.PrimaryOf(redis::CatalogKey().name).pid(), connect_direct);
  PrintHeader();
  Alternate("lookup", ours, direct, rounds);
  fmt::print("# tensorops reaches {:.0f}% of the rate of direct reads, each side at its best\n",
             100 * ours.Best(&Sample::calls_per_second) / direct.Best(&Sample::calls_per_second));
}

}  // namespace
}  // namespace tensorops::bench

int main(int argc, char** argv) {
  tensorops::wire::TuneProcessForGrpc();
  try {
    const int rounds = argc > 1 ? std::stoi(argv[1]) : 5;
    const double seconds = argc > 2 ? std::stod(argv[2]) : 1;
    if (argc > 3 || rounds < 1 || !(seconds > 0)) throw std::invalid_argument("out of range");
    tensorops::bench::Run({rounds, tensorops::load::FromSeconds(seconds)});
  } catch (const std::logic_error&) {
    std::fputs("Usage: redis_bench [ROUNDS [SECONDS_A_ROUND]]\n", stderr);
    return 2;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s: %s\n", argv[0], error.what());
    return EXIT_FAILURE;
  }
}
