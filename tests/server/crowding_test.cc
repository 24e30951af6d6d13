// What one client, or a crowd of them, can do to the others.
#include <arpa/inet.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <list>
#include <thread>

#include "tests/server/test_server.h"

namespace tensorops {
namespace {

constexpr std::chrono::seconds kFloodLength(3);

// Calls `send` from each of `threads` threads, over and over.
void Flood(int threads, const std::function<void()>& send) {
  const auto end = std::chrono::steady_clock::now() + kFloodLength;
  std::list<std::jthread> senders;
  for (int i = 0; i < threads; ++i) {
    senders.emplace_back([&] {
      while (std::chrono::steady_clock::now() < end) send();
    });
  }
}

void ExpectUnharmed(TestServer& server, const ClientOptions& options = {}) {
  EXPECT_TRUE(Eventually([&] {
    return !server.running() || server.Connect(options).Bucketize(KeyRange(0, 4), {1}).ok();
  }));
  ASSERT_TRUE(server.running()) << server.log();
  EXPECT_TRUE(server.Reaches("inflight_bytes", 0));
  // A sanitizer's report of a leak comes with the exit.
  server.Signal(SIGTERM);
  EXPECT_EQ(server.AwaitExit(), 0) << server.log();
}

TEST(Flood, LargeRequestsPastTheTransportsQuotaDoNoHarm) {
  TestServer server({"--max-message-bytes=16MiB"});
  const Tensor input = Vec(std::vector<float>(1'500'000, 1));
  const Tensor expected = Vec(std::vector<int32_t>(1'500'000, 1));
  Flood(24, [&] {
    const AsyncClient client = server.Connect({.timeout = absl::Seconds(5)}).async();
    for (int round = 0; round < 3; ++round) {
      for (const auto& call : {client.Bucketize(input, {0}), client.Bucketize(input, {0})}) {
        const absl::StatusOr<Tensor> output = call.Get();
        EXPECT_TRUE(!output.ok() || *output == expected);
      }
    }
  });
  ExpectUnharmed(server);
}

TEST(Flood, OversizedHealthChecksWithoutATokenDoNoHarm) {
  const TempDir files;
  WriteFile(files / "tokens", "read-only t");
  TestServer server({"--max-message-bytes=16MiB", "--tokens=" + files / "tokens"});
  const std::string request(6'000'000, 0);
  Flood(24, [&] {
    EXPECT_FALSE(
        CallWithBytes(server.address(), kHealthCheck, request, {.timeout = std::chrono::seconds(5)})
            .ok());
  });
  ExpectUnharmed(server, {.token = "t"});
}

// Connections that say nothing, from the loopback address 127.0.0.`host`.
class IdleConnections {
 public:
  IdleConnections(const std::string& server, uint32_t host, int count) {
    sockaddr_in from = {AF_INET, 0, {htonl(INADDR_LOOPBACK - 1 + host)}, {}};
    const auto port = static_cast<uint16_t>(std::stoi(server.substr(server.rfind(':') + 1)));
    sockaddr_in to = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
    for (int i = 0; i < count; ++i) {
      const int connection = sockets_.emplace_back(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
      EXPECT_EQ(bind(connection, reinterpret_cast<sockaddr*>(&from), sizeof from), 0);
      EXPECT_EQ(connect(connection, reinterpret_cast<sockaddr*>(&to), sizeof to), 0);
    }
  }
  IdleConnections(const IdleConnections&) = delete;
  ~IdleConnections() {
    for (const int connection : sockets_) close(connection);
  }

 private:
  std::vector<int> sockets_;
};

TEST(Connections, TooManyLeaveDescriptorsForOtherHostsAndTheStoreAndEndWithoutATrace) {
  rlimit own{};
  getrlimit(RLIMIT_NOFILE, &own);
  own.rlim_cur = own.rlim_max;
  setrlimit(RLIMIT_NOFILE, &own);
  const TempDir data;
  TestServer server({"--store=dir:" + data.path()}, {}, /*descriptors=*/1024);
  {
    // Of 640 descriptors for connections, one host gets 480.
    const IdleConnections greedy(server.address(), 2, 1'100);
    ASSERT_TRUE(server.Reaches("refused_connections_total", 620));
    const Client client = server.Connect();
    ASSERT_OK(client.ListMaps());

    const IdleConnections rest(server.address(), 3, 300);
    ASSERT_TRUE(
        Eventually([&] { return server.Metric("tensorops_refused_connections_total") > 750; }));
    for (const char* name : {"a", "b", "c"}) EXPECT_OK(LoadTable(client, name, 100, 8, 1));
    EXPECT_THAT(server.log(), HasSubstr("ulimit -n"));
  }
  ExpectUnharmed(server);
}

TEST(SlowClients, ExportsNeverKeepAnImportOutNorAnotherClientsExport) {
  const TestServer server({"--max-bulk-calls=4"});
  const Client client = server.Connect();
  ASSERT_OK(LoadTable(client, "m", 16'000, 256, 1));
  const RawOptions slow = {.shared_connection = true, .fixed_window = true};
  std::list<RawCall> exports;
  for (int i = 0; i < 4; ++i) {
    exports.emplace_back(server.address(), "MapService/ExportMap", slow).Send("map_name: 'm'");
  }
  ASSERT_TRUE(server.HasInFlight("ExportMap", 4));
  EXPECT_OK(LoadTable(client, "n", 10, 8, 1));
  EXPECT_EQ(server.Metric("tensorops_displaced_calls_total"), 0);

  EXPECT_TRUE(Eventually([&] { return client.ExportMap("n").ok(); }));
  EXPECT_EQ(server.Metric("tensorops_displaced_calls_total"), 1);
  // A client gains nothing by displacing its own calls.
  ASSERT_TRUE(server.HasInFlight("ExportMap", 3));
  RawCall refill(server.address(), "MapService/ExportMap", slow);
  ASSERT_TRUE(server.HasInFlight("ExportMap", 4));
  EXPECT_THAT(server.Call("MapService/ExportMap", "map_name: 'n'", slow),
              Fails(Reason::kOverloaded, "--max-bulk-calls"));
}

// On one connection, they are known by how much it holds; on many, by how long they have waited.
TEST(SlowClients, UnreadRepliesGiveWayToOthersLookups) {
  for (const bool shared : {true, false}) {
    SCOPED_TRACE(shared);
    const TestServer server({"--max-inflight-bytes=64MB"});
    const Client client = server.Connect();
    ASSERT_OK(LoadTable(client, "m", 2'000, 1'024, 1));
    std::list<RawCall> unread;
    for (int i = 1; i <= 7; ++i) {
      unread
          .emplace_back(server.address(), kBucketize,
                        RawOptions{.shared_connection = shared, .fixed_window = true})
          .Send(PaddedBucketize(1'100'000));
      ASSERT_TRUE(
          Eventually([&] { return server.Metric("tensorops_inflight_bytes") > i * 8.8e6; }));
    }
    const auto lookup = [&] { return client.BatchLookup("m", KeyRange(0, 2'000)); };
    // Far sooner than --stall-timeout.
    EXPECT_TRUE(Eventually([&] { return lookup().ok(); }, std::chrono::seconds(20)));
    for (int i = 0; i < 5; ++i) EXPECT_OK(lookup());
    EXPECT_EQ(server.Metric("tensorops_displaced_calls_total"), 1);
    EXPECT_TRUE(server.HasCounted("Bucketize", "CANCELLED", 1));
  }
}

TEST(SlowClients, CallsWithoutRequestsGiveUpTheirSlots) {
  const TestServer server({"--max-inflight-calls=8"});
  std::list<RawCall> silent;
  for (const char* method : {kBucketize, "grpc.health.v1.Health/Watch"}) {
    for (int i = 0; i < 8; ++i) {
      silent.emplace_back(server.address(), method, RawOptions{.shared_connection = true});
      if (method != std::string(kBucketize)) silent.back().Send("");
    }
  }
  ASSERT_TRUE(server.HasInFlight("Bucketize", 8) && server.HasInFlight("Watch", 8));
  EXPECT_TRUE(Eventually([&] { return server.Call(kBucketize, PaddedBucketize(1)).ok(); },
                         std::chrono::seconds(20)));
  EXPECT_TRUE(Eventually([&] {
    RawCall watch(server.address(), "grpc.health.v1.Health/Watch");
    return watch.Send("") && watch.Receive() == "status: SERVING";
  }));
}

}  // namespace
}  // namespace tensorops
