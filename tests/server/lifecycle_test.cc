#include <atomic>
#include <csignal>
#include <thread>

#include "tests/server/test_server.h"

namespace tensorops {
namespace {

void ExpectRefusal(const std::vector<std::string>& flags, const std::string& cause,
                   const std::vector<std::string>& environment = {}) {
  TestServer server(flags, environment);
  EXPECT_THAT(server.AwaitExit(), ::testing::AnyOf(1, 2));
  EXPECT_THAT(server.log(), HasSubstr(cause));
}

TEST(Start, AFlagBeatsAVariableWhichBeatsTheFile) {
  const TempDir files;
  WriteFile(files / "config.toml",
            "\xef\xbb\xbfthreads = 3\r\n# limits\r\nmax_maps = 7\r\nmax-map-bytes = \"1MB\"\r\n");
  const TestServer server({"--threads=5"}, {"TENSOROPS_CONFIG=" + files / "config.toml",
                                            "TENSOROPS_THREADS=4", "TENSOROPS_MAX_MAPS=8"});
  const ServerInfo info = Must(server.Connect().GetServerInfo());
  EXPECT_EQ(info.threads, 5);
  EXPECT_EQ(info.max_maps, 8);
  EXPECT_EQ(info.max_map_bytes, 1'000'000);
}

TEST(Start, AMistakeIsNamed) {
  const TempDir files;
  WriteFile(files / "config.toml", "max-mapz = 7\n");
  ExpectRefusal({"--config=" + files / "config.toml"}, "max-mapz");
  ExpectRefusal({"--config=" + files / "absent.toml"}, "absent.toml");
  ExpectRefusal({}, "--threads", {"TENSOROPS_THREADS=0"});
  ExpectRefusal({"--drain-delay=nan"}, "--drain-delay");
  ExpectRefusal({"--listen=50051"}, "HOST:PORT");
  ExpectRefusal({"--store=data"}, "dir:PATH or memory");
  ExpectRefusal({"--device=cuda"}, "CUDA", {"CUDA_VISIBLE_DEVICES="});
}

TEST(Start, NothingOfARunningServerCanBeTakenOver) {
  const TempDir files;
  const std::string store = "--store=dir:" + files / "data";
  const TestServer first({store});
  ExpectRefusal({store}, "another server is using");
  ExpectRefusal({"--listen=" + first.address()}, "cannot listen");
  ExpectRefusal({"--metrics-listen=" + first.metrics_address()}, "cannot serve metrics");
  EXPECT_OK(first.Connect().EmptyTensorMap("m"));

  const std::string socket = "--listen=unix:" + files / "socket";
  const TestServer second({socket});
  ExpectRefusal({socket}, "another server listens");
  EXPECT_TRUE(Must(second.Connect().IsServing()));
}

TEST(Start, ItListensOnANameAndOnTheSocketFileOfAKilledServer) {
  EXPECT_TRUE(Must(TestServer({"--listen=localhost:0"}).Connect().IsServing()));
  const TempDir files;
  for (const int signal : {SIGKILL, SIGTERM}) {
    TestServer server({"--listen=unix:" + files / "socket"});
    EXPECT_TRUE(Must(server.Connect().IsServing()));
    server.Signal(signal);
    server.AwaitExit();
    EXPECT_EQ(std::filesystem::exists(files / "socket"), signal == SIGKILL);
  }
  WriteFile(files / "precious", "text");
  ExpectRefusal({"--listen=unix:" + files / "precious"}, "cannot listen");
  EXPECT_EQ(ReadFile(files / "precious"), "text");
}

TEST(Stop, SigtermTurnsUnreadyThenFinishesCallsInFlight) {
  TestServer server({"--drain-delay=600"});
  const Client client = server.Connect();
  RawCall watch(server.address(), "grpc.health.v1.Health/Watch");
  watch.Send("");
  EXPECT_EQ(watch.Receive(), "status: SERVING");
  RawCall slow(server.address(), "OpService/Bucketize");
  ASSERT_TRUE(server.HasInFlight("Bucketize", 1));
  {
    std::atomic<int> answered = 0;
    const std::jthread load([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); ++answered) EXPECT_OK(client.Bucketize(KeyRange(0, 64), {1}));
    });
    server.Signal(SIGTERM);
    EXPECT_EQ(watch.Receive(), "status: NOT_SERVING");
    EXPECT_FALSE(Must(client.IsServing()));
    EXPECT_EQ(server.Metric("tensorops_ready"), 0);
    const int before = answered;
    EXPECT_TRUE(Eventually([&] { return answered > before + 100; }));
  }

  server.Signal(SIGTERM);  // A second signal ends the delay.
  EXPECT_OK(watch.AwaitStatus());
  EXPECT_TRUE(Eventually([&] { return !server.Connect().ListMaps().ok(); }));
  EXPECT_TRUE(server.running());
  slow.Send(PaddedBucketize(1'000'000));
  EXPECT_THAT(slow.Receive().value_or(""), HasSubstr("size: 1000000"));
  EXPECT_OK(slow.AwaitStatus());
  EXPECT_EQ(server.AwaitExit(), 0);
}

TEST(Stop, UnderLoadItExitsCleanlyAndCancelsStragglers) {
  const TempDir data;
  TestServer server({"--drain-delay=0.2", "--drain-timeout=2", "--store=dir:" + data.path()});
  const Client client = server.Connect();
  ImportStream unfinished = Must(client.ImportMap({"m", FloatRows(8)}));
  ASSERT_OK(unfinished.Write(Filled(0, 100, 8, 1)));
  std::vector<std::jthread> load;
  for (const int64_t size : {64, 64, 100'000}) {
    load.emplace_back([&, size] {
      absl::Status status;
      while (status.ok()) status = client.Bucketize(KeyRange(0, size), {1}).status();
      // gRPC cancels, unseen by us, a call that crosses its notice of the shutdown.
      EXPECT_THAT(status.code(), ::testing::AnyOf(Code::kUnavailable, Code::kCancelled)) << status;
    });
  }
  ASSERT_TRUE(server.HasInFlight("ImportMap", 1));
  server.Signal(SIGTERM);
  EXPECT_EQ(server.AwaitExit(), 0);
  EXPECT_FALSE(unfinished.Commit().ok());
  EXPECT_TRUE(std::filesystem::is_empty(data / "bases"));
}

// One address stands for a balancer: new connections go to the new replica, old ones stay.
TEST(Connections, ANewReplicaGetsTrafficWithinTheMaximumAge) {
  const TempDir files;
  const TestServer old_replica(
      {"--listen=unix:" + files / "old", "--max-connection-age=1", "--threads=1"});
  const TestServer new_replica({"--listen=unix:" + files / "new", "--threads=2"});
  std::filesystem::create_symlink(files / "old", files / "front");
  const Client client = Must(Client::Create({.addresses = {"unix:" + files / "front"}}));
  EXPECT_EQ(Must(client.GetServerInfo()).threads, 1);
  std::filesystem::create_symlink(files / "new", files / "next");
  std::filesystem::rename(files / "next", files / "front");
  EXPECT_TRUE(Eventually([&] { return Must(client.GetServerInfo()).threads == 2; }));
}

}  // namespace
}  // namespace tensorops
