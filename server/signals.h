#pragma once

#include <atomic>
#include <condition_variable>
#include <csignal>
#include <deque>
#include <mutex>
#include <thread>

#include "server/config/config.h"

namespace tensorops::server {

// Takes the process's signals on a thread that does nothing else, and holds the process to its
// drain times: if it is still there when they have passed, whatever it is stuck on, it is ended.
// Make it before any other thread, so that they all have the signals blocked.
class Signals {
 public:
  explicit Signals(const Config& config);
  ~Signals();

  // The next SIGTERM or SIGINT, or zero if none comes within `timeout`.
  int AwaitStop(Seconds timeout);
  // Whether SIGHUP has come since this was last asked. It also ends an AwaitStopOrHangup.
  bool TakeHangup() { return hung_up_.exchange(false); }
  int AwaitStopOrHangup(Seconds timeout);

  // The status of an exit that has to be forced. It is 1 until this says otherwise.
  void set_exit_status(int status) { exit_status_ = status; }

 private:
  void Watch();
  int Await(Seconds timeout, bool or_hangup);

  const Config& config_;
  sigset_t taken_{};
  std::atomic<int> exit_status_ = 1;
  std::atomic<bool> hung_up_ = false;
  std::atomic<bool> leaving_ = false;
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::deque<int> stops_;
  std::thread thread_;
};

}  // namespace tensorops::server
