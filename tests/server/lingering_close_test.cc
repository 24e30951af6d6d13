#include "server/transport/lingering_close.h"

#include <sys/socket.h>
#include <unistd.h>

#include <array>

#include "server/transport/open_connections.h"
#include "tests/support/matchers.h"
#include "tests/support/server_process.h"

namespace tensorops::server {
namespace {

using namespace std::chrono_literals;

// Whoever gets `ours` closes it.
struct SocketPair {
  SocketPair() {
    std::array<int, 2> ends{};
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()), 0);
    ours = ends[0];
    peer = ends[1];
  }
  SocketPair(const SocketPair&) = delete;
  ~SocketPair() { close(peer); }

  // Sends `size` bytes to find out. None leaves the peer silent.
  bool PeerCanSend(size_t size = 1) const {
    return send(peer, "x", size, MSG_NOSIGNAL | MSG_DONTWAIT) >= 0 || errno == EAGAIN;
  }

  int ours = -1;
  int peer = -1;
};

TEST(LingeringClose, ASilentPeerIsLeftOnlyOnceItHasEverything) {
  LingeringCloser closer({.silence = 1ms, .total = 1h});
  const SocketPair behind;
  const SocketPair done;
  ASSERT_EQ(write(behind.ours, "reply", 5), 5);
  closer.Close(behind.ours);
  closer.Close(done.ours);
  EXPECT_TRUE(Eventually([&] { return !done.PeerCanSend(0); }));
  EXPECT_TRUE(behind.PeerCanSend(0));
  std::array<char, 8> reply{};
  EXPECT_EQ(read(behind.peer, reply.data(), reply.size()), 5);
  EXPECT_EQ(read(behind.peer, reply.data(), reply.size()), 0);
  EXPECT_TRUE(Eventually([&] { return !behind.PeerCanSend(0); }));
}

TEST(LingeringClose, APeerThatKeepsSendingIsLeftAtTheLimit) {
  LingeringCloser closer({.silence = 1h, .total = 100ms});
  const SocketPair sockets;
  closer.Close(sockets.ours);
  EXPECT_TRUE(Eventually([&] { return !sockets.PeerCanSend(); }));
}

TEST(LingeringClose, AConnectionCountsAgainstItsHostUntilItIsClosed) {
  // This gives a host one connection.
  OpenConnections connections(3);
  const auto admits = [&](const std::string& host) {
    const int descriptor = connections.Add(SocketPair().ours, host);
    return descriptor >= 0 && close(descriptor) == 0;
  };
  const SocketPair sockets;
  const int descriptor = connections.Add(sockets.ours, "a");
  ASSERT_EQ(write(descriptor, "reply", 5), 5);
  // As gRPC ends a connection.
  shutdown(descriptor, SHUT_RDWR);
  close(descriptor);
  connections.AwaitClosed(OpenConnections::Clock::now() + 20ms);
  EXPECT_TRUE(sockets.PeerCanSend());
  EXPECT_FALSE(admits("a"));
  EXPECT_TRUE(admits("b"));

  shutdown(sockets.peer, SHUT_WR);
  connections.AwaitClosed(OpenConnections::Clock::now() + 60s);
  EXPECT_TRUE(admits("a"));
}

TEST(LingeringClose, OtherSocketsAreShutDownAsUsual) {
  const OpenConnections connections(1024);
  const SocketPair sockets;
  EXPECT_EQ(shutdown(sockets.ours, SHUT_RDWR), 0);
  EXPECT_FALSE(sockets.PeerCanSend());
  close(sockets.ours);
}

}  // namespace
}  // namespace tensorops::server
