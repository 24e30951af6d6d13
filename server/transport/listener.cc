#include "server/transport/listener.h"

#include <absl/cleanup/cleanup.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <spdlog/spdlog.h>
#include <sys/resource.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <climits>
#include <cstring>
#include <filesystem>
#include <thread>
#include <vector>

#include "core/base/status.h"
#include "server/config/address.h"
#include "server/transport/open_connections.h"

namespace tensorops::server {
namespace {

using SteadyClock = std::chrono::steady_clock;

// A peer that acknowledges nothing for this long is dropped, with the replies that wait for it.
constexpr int kUnacknowledgedMilliseconds = 20'000;
constexpr std::chrono::milliseconds kAcceptPause(100);

// The soft limit is low only for the sake of programs that use select().
size_t RaiseDescriptorLimit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::min<size_t>(limit.rlim_cur, INT_MAX);
}

// A congestion control that paces, as BBR does, spreads a large reply out in time even where there
// is no network. Every Linux has Reno, which does not. A connection that has once been paced stays
// so, and it starts with the listening socket's control. So that socket has Reno, and connections
// from other machines get the system's choice back.
constexpr std::string_view kUnpacedControl = "reno";

std::string CongestionControlOf(int socket) {
  std::array<char, 17> name{};
  socklen_t size = name.size() - 1;
  getsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, name.data(), &size);
  return name.data();
}

void SetCongestionControl(int socket, std::string_view name) {
  setsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, name.data(), static_cast<socklen_t>(name.size()));
}

// The process's listeners draw on the same descriptors, and so share their limits.
std::shared_ptr<OpenConnections> ConnectionsOfProcess(size_t descriptors) {
  static std::weak_ptr<OpenConnections> present;
  std::shared_ptr<OpenConnections> connections = present.lock();
  if (connections == nullptr)
    present = connections = std::make_shared<OpenConnections>(descriptors);
  return connections;
}

class SocketListener final : public Listener {
 public:
  explicit SocketListener(std::atomic<size_t>& refused) : refused_(refused) {}

  ~SocketListener() override { Stop(); }

  void Stop() override {
    if (stopping_.exchange(true)) return;
    // This wakes the thread.
    for (const pollfd& socket : sockets_) shutdown(socket.fd, SHUT_RDWR);
    if (thread_.joinable()) thread_.join();
    for (const pollfd& socket : sockets_) close(socket.fd);
    if (!socket_file_.empty()) unlink(socket_file_.c_str());
  }

  void AwaitClosed(SteadyClock::time_point deadline) override {
    connections_->AwaitClosed(deadline);
  }

  // These give an errno, or zero.
  int BindUnix(const std::string& address) {
    const std::string path(UnixPathOf(address));
    sockaddr_un name{.sun_family = AF_UNIX, .sun_path = {}};
    if (path.size() >= sizeof name.sun_path) return ENAMETOOLONG;
    path.copy(name.sun_path, path.size());
    // Left by a server that was killed.
    if (std::error_code absent; std::filesystem::is_socket(path, absent)) unlink(path.c_str());
    const int error = Listen(reinterpret_cast<sockaddr&>(name), sizeof name);
    if (error == 0) socket_file_ = path;
    address_ = address;
    return error;
  }

  // On every address of the host that this machine has, with one port for all.
  int BindTcp(const std::string& address) {
    const std::string host = *HostOf("--listen", address);
    auto port = static_cast<uint16_t>(std::stoi(address.substr(host.size() + 1)));
    // Either wildcard stands for both families, as it does in gRPC.
    const bool anywhere = host == "0.0.0.0" || host == "[::]";
    addrinfo hints{};
    hints.ai_flags = AI_PASSIVE;
    hints.ai_socktype = SOCK_STREAM;
    addrinfo* names = nullptr;
    if (getaddrinfo(anywhere ? nullptr : WithoutBrackets(host).c_str(), "0", &hints, &names) != 0) {
      return EADDRNOTAVAIL;
    }
    const absl::Cleanup free_names = [&] { freeaddrinfo(names); };
    std::vector<std::string> tried;
    for (addrinfo* name = names; name != nullptr; name = name->ai_next) {
      // A hosts file may list an address twice.
      const std::string bytes(reinterpret_cast<char*>(name->ai_addr), name->ai_addrlen);
      if (std::count(tried.begin(), tried.end(), bytes) != 0) continue;
      tried.push_back(bytes);
      // Both families have the port at the same offset.
      in_port_t& its_port = reinterpret_cast<sockaddr_in*>(name->ai_addr)->sin_port;
      its_port = htons(port);
      const int error = Listen(*name->ai_addr, name->ai_addrlen);
      if (error == EADDRNOTAVAIL || error == EAFNOSUPPORT) continue;
      if (error != 0) return error;
      getsockname(sockets_.back().fd, name->ai_addr, &name->ai_addrlen);
      port = ntohs(its_port);
    }
    address_ = fmt::format("{}:{}", host, port);
    return sockets_.empty() ? EADDRNOTAVAIL : 0;
  }

  void Start(Adopt adopt) override {
    adopt_ = std::move(adopt);
    thread_ = std::thread([this] {
      pthread_setname_np(pthread_self(), "listener");
      while (!stopping_) {
        poll(sockets_.data(), sockets_.size(), -1);
        for (const pollfd& socket : sockets_) {
          if (socket.revents != 0 && !stopping_) Accept(socket.fd);
        }
      }
    });
  }

  const std::string& address() const override { return address_; }

 private:
  int Listen(const sockaddr& name, socklen_t size) {
    const int descriptor = socket(name.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (descriptor < 0) return errno;
    // Connections inherit these. One that does not suit the family fails, and does no harm.
    const auto set = [&](int level, int option, int value) {
      setsockopt(descriptor, level, option, &value, sizeof value);
    };
    set(SOL_SOCKET, SO_REUSEADDR, 1);
    set(IPPROTO_IPV6, IPV6_V6ONLY, 1);
    set(IPPROTO_TCP, TCP_NODELAY, 1);
    set(IPPROTO_TCP, TCP_USER_TIMEOUT, kUnacknowledgedMilliseconds);
    system_control_ = CongestionControlOf(descriptor);
    SetCongestionControl(descriptor, kUnpacedControl);
    if (bind(descriptor, &name, size) != 0 || listen(descriptor, INT_MAX) != 0) {
      const int error = errno;
      close(descriptor);
      return error;
    }
    sockets_.push_back({.fd = descriptor, .events = POLLIN, .revents = 0});
    return 0;
  }

  void Accept(int listening) {
    sockaddr_storage peer{};
    socklen_t size = sizeof peer;
    auto* const name = reinterpret_cast<sockaddr*>(&peer);
    const int accepted = accept4(listening, name, &size, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (accepted < 0) {
      // The connection is still queued, so trying again at once would spin.
      if (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM) {
        std::this_thread::sleep_for(kAcceptPause);
      }
      return;
    }
    if (!IsLoopback(*name)) SetCongestionControl(accepted, system_control_);
    std::array<char, NI_MAXHOST> host{};
    getnameinfo(name, size, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
    const int connection = connections_->Add(accepted, host.data());
    if (connection >= 0) return adopt_(listening, connection);
    ++refused_;
    if (SteadyClock::now() < next_warning_) return;
    next_warning_ = SteadyClock::now() + std::chrono::seconds(10);
    spdlog::warn("refusing a connection from {}: too many are open for {} descriptors (ulimit -n)",
                 host.data(), descriptors_);
  }

  const size_t descriptors_ = RaiseDescriptorLimit();
  std::atomic<size_t>& refused_;
  std::string address_;
  std::string socket_file_;
  std::string system_control_;
  std::vector<pollfd> sockets_;
  Adopt adopt_;
  const std::shared_ptr<OpenConnections> connections_ = ConnectionsOfProcess(descriptors_);
  SteadyClock::time_point next_warning_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> Listener::Bind(const std::string& address,
                                                         std::atomic<size_t>& refused,
                                                         std::string_view flag) {
  auto listener = std::make_unique<SocketListener>(refused);
  const int error =
      IsUnixAddress(address) ? listener->BindUnix(address) : listener->BindTcp(address);
  if (error == 0) return listener;
  return Error(absl::StatusCode::kUnavailable,
               "cannot listen on {}: {}; choose another address with {}", address,
               std::strerror(error), flag);
}

}  // namespace tensorops::server
