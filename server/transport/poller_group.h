#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <mutex>
#include <string_view>

namespace tensorops::server {

// Decides how many of the pollers take calls. Thread-safe.
//
// gRPC reads a socket on whichever thread is polling, and hands each call to another, which is a
// third of the time of a small one. So while calls come one after another, one poller takes them
// all, and the others sleep. When many calls overlap, or come from several connections, the group
// is busy and every poller takes them.
//
// A poller takes calls by posting accepts to gRPC, each of which one call uses up.
class PollerGroup {
 public:
  using Clock = std::chrono::steady_clock;

  // What a poller that takes calls keeps posted.
  static constexpr int kAccepts = 16;
  // So many concurrent calls within the interval make the group busy, and it stays so for a while.
  static constexpr int kBusyCalls = 32;
  static constexpr std::chrono::milliseconds kInterval{100};
  static constexpr std::chrono::seconds kBusyTime{1};

  // Unless `may_sleep`, the group is always busy.
  explicit PollerGroup(bool may_sleep) : may_sleep_(may_sleep) {}

  // How many more accepts a poller that has `own` must now post. None can be withdrawn, so a poller
  // leaves by letting its own be used up, and the last poller that has any stays.
  int AcceptsToPost(int own, Clock::time_point now);
  // A call has used up an accept. `call` is any address that stands for it until OnEnd.
  void OnArrival(const void* call, std::string_view peer, Clock::time_point now);
  void OnEnd(const void* call);
  bool IsBusy(Clock::time_point now) const { return !may_sleep_ || now < busy_until_.load(); }

  // For a poller with no accepts and no calls. Returns once the group is busy, at Wake, or after
  // the interval.
  void Sleep();
  void Wake();

 private:
  const bool may_sleep_;
  // Of all the pollers.
  std::atomic<int> accepts_ = 0;
  // The latest call, unless it has ended, and a hash of its peer.
  std::atomic<const void*> latest_call_ = nullptr;
  std::atomic<size_t> latest_peer_ = 0;
  std::atomic<Clock::time_point> interval_end_ = Clock::time_point();
  // In this interval: calls that overlapped the one before, or came by another connection.
  std::atomic<int> concurrent_calls_ = 0;
  std::atomic<Clock::time_point> busy_until_ = Clock::time_point();

  std::mutex mutex_;
  std::condition_variable woken_;
};

}  // namespace tensorops::server
