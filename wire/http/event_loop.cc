#include "wire/http/event_loop.h"

#include <pthread.h>
#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>

#include <thread>
#include <utility>

namespace tensorops::http {

struct EventLoop::State {
  void AwaitTick() {
    timer.expires_after(interval);
    timer.async_wait([this](boost::system::error_code) {
      tick();
      AwaitTick();
    });
  }

  const std::chrono::milliseconds interval;
  const std::function<void()> tick;
  boost::asio::io_context context{/*concurrency_hint=*/1};
  boost::asio::steady_timer timer{context};
  std::thread thread = {};
};

EventLoop::EventLoop(const char* name, std::chrono::milliseconds interval,
                     std::function<void()> tick)
    : state_(new State{interval, std::move(tick)}) {
  state_->AwaitTick();
  state_->thread = std::thread([this, name] {
    pthread_setname_np(pthread_self(), name);
    state_->context.run();
  });
}

EventLoop::~EventLoop() { Stop(); }

void EventLoop::Post(std::function<void()> work) {
  boost::asio::post(state_->context, std::move(work));
}

void EventLoop::Stop() {
  state_->context.stop();
  if (state_->thread.joinable()) state_->thread.join();
}

boost::asio::io_context& EventLoop::context() { return state_->context; }

}  // namespace tensorops::http
