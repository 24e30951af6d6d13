#pragma once

#include <absl/status/statusor.h>

#include <chrono>
#include <optional>
#include <string>
#include <string_view>

#include "core/runtime/cancellation.h"
#include "server/calls/translator.h"
#include "wire/message_writer.h"
#include "wire/received_bytes.h"

// All that a transport provides: it moves one call's messages, and decides nothing.
namespace tensorops::server {

class Completion {
 public:
  virtual void OnComplete(bool ok) = 0;

 protected:
  ~Completion() = default;
};

// What is known of a call from its headers. The views must last as long as the call.
struct CallHeaders {
  // As Method::path() gives it.
  std::string_view path;
  // Names the connection, such as "ipv4:127.0.0.1:50000" or "unix:".
  std::string peer;
  // The values of the headers "authorization" and "tensorops-encoding".
  std::optional<std::string_view> authorization = {};
  std::optional<std::string_view> encoding = {};
  // Whether the header "tensorops-shared-store" is present.
  bool needs_shared_store = false;
  Cancellation::Clock::time_point deadline = Cancellation::Clock::time_point::max();
  // Whether calls are arriving one at a time, so that this thread can be spared for a few
  // milliseconds.
  bool transport_is_quiet = false;
  // Null if the messages are protobuf's.
  Translator* translator = nullptr;
};

// Any thread may begin an operation, and only one is in flight at a time. It completes later, on
// the transport's thread for this call.
class Stream {
 public:
  // Completes with false if the client has sent its last message, or has gone.
  virtual void Read(Completion& done) = 0;
  // The message of a Read that succeeded.
  virtual absl::StatusOr<wire::ReceivedBytes> TakeMessage() = 0;
  // Completes once the transport no longer needs the message, with false if the client has gone.
  virtual void Write(wire::MessageWriter message, Completion& done) = 0;
  virtual void Sleep(std::chrono::milliseconds length, Completion& done) = 0;
  // The last operation. Once it is complete, the transport calls ServedCall::End.
  virtual void Finish(const absl::Status& status, std::optional<wire::MessageWriter> message) = 0;

  // Makes the operation in flight, and all later ones, complete soon. Thread-safe.
  virtual void Cancel() = 0;
  // The one that the client has proved to be its own, or else empty.
  virtual std::string ClientCertificate() const = 0;
  // For the headers that few calls need. `name` is in lower case.
  virtual std::optional<std::string_view> Header(const char* name) const = 0;

 protected:
  ~Stream() = default;
};

}  // namespace tensorops::server
