#pragma once

#include <atomic>
#include <chrono>
#include <coroutine>
#include <exception>
#include <optional>
#include <string>

#include "server/calls/call.h"
#include "server/executor/executor.h"
#include "server/executor/stream.h"

namespace tensorops::server {

// One call on any transport, from its headers to its metrics: access, admission, the deadline, the
// choice of threads, and slow clients. Whatever its method's shape, it is served as a stream of raw
// messages, which is what lets it be refused before its request is read or parsed.
//
// All of its methods are for the transport's thread for this call.
class ServedCall {
 public:
  using Clock = std::chrono::steady_clock;

  // How often a transport calls Review.
  static constexpr std::chrono::milliseconds kReviewInterval{100};

  ServedCall(Executor& executor, Stream& stream, CallHeaders headers, Clock::time_point arrival)
      : executor_(executor), stream_(stream), headers_(std::move(headers)), arrival_(arrival) {}

  // Begins the stream's first operation. Its last one is Finish.
  void Start() { Serve(); }
  // If the call is waiting for its client, counts it as slow, or past --stall-timeout cancels it.
  void Review(Clock::time_point now);
  // The client has gone or given up, or Stream::Cancel has taken effect.
  void OnCancelled();
  // Records the call, which may then be destroyed.
  void End();

 private:
  // Starts at once, and frees itself at its end.
  struct Coroutine {
    struct promise_type {
      Coroutine get_return_object() { return {}; }
      std::suspend_never initial_suspend() { return {}; }
      std::suspend_never final_suspend() noexcept { return {}; }
      void return_void() {}
      void unhandled_exception() { std::terminate(); }
    };
  };

  // Resumes the coroutine when the one operation that it has in flight ends.
  struct Resumption final : Completion {
    void OnComplete(bool succeeded) override {
      ok = succeeded;
      coroutine.resume();
    }
    std::coroutine_handle<> coroutine;
    bool ok = false;
  };

  template <typename Begin>
  auto Operation(Begin begin);
  template <typename Begin>
  auto ClientOperation(Begin begin);
  auto MoveTo(TaskQueue* queue);

  Coroutine Serve();
  absl::Status Admit();
  std::string Credential() const;
  absl::Status Receive();
  absl::StatusOr<Placement> ChooseThread(bool after_parsing = false);
  absl::StatusOr<Action> Run(Placement placement);
  absl::Status Translate(std::optional<wire::MessageWriter>& reply);
  void Finish(const absl::Status& status, std::optional<wire::MessageWriter> last_reply);
  bool ExpiredInTransit() const;
  Seconds stall_timeout() const;
  void StopWaiting();
  void ForgetSlowness();

  Executor& executor_;
  Stream& stream_;
  const CallHeaders headers_;
  const Clock::time_point arrival_;
  const Executor::Route& route_ = executor_.Find(headers_.path);
  Resumption resumption_;

  std::optional<Admission::Ticket> ticket_;
  std::optional<Call> call_;
  // When the wait for the client began. The latest possible time if there is none.
  std::atomic<Clock::time_point> waiting_since_ = Clock::time_point::max();
  // A pause holds a slot, but is not the client's doing.
  bool paused_ = false;
  bool stalled_ = false;
  bool cancelled_ = false;
  bool noted_as_slow_ = false;
  CallRecord record_;
};

}  // namespace tensorops::server
