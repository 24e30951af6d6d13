#include <csignal>
#include <list>

#include "tests/server/test_server.h"

namespace tensorops {
namespace {

class Stall : public ::testing::Test {
 protected:
  TestServer& Start(std::vector<std::string> flags) {
    flags.push_back("--store=dir:" + data_.path());
    return server_.emplace(flags, std::vector<std::string>{"LD_PRELOAD=" TENSOROPS_FAULTY_FILES,
                                                           "FAULT_FILE=" + control_ / "fault"});
  }

  void SetFault(const std::string& fault, const std::filesystem::path& files) {
    WriteFile(control_ / "next", fault + " " + std::filesystem::canonical(files).string());
    std::filesystem::rename(control_ / "next", control_ / "fault");
  }
  void Heal() { std::filesystem::remove(control_ / "fault"); }

  TempDir control_;
  TempDir data_;
  std::optional<TestServer> server_;
};

TEST_F(Stall, ReadsGoOnWhileWritesAndImportsFillTheirSlots) {
  const TestServer& server =
      Start({"--max-inflight-calls=64", "--max-bulk-calls=3", "--max-message-bytes=8MiB"});
  const Client client = server.Connect();
  ASSERT_OK(LoadTable(client, "m", 3'000, 64, 1));
  // An import keeps its slot for a moment after its reply.
  ASSERT_TRUE(server.HasInFlight("ImportMap", 0));
  SetFault("stall", data_.path());

  std::list<RawCall> copies;
  for (const char* target : {"a", "b", "c"}) {
    copies.emplace_back(server.address(), "MapService/CopyMap")
        .Send(fmt::format("source_name: 'm' target_name: '{}'", target));
  }
  ASSERT_TRUE(server.HasInFlight("CopyMap", 3));
  // Large writes until their bytes run out, and then small ones until their slots do.
  const Client hurried = client.WithTimeout(absl::Milliseconds(100));
  for (const auto& [rows, limit] :
       {std::pair(12'000, "--max-inflight-bytes"), std::pair(1, "--max-inflight-calls")}) {
    const MapEntries entries = Filled(0, rows, 64, 2);
    const auto refused = Fails(Reason::kOverloaded, limit);
    ASSERT_TRUE(Eventually([&] {
      std::vector<Future<void>> writes;
      while (writes.size() < 8)
        writes.push_back(hurried.async().BatchInsert("m", entries.keys, entries.values));
      return std::count_if(writes.begin(), writes.end(), [&](const Future<void>& write) {
               return ::testing::Value(write.Get(), refused);
             }) != 0;
    })) << limit;
  }

  EXPECT_OK(client.Bucketize(Vec(std::vector<float>(1'000'000)), {0}));
  EXPECT_EQ(Must(client.BatchLookup("m", KeyRange(0, 3'000))).values,
            Filled(0, 3'000, 64, 1).values);
  EXPECT_EQ(Must(client.TensorMapStackKeys("m")).size(), 3'000);
  EXPECT_EQ(Must(client.ListMaps()).size(), 1);
  EXPECT_EQ(ExportedRows(client, "m"), 3'000);
  EXPECT_TRUE(Eventually([&] { return server.Metric("tensorops_disk_wait_seconds") > 1; }));

  Heal();
  EXPECT_TRUE(server.HasInFlight("BatchInsert", 0));
  EXPECT_TRUE(server.HasCounted("CopyMap", "OK", 3));
  EXPECT_TRUE(server.Reaches("disk_wait_seconds", 0));
  EXPECT_OK(client.BatchErase("m", KeyRange(0, 1)));
}

TEST_F(Stall, TheExitDoesNotWaitForTheDiskAndLosesNothing) {
  TestServer& server = Start({"--drain-timeout=0.2"});
  ASSERT_OK(LoadTable(server.Connect(), "m", 10, 4, 1));
  ASSERT_OK(server.Connect().BatchErase("m", KeyRange(0, 3)));
  SetFault("stall", data_.path());
  EXPECT_FALSE(server.Connect({.timeout = absl::Milliseconds(200)}).DeleteMap("m").ok());
  server.Signal(SIGTERM);
  EXPECT_EQ(server.AwaitExit(), 1);
  EXPECT_THAT(server.log(), HasSubstr("--drain-timeout has passed"));
  Heal();
  EXPECT_EQ(Must(Start({}).Connect().TensorMapSize("m")), 7);
}

TEST_F(Stall, AFailedFlushAtShutdownIsReported) {
  TestServer& server = Start({"--sync-writes=false"});
  ASSERT_OK(LoadTable(server.Connect(), "m", 10, 4, 1));
  ASSERT_OK(server.Connect().BatchErase("m", KeyRange(0, 3)));
  SetFault("fail", data_.path());
  server.Signal(SIGTERM);
  EXPECT_EQ(server.AwaitExit(), 1);
  EXPECT_THAT(server.log(), HasSubstr("cannot close the store"));
}

TEST_F(Stall, NothingWaitsForStandardError) {
  TestServer& server = Start({"--log-level=debug"});
  const Client client = server.Connect();
  const std::string log = fmt::format("/proc/{}/fd/2", server.pid());
  SetFault("stall", log);
  EXPECT_OK(LoadTable(client, "m", 10, 4, 1));
  // Each line has some 200 bytes, so these overflow the backlog.
  for (int batch = 0; batch < 16; ++batch) {
    std::vector<Future<int64_t>> calls;
    while (calls.size() < 400) calls.push_back(client.async().TensorMapSize(std::string(60, 'x')));
    for (auto& call : calls) ASSERT_THAT(call.Get(), Fails(Reason::kMapAbsent, ""));
  }
  EXPECT_THAT(server.log(), Not(HasSubstr("published map m")));
  Heal();
  EXPECT_TRUE(Eventually([&] { return server.log().find("dropped") != std::string::npos; }));
  EXPECT_THAT(server.log(), HasSubstr("published map m"));

  SetFault("stall", log);
  server.Signal(SIGTERM);
  EXPECT_EQ(server.AwaitExit(), 0);
}

}  // namespace
}  // namespace tensorops
