#pragma once

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include <functional>
#include <memory>
#include <optional>

#include "client/cpp/messages.h"
#include "client/cpp/retry.h"
#include "core/runtime/cancellation.h"
#include "tensorops/client.h"
#include "wire/message_writer.h"

// Moves messages to a server and back. Its sources, in transport/, are the only part of the client
// that knows gRPC.
namespace tensorops::client_internal {

struct Method {
  // Such as "/tensorops.v1.OpService/Bucketize".
  const char* path;
  Effect effect;
};

struct Request {
  Method method;
  wire::MessageWriter message;
  // For a call made of several RPCs, which share its deadline and its Cancel. Takes this request's
  // reply, and returns the next request, a failure that ends the call, or nothing if the reply is
  // final.
  std::function<absl::StatusOr<std::optional<Request>>(const Reply&)> follow_up = {};
  // Shared memory in which the reply may have tensors.
  std::shared_ptr<const RegionLoan> loan = {};
};

inline Request MakeRequest(Method method, const google::protobuf::MessageLite& fields) {
  return {method, wire::MessageWriter(fields)};
}

// A streaming call. Each step blocks for at most the route's timeout. Once the call has ended,
// every step gives its status again. Destroying the stream cancels the call.
class Stream {
 public:
  virtual ~Stream() = default;

  virtual absl::Status Write(wire::MessageWriter message) = 0;
  // Also tells the server that no message follows. Read and End report whether it arrived.
  virtual absl::Status WriteLast(wire::MessageWriter message) = 0;
  // Gives nothing if the call has ended successfully, with no more messages.
  virtual absl::StatusOr<std::optional<Reply>> Next() = 0;
  // As Next, but parses the message, and gives false for nothing.
  absl::StatusOr<bool> Read(google::protobuf::MessageLite& message);
  // Waits for the call's status, and drops any messages that come before it.
  virtual absl::Status End() = 0;
};

// For the parts of the project that make calls of their own on a Client's connections.
class Routes {
 public:
  // `options` must have been checked.
  static Route Open(const ClientOptions& options);
  static const Route& Of(const Client& client) { return client.route_; }
  static Client ClientOn(Route route) { return Client(std::move(route)); }
};

// How often a thread that blocks in a call asks Route::is_interrupted.
constexpr absl::Duration kInterruptInterval = absl::Milliseconds(50);

inline bool IsInterrupted(const Route& route) {
  return route.is_interrupted && route.is_interrupted();
}

// `options` must have been checked.
std::shared_ptr<Transport> Connect(const ClientOptions& options);

// For a call on `route` that starts now.
RetrySchedule ScheduleRetries(const Route& route, Effect effect);

// Runs the call to its end on the calling thread, which saves two thread switches. The thread stays
// awake for the first `busy_wait` of it, which saves the time that a processor takes to wake.
std::shared_ptr<PendingCall> RunCall(const Route& route, Request request,
                                     absl::Duration busy_wait = {});
std::shared_ptr<PendingCall> StartCall(const Route& route, Request request);
// Ends, on this thread, those of StartCall's calls whose replies have come. It never waits. The
// transport's own thread then rests for some milliseconds, or until StopPollingCalls, which saves
// each reply two thread switches.
void PollCalls(Transport& transport);
void StopPollingCalls(Transport& transport);
// Returns a call that has ended with `failure`, without having been sent.
std::shared_ptr<PendingCall> FailedCall(absl::Status failure);
// Runs `work` on a new thread. Its result is the reply, and its argument tells it of a Cancel.
std::shared_ptr<PendingCall> StartOnThread(
    std::function<absl::StatusOr<wire::MessageWriter>(const Cancellation&)> work);
absl::StatusOr<std::unique_ptr<Stream>> OpenStream(const Route& route, Method method);

}  // namespace tensorops::client_internal
