#pragma once

#include <absl/time/time.h>
#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>

#include <atomic>
#include <chrono>
#include <deque>
#include <future>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "client/cpp/messages.h"
#include "client/cpp/throttle.h"
#include "core/base/mutex.h"
#include "tensorops/client.h"

namespace tensorops::client_internal {

// How often a call polls while all its servers are still connecting.
constexpr absl::Duration kConnectPollInterval = absl::Milliseconds(2);

// gRPC takes the largest time point, which this gives for an infinite time, as no deadline.
std::chrono::system_clock::time_point ToGrpcTime(absl::Time time);

absl::Time StepDeadline(const Route& route);

// When a thread that waits until `deadline` has to look up from its queue.
absl::Time NextWakeup(const Route& route, absl::Time deadline);

inline absl::Status CancelledCall() { return absl::CancelledError("the call was cancelled"); }

struct Server {
  Server(const std::string& address, const ClientOptions& options);

  std::string address;
  // The environment variable that names a proxy for `address`, or empty.
  std::string_view proxy_variable;
  std::shared_ptr<grpc::Channel> channel;
  grpc::GenericStub stub;
  // Null if the options turn it off.
  std::unique_ptr<Throttle> throttle;
};

absl::Status FromGrpcStatus(const grpc::Status& status, const grpc::ClientContext& context,
                            const Server& server);

// Takes over a message, in a form that any thread may drop.
Reply ToReply(grpc::ByteBuffer& message);

// What a completion queue's tags point to.
class Waiter {
 public:
  virtual ~Waiter() = default;
  virtual void Resume() = 0;
};

// Waits for one event and delivers it. False if `deadline` passes, or once the queue has been shut
// down and is empty.
bool DeliverNext(grpc::CompletionQueue& queue, absl::Time deadline = absl::InfiniteFuture());

// The queue of a client's asynchronous calls. Thread-safe.
//
// Of the threads that wait on any of gRPC's queues, the first reads every socket, and has to wake
// the others for their replies. So this queue's thread leaves it while it has no calls, and while
// a caller polls it.
class AsyncQueue {
 public:
  // Delivers events until Close.
  void Run();
  void Close();

  void OnCallStarted();
  void OnCallEnded() { --calls_; }

  // PollCalls and StopPollingCalls document these.
  void Poll();
  void StopPolling();

  grpc::CompletionQueue events;

 private:
  using Clock = std::chrono::steady_clock;

  bool IsPolled() const { return Clock::now() < polled_until_.load(); }
  void Wake();

  std::atomic<int> calls_ = 0;
  std::atomic<Clock::time_point> polled_until_ = Clock::time_point();
  Mutex mutex_;
  Condition changed_;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

// The connections that a client and its copies share. Thread-safe.
class Transport {
 public:
  explicit Transport(const ClientOptions& options);
  ~Transport();

  int max_attempts() const { return max_attempts_; }

  // Returns the next connected server. If none is connected but some are connecting, returns null
  // until `deadline`: a write gets one attempt, which must not go to a server that is down.
  Server* Pick(absl::Time deadline);

  void Prepare(grpc::ClientContext& context, absl::Time deadline) const;

  // The queue's thread starts on first use, so a client that only blocks never has it.
  const std::shared_ptr<AsyncQueue>& async_queue();

 private:
  const std::string authorization_;
  // Has a server refuse writes that the other servers would not see.
  const bool needs_shared_store_;
  const int max_attempts_;
  std::deque<Server> servers_;
  std::atomic<size_t> next_server_ = 0;

  std::promise<void> closing_;
  std::thread idle_reader_;

  std::once_flag async_started_;
  std::shared_ptr<AsyncQueue> async_queue_;
  std::thread async_thread_;
};

}  // namespace tensorops::client_internal
