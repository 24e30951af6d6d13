#pragma once

#include <atomic>
#include <functional>
#include <string>

namespace tensorops::load {

// How the caller follows a load test, and ends it early.
struct Controls {
  // May be set from a signal handler. No more calls are sent, and those in flight are waited for.
  std::atomic<bool> stop = false;
  // Gets one line about the work in hand, often, on the thread that runs the test.
  std::function<void(const std::string&)> show_progress = [](const std::string&) {};
};

}  // namespace tensorops::load
