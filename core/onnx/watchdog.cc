#include "core/onnx/watchdog.h"

#include <pthread.h>

#include <chrono>
#include <thread>
#include <utility>
#include <vector>

#include "core/base/mutex.h"

namespace tensorops::onnx {
namespace {

constexpr std::chrono::milliseconds kWatchInterval(10);
// The thread polls for this long after the last run, so a stream of calls never has to wake it.
constexpr int kIdleIntervalsBeforeSleep = 100;

class Watchdog {
 public:
  // Never destroyed, since its thread never ends.
  static Watchdog& Get() {
    static auto* const watchdog = new Watchdog;
    return *watchdog;
  }

  void Add(const DeadlineWatch* watch) {
    Lock lock(mutex_);
    watches_.push_back(watch);
    if (std::exchange(idle_intervals_, 0) == kIdleIntervalsBeforeSleep) wakeup_.WakeOne();
  }

  void Remove(const DeadlineWatch* watch) {
    Lock lock(mutex_);
    std::erase(watches_, watch);
  }

 private:
  Watchdog() { std::thread(&Watchdog::Poll, this).detach(); }

  void Poll() {
    pthread_setname_np(pthread_self(), "model-watchdog");
    while (true) {
      std::this_thread::sleep_for(kWatchInterval);
      Lock lock(mutex_);
      for (const DeadlineWatch* watch : watches_) watch->Check();
      if (watches_.empty()) ++idle_intervals_;
      while (idle_intervals_ == kIdleIntervalsBeforeSleep) wakeup_.Wait(mutex_);
    }
  }

  Mutex mutex_;
  Condition wakeup_;
  std::vector<const DeadlineWatch*> watches_ ABSL_GUARDED_BY(mutex_);
  int idle_intervals_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace

DeadlineWatch::DeadlineWatch(const OpContext& context, StopFlag& stop)
    : context_(context), stop_(stop) {
  Watchdog::Get().Add(this);
}

DeadlineWatch::~DeadlineWatch() { Watchdog::Get().Remove(this); }

}  // namespace tensorops::onnx
