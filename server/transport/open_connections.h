#pragma once

#include <sys/types.h>

#include <chrono>
#include <map>
#include <string>

#include "core/base/mutex.h"
#include "server/transport/lingering_close.h"

namespace tensorops::server {

// The server's connections, from their acceptance until their sockets are closed. Thread-safe.
//
// They leave the low descriptors to the store, and no host gets more than three quarters of the
// others. A connection that gRPC ends gets a lingering close, and counts until that is over.
class OpenConnections {
 public:
  using Clock = std::chrono::steady_clock;

  // `descriptors` is the process's limit.
  explicit OpenConnections(size_t descriptors);
  ~OpenConnections();

  // Takes over `socket`, and gives the descriptor that it has from now on. Past a limit, closes it
  // and gives -1.
  int Add(int socket, const std::string& host);

  // Returns when every socket has been closed, or at `deadline`.
  void AwaitClosed(Clock::time_point deadline);

  // Starts a lingering close on a copy of the descriptor. False, with nothing done, if it is no
  // connection of a server in this process, or if no descriptor is free.
  static bool Linger(int descriptor);

 private:
  struct Connection {
    std::string host;
    // Tells the socket from a later one with the same descriptor.
    ino_t inode = 0;
  };

  bool LingerIfOwn(int descriptor);
  void Forget(int descriptor) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Sockets are closed without notice, so the counts can be too high until this is called.
  void ForgetClosed() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int lowest_descriptor_;
  const size_t most_for_host_;
  LingeringCloser closer_;

  Mutex mutex_;
  std::map<int, Connection> connections_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, size_t> host_counts_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point next_recount_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorops::server
