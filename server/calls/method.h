#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/config/needs.h"
#include "wire/message_writer.h"

namespace tensorops::server {

class Call;

// What a handler wants done next.
struct Turn {
  enum class Then {
    kFinish,
    // OnRequest with the next message, or else OnRequestsEnded.
    kRead,
    // OnContinue, as soon as the client has room and other calls have had their turn.
    kContinue,
    // OnContinue, after a tenth of a second.
    kPause,
  };

  // Sent first.
  std::optional<wire::MessageWriter> reply;
  Then then;
};

// One call of a method, as a series of turns that starts with a read. A failure ends the call.
// It knows nothing of gRPC, threads, access or metrics, and its turns never overlap.
class Handler {
 public:
  virtual ~Handler() = default;
  virtual absl::StatusOr<Turn> OnRequest(Call& call) = 0;
  virtual absl::StatusOr<Turn> OnContinue(Call&) {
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
  // Whether a call can take several turns, and so last.
  bool stepped = false;

  std::string path() const { return "/" + service + "/" + name; }
};

using Methods = std::vector<Method>;

}  // namespace tensorops::server
