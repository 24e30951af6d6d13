#pragma once

#include <chrono>
#include <thread>
#include <vector>

#include "core/base/mutex.h"

namespace tensorops::server {

struct LingerLimits {
  // For a peer that has acknowledged everything, and neither sends nor closes.
  std::chrono::milliseconds silence = std::chrono::seconds(5);
  // Whatever the peer does.
  std::chrono::milliseconds total = std::chrono::seconds(60);
};

// Closes sockets without losing what was written to them. Thread-safe.
//
// The kernel answers data for a closed socket with a reset, and discards what it has yet to send.
// An HTTP/2 client sends window updates while it receives, so a plain close cuts off the end of a
// large reply. This ends the sending side only, and reads until the peer has closed too.
class LingeringCloser {
 public:
  explicit LingeringCloser(LingerLimits limits = {});
  // Closes the remaining sockets at once.
  ~LingeringCloser();

  // Takes over the descriptor, and does not wait.
  void Close(int socket);

 private:
  void Run();

  const LingerLimits limits_;
  Mutex mutex_;
  Condition changed_;
  std::vector<int> new_sockets_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace tensorops::server
