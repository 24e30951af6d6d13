// A server that has stopped without closing its connections. Noticing one takes 15 s, so one test
// holds every case, and they wait together.

#include <fmt/format.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdlib>
#include <future>
#include <set>

#include "tensorops/client.h"
#include "tests/support/matchers.h"
#include "tests/support/server_process.h"

namespace tensorops {
namespace {

// Far past the time that noticing takes. A case that reaches it fails as DEADLINE_EXCEEDED.
constexpr absl::Duration kPatience = absl::Seconds(60);
const MapSpec kSpec = {{DType::kInt64}, {DType::kFloat}};

template <typename Work>
auto Meanwhile(Work work) {
  return std::async(std::launch::async, std::move(work));
}

// Each has connections of its own, and has used them all.
Client Connected(const std::vector<std::string>& addresses) {
  Client client = Must(Client::Create(
      {.addresses = addresses, .timeout = kPatience, .allow_unshared_writes = true}));
  std::set<int64_t> answered;
  EXPECT_TRUE(Eventually([&] {
    answered.insert(Must(client.GetServerInfo()).max_maps);
    return answered.size() == addresses.size();
  }));
  return client;
}

TEST(FrozenServer, IsNoticedAndAvoided) {
  const ServerProcess frozen({"--max-maps", "7"});
  const ServerProcess healthy;
  const std::vector<std::string> both = {frozen.address(), healthy.address()};
  const Client reader = Connected(both);
  const Client writer = Connected(both);
  const Client idle = Connected(both);
  const Client alone = Connected({frozen.address()});
  ImportStream import = Must(Connected({frozen.address()}).ImportMap({"m", kSpec}));
  frozen.Signal(SIGSTOP);
  waitpid(frozen.pid(), nullptr, WUNTRACED);

  // In a process where no other call reads gRPC's sockets, a stream stands idle past a ping.
  auto slow_load = Meanwhile([&] {
    return std::system(fmt::format("(seq 300000 | sed 's/$/,1/'; sleep 22) | '{}' -a {} map load "
                                   "slow - >/dev/null",
                                   TENSOROPS_COMMAND, healthy.address())
                           .c_str());
  });
  // Of two calls in a row, one goes to each server.
  const auto reads = {reader.async().GetServerInfo(), reader.async().GetServerInfo()};
  const auto writes = {writer.async().EmptyTensorMap("a"), writer.async().EmptyTensorMap("b")};
  auto lone_write = Meanwhile([&] { return alone.DeleteMap("m"); });
  auto upload = Meanwhile([&] {
    const MapEntries entries = {Vec(std::vector<int64_t>(4'000'000)),
                                Vec(std::vector<float>(4'000'000))};
    return import.Write(entries);
  });

  const auto lost = Fails(absl::StatusCode::kUnavailable, frozen.address());
  for (const Future<ServerInfo>& read : reads) EXPECT_OK(read.Get());
  EXPECT_THAT((std::vector{writes.begin()[0].Get().status(), writes.begin()[1].Get().status()}),
              testing::UnorderedElementsAre(absl::OkStatus(), lost));
  EXPECT_THAT(lone_write.get(), lost);
  EXPECT_THAT(upload.get(), lost);
  // The frozen server's kernel accepts the next connection, which then gets no answer either.
  EXPECT_THAT(alone.WithTimeout(absl::Seconds(15)).DeleteMap("m"), lost);
  EXPECT_EQ(slow_load.get(), 0);

  // No write is lost from here on, even by a client that has made no call meanwhile.
  for (const Client& client : {reader, writer, idle}) {
    for (int i = 0; i < 4; ++i) {
      EXPECT_OK(client.BatchInsert("slow", Vec<int64_t>({0}), Vec<int64_t>({i})));
    }
  }
  // The lost write was not repeated on the healthy server.
  EXPECT_EQ(Must(idle.ListMaps()).size(), 2);

  frozen.Signal(SIGCONT);
  EXPECT_TRUE(Eventually([&] { return Must(idle.GetServerInfo()).max_maps == 7; }));
}

}  // namespace
}  // namespace tensorops
