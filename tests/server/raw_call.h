#pragma once

#include <absl/status/statusor.h>

#include <chrono>
#include <map>
#include <memory>
#include <optional>
#include <string>

namespace tensorops {

struct RawOptions {
  std::map<std::string, std::string> metadata = {};
  std::chrono::milliseconds timeout = std::chrono::seconds(60);
  bool gzip = false;
  // Such calls use one connection, for as long as any of them lasts.
  bool shared_connection = false;
  // Keeps gRPC from widening its window, and so from taking in replies that no one reads.
  bool fixed_window = false;
};

// A call in whatever bytes and order a test likes, by default on a connection of its own. It shares
// no code with the client library. `method` is "Service/Method", with the package unless it is
// ours.
class RawCall {
 public:
  RawCall(const std::string& address, const std::string& method, const RawOptions& options = {});
  ~RawCall();

  bool SendBytes(const std::string& bytes);
  // A request in protobuf's text format.
  bool Send(const std::string& text);
  // The next reply in text format, on one line.
  std::optional<std::string> Receive();
  // Waits for the server to end the call. The status has the reason from the trailer.
  absl::Status AwaitStatus();
  // Tells the server that no more requests follow.
  void EndRequests();
  void Cancel();

 private:
  struct State;
  const std::unique_ptr<State> state_;
};

absl::StatusOr<std::string> CallWithBytes(const std::string& address, const std::string& method,
                                          const std::string& bytes, const RawOptions& options = {});
absl::StatusOr<std::string> CallWithText(const std::string& address, const std::string& method,
                                         const std::string& text, const RawOptions& options = {});

}  // namespace tensorops
