#pragma once

#include <chrono>
#include <functional>
#include <memory>

namespace boost::asio {
class io_context;
}

// HTTP/1.1, for the server and the load tester. Asio, Beast and simdjson are slow to compile, so no
// header includes them.
namespace tensorops::http {

// One thread that drives connections.
class EventLoop {
 public:
  // The thread has `name`, and runs `tick` at each `interval`.
  EventLoop(const char* name, std::chrono::milliseconds interval, std::function<void()> tick);
  ~EventLoop();

  // Runs `work` on the loop's thread, and never within this call. Thread-safe.
  void Post(std::function<void()> work);
  // Returns once the thread has ended. Work that has not begun is never run.
  void Stop();

  boost::asio::io_context& context();

 private:
  struct State;
  const std::unique_ptr<State> state_;
};

}  // namespace tensorops::http
