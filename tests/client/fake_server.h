#pragma once

#include <absl/status/status.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>

namespace tensorops {

// One call, as its handler sees it. Messages are serialized.
class FakeCall {
 public:
  virtual ~FakeCall() = default;
  // Empty if the call has no such metadata.
  virtual std::string Metadata(const std::string& key) const = 0;
  // Nothing once the client has finished or gone.
  virtual std::optional<std::string> Read() = 0;
  virtual void Write(const std::string& message) = 0;
  virtual void WaitUntilClientGivesUp() = 0;
};

// A gRPC server on loopback that misbehaves to order. It gives its calls, of whatever method, to
// the handler, one at a time.
class FakeServer {
 public:
  using Handler = std::function<absl::Status(FakeCall&)>;

  explicit FakeServer(Handler handler, const std::string& listen = "127.0.0.1:0");
  ~FakeServer();

  const std::string& address() const;
  // How many calls have begun.
  int calls() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tensorops
