#include "server/transport/lingering_close.h"

#include <linux/sockios.h>
#include <poll.h>
#include <pthread.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <list>

namespace tensorops::server {
namespace {

// Each socket gets one read in this time, so a peer that floods cannot keep the thread busy.
constexpr std::chrono::milliseconds kLingerInterval(10);

class LingeringSocket {
 public:
  using Clock = std::chrono::steady_clock;

  explicit LingeringSocket(int descriptor) : descriptor_(descriptor) {}
  LingeringSocket(const LingeringSocket&) = delete;
  ~LingeringSocket() { close(descriptor_); }

  int descriptor() const { return descriptor_; }

  // Discards some of what the peer has sent. True once the socket is to be closed.
  bool Drain(bool readable, Clock::time_point now, const LingerLimits& limits) {
    if (readable) {
      std::array<char, 65536> discarded;
      const ssize_t size = recv(descriptor_, discarded.data(), discarded.size(), MSG_DONTWAIT);
      if (size == 0 || (size < 0 && errno != EAGAIN)) return true;
      last_active_ = now;
    }
    if (now - last_active_ >= limits.silence) {
      int unacknowledged = 0;
      ioctl(descriptor_, SIOCOUTQ, &unacknowledged);
      if (unacknowledged == 0) return true;
      last_active_ = now;
    }
    return now - start_ >= limits.total;
  }

 private:
  const int descriptor_;
  const Clock::time_point start_ = Clock::now();
  Clock::time_point last_active_ = start_;
};

}  // namespace

LingeringCloser::LingeringCloser(LingerLimits limits)
    : limits_(limits), thread_([this] { Run(); }) {}

LingeringCloser::~LingeringCloser() {
  {
    const Lock lock(mutex_);
    stopping_ = true;
  }
  changed_.WakeOne();
  thread_.join();
}

void LingeringCloser::Close(int socket) {
  shutdown(socket, SHUT_WR);
  const Lock lock(mutex_);
  new_sockets_.push_back(socket);
  changed_.WakeOne();
}

void LingeringCloser::Run() {
  pthread_setname_np(pthread_self(), "linger");
  std::list<LingeringSocket> sockets;
  std::vector<pollfd> events;
  while (true) {
    {
      const Lock lock(mutex_);
      while (sockets.empty() && new_sockets_.empty() && !stopping_) changed_.Wait(mutex_);
      for (const int socket : new_sockets_) sockets.emplace_back(socket);
      new_sockets_.clear();
      if (stopping_) return;
    }
    events.clear();
    for (const LingeringSocket& socket : sockets) {
      events.push_back({.fd = socket.descriptor(), .events = POLLIN, .revents = 0});
    }
    poll(events.data(), events.size(), 0);
    const auto now = LingeringSocket::Clock::now();
    auto socket = sockets.begin();
    for (const pollfd& event : events) {
      socket = socket->Drain(event.revents != 0, now, limits_) ? sockets.erase(socket)
                                                               : std::next(socket);
    }
    if (!sockets.empty()) std::this_thread::sleep_for(kLingerInterval);
  }
}

}  // namespace tensorops::server
