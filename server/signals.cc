#include "server/signals.h"

#include <absl/time/time.h>
#include <pthread.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <optional>

namespace tensorops::server {
namespace {

// For cancelling the last calls and closing the store, once --drain-timeout has passed.
constexpr Seconds kClosingTime(2);

}  // namespace

Signals::Signals(const Config& config) : config_(config) {
  sigemptyset(&taken_);
  for (const int signal : {SIGTERM, SIGINT, SIGHUP}) sigaddset(&taken_, signal);
  pthread_sigmask(SIG_BLOCK, &taken_, nullptr);
  // A closed socket or a file-size limit must not end the process.
  for (const int ignored : {SIGPIPE, SIGXFSZ}) std::signal(ignored, SIG_IGN);
  thread_ = std::thread([this] {
    pthread_setname_np(pthread_self(), "signals");
    Watch();
  });
}

Signals::~Signals() {
  leaving_ = true;
  pthread_kill(thread_.native_handle(), SIGHUP);
  thread_.join();
}

int Signals::AwaitStop(Seconds timeout) { return Await(timeout, false); }

int Signals::AwaitStopOrHangup(Seconds timeout) { return Await(timeout, true); }

int Signals::Await(Seconds timeout, bool or_hangup) {
  std::unique_lock lock(mutex_);
  arrived_.wait_for(lock, timeout, [&] { return !stops_.empty() || (or_hangup && hung_up_); });
  if (stops_.empty()) return 0;
  const int signal = stops_.front();
  stops_.pop_front();
  return signal;
}

void Signals::Watch() {
  const auto now = [] { return Seconds(std::chrono::steady_clock::now().time_since_epoch()); };
  const bool has_parent = config_.parent_pid != 0;
  std::optional<Seconds> deadline;
  while (!leaving_) {
    const Seconds left = deadline ? *deadline - now() : Seconds(has_parent ? 0.1 : 3600);
    if (left <= Seconds(0)) {
      if (exit_status_ != 0) {
        spdlog::error(
            "exiting with the store still open: --drain-timeout has passed, and a disk or Redis "
            "does not answer");
      }
      std::_Exit(exit_status_);
    }
    const timespec limit = absl::ToTimespec(absl::Seconds(left.count()));
    // The kernel's own signal for this comes when the starting thread ends, which may be early.
    const bool is_orphan = has_parent && !deadline && getppid() != config_.parent_pid;
    const int signal = is_orphan ? SIGINT : sigtimedwait(&taken_, nullptr, &limit);
    if (signal <= 0) continue;
    const std::lock_guard lock(mutex_);
    if (signal == SIGHUP) {
      hung_up_ = true;
    } else {
      const Seconds delay = signal == SIGTERM && !deadline ? config_.drain_delay : Seconds(0);
      const Seconds end = now() + delay + config_.drain_timeout + kClosingTime;
      deadline = std::min(end, deadline.value_or(end));
      stops_.push_back(signal);
    }
    arrived_.notify_all();
  }
}

}  // namespace tensorops::server
