#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/runtime/work.h"
#include "server/config/needs.h"
#include "wire/message_writer.h"

namespace tensorops::server {

class Call;

// What a handler wants done next.
struct Action {
  enum class Then {
    kFinish,
    // OnRequest with the next message, or else OnRequestsEnded.
    kRead,
    // OnContinue, once the client has taken the reply and the tasks queued before it have run.
    kContinue,
    // OnContinue, after a tenth of a second.
    kPause,
  };

  // Sent first.
  std::optional<wire::MessageWriter> reply;
  Then then;
};

// One call of a method, which starts with a read. A failure ends the call. It knows nothing of
// transports, threads, access or metrics, and no two of its functions run at once.
class Handler {
 public:
  virtual ~Handler() = default;
  // For a method of Cost::kDeclared: what OnRequest will take for the message that has arrived.
  // It runs on the transport's thread, so it never waits, and gives Work::Unknown() rather than
  // spend more than `limit` nanoseconds itself. What it parses and opens stays in the call.
  virtual absl::StatusOr<Work> DeclareWork(Call&, double /*limit*/) { return Work::Unknown(); }
  virtual absl::StatusOr<Action> OnRequest(Call& call) = 0;
  virtual absl::StatusOr<Action> OnContinue(Call&) {
    return absl::InternalError("the handler has nothing to continue");
  }
  // The call's status, if the client stops sending while the handler wants a message.
  virtual absl::Status OnRequestsEnded() {
    return absl::InvalidArgumentError("the call ended without a request");
  }
};

struct Method {
  // With its package.
  std::string service;
  std::string name;
  Needs needs;
  std::function<std::unique_ptr<Handler>()> new_handler;
  // Whether a call can have several messages, and so last.
  bool streaming = false;

  std::string path() const { return "/" + service + "/" + name; }
};

using Methods = std::vector<Method>;

}  // namespace tensorops::server
