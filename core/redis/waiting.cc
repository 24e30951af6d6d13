#include "core/redis/waiting.h"

#include <netdb.h>
#include <pthread.h>

#include <array>
#include <future>
#include <set>
#include <utility>

#include "core/base/status.h"

namespace tensorops::redis {
namespace {

using Addresses = absl::StatusOr<std::vector<Address>>;

constexpr Milliseconds kMinInterval(100);

Addresses LookUp(const Address& address, int flags) {
  addrinfo hints{};
  hints.ai_flags = flags;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* results = nullptr;
  if (const int error = getaddrinfo(address.host.c_str(), nullptr, &hints, &results)) {
    return Error(Reason::kStoreUnavailable, "cannot resolve the Redis host {}: {}",
                 Quoted(address.host), gai_strerror(error));
  }
  std::set<Address> found;
  for (const addrinfo* result = results; result != nullptr; result = result->ai_next) {
    std::array<char, NI_MAXHOST> ip{};
    getnameinfo(result->ai_addr, result->ai_addrlen, ip.data(), ip.size(), nullptr, 0,
                NI_NUMERICHOST);
    found.insert({ip.data(), address.port});
  }
  freeaddrinfo(results);
  return std::vector(found.begin(), found.end());
}

}  // namespace

absl::Status Pause(const OpContext& context, Milliseconds length) {
  for (Milliseconds left = length; left.count() > 0; left -= kWaitSlice) {
    RETURN_IF_ERROR(context.CheckWanted());
    std::this_thread::sleep_for(std::min(left, kWaitSlice));
  }
  return context.CheckWanted();
}

Addresses Resolve(const OpContext& context, const Address& address, Milliseconds timeout) {
  if (Addresses numeric = LookUp(address, AI_NUMERICHOST); numeric.ok()) return numeric;
  // Nothing can interrupt the resolver, so it gets a thread that can be left behind.
  std::packaged_task<Addresses()> task([address] { return LookUp(address, 0); });
  std::future<Addresses> answer = task.get_future();
  std::thread(std::move(task)).detach();
  const Clock::time_point end = Clock::now() + timeout;
  while (answer.wait_for(kWaitSlice) != std::future_status::ready) {
    RETURN_IF_ERROR(context.CheckWanted());
    if (Clock::now() > end) {
      return Error(Reason::kStoreUnavailable, "cannot resolve the Redis host {} in time",
                   Quoted(address.host));
    }
  }
  return answer.get();
}

PeriodicTask::PeriodicTask(const char* name, Milliseconds period,
                           std::function<void(const OpContext&)> task)
    : thread_([this, name, period, task = std::move(task)] {
        pthread_setname_np(pthread_self(), name);
        const OpContext context(nullptr, {}, &closing_);
        while (AwaitNextRun(period)) task(context);
      }) {}

PeriodicTask::~PeriodicTask() {
  closing_.Cancel();
  RunSoon();
  thread_.join();
}

void PeriodicTask::RunSoon() {
  Lock lock(mutex_);
  if (!std::exchange(run_soon_, true)) changed_.notify_one();
}

bool PeriodicTask::AwaitNextRun(Milliseconds period) {
  const Clock::time_point start = Clock::now();
  Lock lock(mutex_);
  while (closing_.Check().ok()) {
    const Clock::time_point due = start + (run_soon_ ? std::min(period, kMinInterval) : period);
    if (Clock::now() >= due) {
      run_soon_ = false;
      return true;
    }
    changed_.wait_until(mutex_, due);
  }
  return false;
}

}  // namespace tensorops::redis
