#include "server/transport/open_connections.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <set>
#include <thread>
#include <utility>

namespace tensorops::server {
namespace {

constexpr std::chrono::milliseconds kRecountInterval(100);
constexpr std::chrono::milliseconds kAwaitClosedInterval(10);

// Zero if the descriptor is closed.
ino_t InodeOf(int descriptor) {
  struct stat status {};
  return fstat(descriptor, &status) == 0 ? status.st_ino : 0;
}

struct ConnectionRegistry {
  // Never destroyed, since gRPC's threads outlive main().
  static ConnectionRegistry& Get() {
    static auto* const registry = new ConnectionRegistry;
    return *registry;
  }

  Mutex mutex;
  std::set<OpenConnections*> servers ABSL_GUARDED_BY(mutex);
};

}  // namespace

OpenConnections::OpenConnections(size_t descriptors)
    // Of the usual 1,024, RocksDB may hold 256.
    : lowest_descriptor_(static_cast<int>(std::min<size_t>(descriptors * 3 / 8, 4096))),
      most_for_host_((descriptors - static_cast<size_t>(lowest_descriptor_)) * 3 / 4) {
  ConnectionRegistry& registry = ConnectionRegistry::Get();
  const Lock lock(registry.mutex);
  registry.servers.insert(this);
}

OpenConnections::~OpenConnections() {
  ConnectionRegistry& registry = ConnectionRegistry::Get();
  const Lock lock(registry.mutex);
  registry.servers.erase(this);
}

int OpenConnections::Add(int socket, const std::string& host) {
  // Everything else takes the lowest free descriptor, so it finds those below this one.
  const int descriptor = fcntl(socket, F_DUPFD_CLOEXEC, lowest_descriptor_);
  close(socket);
  if (descriptor < 0) return -1;
  const Lock lock(mutex_);
  Forget(descriptor);
  if (host_counts_[host] >= most_for_host_ && Clock::now() >= next_recount_) ForgetClosed();
  if (host_counts_[host] >= most_for_host_) {
    close(descriptor);
    return -1;
  }
  ++host_counts_[host];
  connections_[descriptor] = {host, InodeOf(descriptor)};
  return descriptor;
}

void OpenConnections::AwaitClosed(Clock::time_point deadline) {
  for (; Clock::now() < deadline; std::this_thread::sleep_for(kAwaitClosedInterval)) {
    const Lock lock(mutex_);
    ForgetClosed();
    if (connections_.empty()) return;
  }
}

bool OpenConnections::Linger(int descriptor) {
  ConnectionRegistry& registry = ConnectionRegistry::Get();
  const Lock lock(registry.mutex);
  return std::any_of(registry.servers.begin(), registry.servers.end(),
                     [&](OpenConnections* server) { return server->LingerIfOwn(descriptor); });
}

bool OpenConnections::LingerIfOwn(int descriptor) {
  const Lock lock(mutex_);
  const auto found = connections_.find(descriptor);
  if (found == connections_.end() || found->second.inode != InodeOf(descriptor)) return false;
  const int copy = fcntl(descriptor, F_DUPFD_CLOEXEC, lowest_descriptor_);
  if (copy < 0) return false;
  Forget(copy);
  connections_[copy] = std::move(found->second);
  connections_.erase(found);
  closer_.Close(copy);
  return true;
}

void OpenConnections::Forget(int descriptor) {
  const auto found = connections_.find(descriptor);
  if (found == connections_.end()) return;
  if (--host_counts_[found->second.host] == 0) host_counts_.erase(found->second.host);
  connections_.erase(found);
}

void OpenConnections::ForgetClosed() {
  for (auto next = connections_.begin(); next != connections_.end();) {
    const auto& [descriptor, connection] = *next++;
    if (InodeOf(descriptor) != connection.inode) Forget(descriptor);
  }
  next_recount_ = Clock::now() + kRecountInterval;
}

}  // namespace tensorops::server

// gRPC ends a connection with shutdown(SHUT_RDWR) and close(), as soon as the last reply is in the
// kernel's buffer. That shutdown acts on the socket, so keeping a copy of the descriptor would not
// prevent the reset, and gRPC has no hook for it short of replacing its whole I/O layer. So the
// program defines the function, which the linker then prefers to the C library's.
// NOLINTNEXTLINE(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" int shutdown(int descriptor, int how) noexcept {
  if (how == SHUT_RDWR && tensorops::server::OpenConnections::Linger(descriptor)) return 0;
  return static_cast<int>(syscall(SYS_shutdown, descriptor, how));
}
