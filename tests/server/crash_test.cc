#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <csignal>
#include <random>
#include <thread>

#include "tests/server/test_server.h"

namespace tensorops {
namespace {

using ::testing::Pair;

constexpr int64_t kRows = 3'000;
constexpr int64_t kWidth = 64;

// The one value that fills the map. A mixed or incomplete map fails the test.
float VersionOf(const Client& client, const std::string& name) {
  const Tensor values = Must(client.BatchLookup(name, KeyRange(0, kRows))).values;
  EXPECT_TRUE(IsUniform(values)) << name;
  return values.values<float>()[0];
}

// Raises `acknowledged` with each `write` that succeeds, until the server dies.
std::jthread KeepWriting(float& acknowledged, const std::function<absl::Status(float)>& write) {
  return std::jthread([&acknowledged, write] {
    while (write(acknowledged + 1).ok()) ++acknowledged;
  });
}

// The write that was in flight may have landed. No acknowledged one may be lost.
void ExpectRecovered(float found, float& acknowledged) {
  EXPECT_THAT(found, ::testing::AnyOf(acknowledged, acknowledged + 1));
  acknowledged = found;
}

// The exit status and the output of the server's program, run as a command.
std::pair<int, std::string> RunServer(const std::string& arguments) {
  const TempDir scratch;
  const std::string line =
      fmt::format("'{}' {} >{} 2>&1", TENSOROPS_SERVER_BINARY, arguments, scratch / "output");
  const int status = std::system(line.c_str());
  return {WEXITSTATUS(status), ReadFile(scratch / "output")};
}

TEST(Crash, SigkillAtRandomMomentsLosesNothingAndTearsNothing) {
  const TempDir data;
  std::mt19937 random(1);
  float written = 0;
  float imported = 0;
  float swapped = 0;
  const auto enough = [&](int round) {
    return round >= 12 && std::min({written, imported, swapped}) >= 10;
  };
  for (int round = 0; !enough(round); ++round) {
    ASSERT_LT(round, 200);
    SCOPED_TRACE(round);
    // A kill spares the system's cache, so it must not matter whether writes are synced.
    TestServer server({"--store=dir:" + data.path(),
                       round % 3 == 2 ? "--sync-writes=false" : "--sync-writes=true"});
    const Client client = server.Connect();
    if (round == 0) {
      for (const char* name : {"written", "imported", "left", "right"}) {
        ASSERT_OK(LoadTable(client, name, kRows, kWidth, 0));
      }
    }
    ExpectRecovered(VersionOf(client, "written"), written);
    ExpectRecovered(VersionOf(client, "imported"), imported);
    ExpectRecovered(VersionOf(client, "left"), swapped);
    EXPECT_EQ(VersionOf(client, "right"), swapped);

    const std::jthread writers[] = {
        KeepWriting(written,
                    [&](float version) {
                      const MapEntries batch = Filled(0, kRows, kWidth, version);
                      return client.BatchInsert("written", batch.keys, batch.values);
                    }),
        KeepWriting(imported,
                    [&](float version) {
                      return LoadTable(client, "imported", kRows, kWidth, version).status();
                    }),
        KeepWriting(swapped, [&](float version) {
          RETURN_IF_ERROR(LoadTable(client, "left.next", kRows, kWidth, version).status());
          RETURN_IF_ERROR(LoadTable(client, "right.next", kRows, kWidth, version).status());
          return client.SwapMaps({{"left.next", "left"}, {"right.next", "right"}});
        })};
    std::this_thread::sleep_for(std::chrono::milliseconds(random() % 600));
    server.Signal(SIGKILL);
    EXPECT_EQ(server.AwaitExit(), 128 + SIGKILL);
  }
}

TEST(Crash, ADamagedDirectoryStopsTheServerAndIsLeftAlone) {
  const TempDir data;
  const std::string store = "--store=dir:" + data.path();
  ASSERT_OK(LoadTable(TestServer({store}).Connect(), "m", kRows, kWidth, 1));
  const std::filesystem::path table = *std::filesystem::directory_iterator(data / "bases");
  const std::string sound = ReadFile(table);
  const std::string damaged = std::string(sound).replace(300'000, 4, "oops");
  WriteFile(table, damaged);
  TestServer refused({store});
  EXPECT_EQ(refused.AwaitExit(), 1);
  EXPECT_THAT(refused.log(), HasSubstr("is damaged, and was left as it is"));
  EXPECT_THAT(refused.log(), HasSubstr("map \"m\""));
  EXPECT_TRUE(ReadFile(table) == damaged);

  const TempDir saved;
  const std::string command = "salvage " + data.path();
  EXPECT_THAT(refused.log(), HasSubstr("tensorops-server " + command));
  EXPECT_THAT(RunServer(command + " " + saved / "part"),
              Pair(3, HasSubstr("map m: LOST snapshot chunks 1 to 1")));
  EXPECT_EQ(Must(TestServer({"--store=dir:" + saved / "part"}).Connect().ListMaps()).at(0).size,
            kRows - 1'000);
  EXPECT_THAT(RunServer(command + " " + saved / "part"), Pair(1, HasSubstr("not empty")));
  EXPECT_THAT(RunServer(command), Pair(2, HasSubstr("Usage")));

  WriteFile(table, sound);
  EXPECT_THAT(RunServer(command + " " + saved / "whole"), Pair(0, Not(HasSubstr("LOST"))));
  EXPECT_EQ(VersionOf(TestServer({store}).Connect(), "m"), 1);
}

TEST(Crash, ATornEndOfTheLogIsCutOffAndLogged) {
  const TempDir data;
  const std::string store = "--store=dir:" + data.path();
  std::string synced;
  {
    const TestServer killed({store});
    ASSERT_OK(LoadTable(killed.Connect(), "m", kRows, kWidth, 1));
    synced = ReadFile(data / "SYNCED");
    const MapEntries batch = Filled(0, kRows, kWidth, 2);
    ASSERT_OK(killed.Connect().BatchInsert("m", batch.keys, batch.values));
  }
  // As if the power had failed during that write, with one page of it yet to be written.
  WriteFile(data / "SYNCED", synced);
  for (const std::filesystem::path& file : std::filesystem::directory_iterator(data / "db")) {
    if (file.extension() != ".log") continue;
    WriteFile(file, ReadFile(file).replace(8192, 4096, 4096, '\0'));
  }
  const TestServer server({store});
  EXPECT_EQ(VersionOf(server.Connect(), "m"), 1);
  EXPECT_TRUE(Eventually([&] {
    return server.log().find("the cut bytes are in " + data / "cut") != std::string::npos;
  }));
}

TEST(Crash, ADiskFaultFailsWritesAndKeepsReadsUntilItPasses) {
  const TempDir data;
  const std::string store = "--store=dir:" + data.path();
  {
    const TestServer server({store});
    const Client client = server.Connect();
    ASSERT_OK(LoadTable(client, "m", kRows, kWidth, 1));
    const auto limit_files_to = [&](rlim_t bytes) {
      const rlimit limit{bytes, RLIM_INFINITY};
      ASSERT_EQ(prlimit(server.pid(), RLIMIT_FSIZE, &limit, nullptr), 0);
    };
    const auto write = [&](float version) {
      const MapEntries batch = Filled(0, kRows, kWidth, version);
      return client.BatchInsert("m", batch.keys, batch.values);
    };
    limit_files_to(100'000);
    EXPECT_THAT(write(2), Fails(Reason::kStoreUnavailable, "File too large"));
    EXPECT_THAT(LoadTable(client, "m", kRows, kWidth, 2), Fails(Reason::kStoreUnavailable, ""));
    EXPECT_EQ(VersionOf(client, "m"), 1);
    limit_files_to(RLIM_INFINITY);
    EXPECT_TRUE(Eventually([&] { return write(3).ok(); }));
  }
  EXPECT_EQ(VersionOf(TestServer({store}).Connect(), "m"), 3);
}

TEST(Crash, ReadinessWaitsForRecovery) {
  const TempDir files;
  const std::vector<std::string> flags = {"--store=dir:" + files / "data",
                                          "--listen=unix:" + files / "socket"};
  ASSERT_OK(LoadTable(TestServer(flags).Connect(), "m", kRows, kWidth, 1));
  // Recovery reads this file, so a pipe in its place holds it up until the test lets go.
  const std::string pipe = files / "data/SYNCED";
  std::filesystem::remove(pipe);
  ASSERT_EQ(mkfifo(pipe.c_str(), 0600), 0);
  const std::jthread early_caller([&] {
    const auto call = [&](const std::string& method) {
      return CallWithText("unix:" + files / "socket", method, "");
    };
    EXPECT_TRUE(
        Eventually([&] { return call(kHealthCheck).value_or("") == "status: NOT_SERVING"; }));
    EXPECT_THAT(call("MapService/ListMaps"), Fails(Reason::kOverloaded, "still loading"));
    const std::ofstream release(pipe);
    std::filesystem::remove(pipe);
  });
  const TestServer server(flags);
  EXPECT_TRUE(Must(server.Connect().IsServing()));
  EXPECT_EQ(VersionOf(server.Connect(), "m"), 1);
}

}  // namespace
}  // namespace tensorops
