#pragma once

#include <absl/container/flat_hash_map.h>

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/cpp/transport.h"
#include "client/native/messages.h"

// The C++ client's calls, for any method. _native.pyi documents them. Each needs the GIL, and
// releases it to wait.
namespace tensorops::native {

// Never destroyed, so calls may refer to it.
struct Method {
  client_internal::Method ForClient() const {
    return {path.c_str(),
            writes ? client_internal::Effect::kWrite : client_internal::Effect::kRead};
  }

  std::string path;
  bool writes;
  Layout response;
};

// In seconds, and infinite for no limit.
struct TimeLimits {
  double each_step;
  double whole;
};

class Stream {
 public:
  Stream(const Method& method, client_internal::Route route);
  Stream(Stream&&) = default;
  ~Stream() { Cancel(); }

  void OpenUpload(nb::handle first);
  void Write(nb::handle parts);
  nb::object Finish(nb::handle last);
  nb::object OpenDownload(nb::handle request);
  nb::object Read();
  void Cancel();

 private:
  struct State {
    client_internal::Route route;
    std::shared_ptr<std::atomic<bool>> cancelled = std::make_shared<std::atomic<bool>>(false);
    std::unique_ptr<client_internal::Stream> stream = {};
    bool is_in_step = false;
  };

  // Runs `step` without the GIL, and gives the reply that it reads, or None.
  nb::object Step(absl::FunctionRef<absl::StatusOr<std::optional<client_internal::Reply>>()> step);

  const Method* method_;
  ProcessOwned<State> state_;
};

class Connection {
 public:
  // `options` must have been checked.
  explicit Connection(const ClientOptions& options);

  nb::tuple Call(const Method& method, nb::handle parts, TimeLimits limits);

  int ended_descriptor() const;
  uint64_t Start(const Method& method, nb::handle parts, TimeLimits limits);
  bool Poll(uint64_t call);
  std::vector<uint64_t> TakeEnded();
  nb::tuple TakeReply(uint64_t call);
  void Forget(uint64_t call);

  Stream MakeStream(const Method& method, TimeLimits limits) const;
  void RunCommand(const std::vector<std::string>& arguments, nb::handle log,
                  nb::handle is_cancelled, TimeLimits limits) const;

  std::string TakeShortage() const;
  void Close();

 private:
  class Ended;
  struct Outcome {
    absl::StatusOr<SplitReply> reply;
    absl::Time time;
    // Set after the others, and before the call is among those that have ended.
    std::atomic<bool> is_known = false;
  };
  struct Started {
    const Method* method;
    std::shared_ptr<client_internal::PendingCall> call;
    absl::Time time;
    std::shared_ptr<Outcome> outcome;
  };
  struct State {
    // Its transport is null once the connection is closed.
    client_internal::Route route;
    std::shared_ptr<std::atomic<bool>> closed;
    std::shared_ptr<Ended> ended;
    absl::flat_hash_map<uint64_t, Started> started = {};
    uint64_t last_call = 0;
    int blocked_callers = 0;
    bool last_call_was_short = false;
  };

  client_internal::Route RouteWithin(TimeLimits limits) const;

  ProcessOwned<State> state_;
};

}  // namespace tensorops::native
