#include "server/transport/listener.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include <array>
#include <future>

#include "tests/server/raw_call.h"
#include "tests/support/matchers.h"

namespace tensorops::server {
namespace {

TEST(Listener, LoopbackConnectionsAreNotPaced) {
  std::atomic<size_t> refused = 0;
  std::promise<std::string> control;
  std::once_flag first;
  const auto listener = Must(Listener::Bind("127.0.0.1:0", refused));
  listener->Start([&](int listening, int connection) {
    std::array<char, 17> name{};
    socklen_t size = name.size() - 1;
    // Reno that is set only after the handshake would leave the pacing on.
    EXPECT_EQ(getsockopt(listening, IPPROTO_TCP, TCP_CONGESTION, name.data(), &size), 0);
    EXPECT_STREQ(name.data(), "reno");
    EXPECT_EQ(getsockopt(connection, IPPROTO_TCP, TCP_CONGESTION, name.data(), &size), 0);
    std::call_once(first, [&] { control.set_value(name.data()); });
    close(connection);
  });
  EXPECT_FALSE(CallWithBytes(listener->address(), "OpService/Bucketize", "").ok());
  EXPECT_EQ(control.get_future().get(), "reno");
}

}  // namespace
}  // namespace tensorops::server
