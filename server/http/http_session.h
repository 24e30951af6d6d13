#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "core/runtime/quota.h"
#include "server/executor/served_call.h"
#include "server/services/http_api.h"
#include "server/transport/poller_group.h"
#include "server/transport/tls.h"
#include "wire/http/connection.h"

namespace tensorops::server {

// What the connections of one HTTP server share. Thread-safe.
struct HttpContext {
  Executor& executor;
  const Tls& tls;
  // The bytes of large bodies that are still arriving.
  Quota arriving_bytes;
  // Only to tell whether calls come one at a time.
  PollerGroup arrivals{/*may_sleep=*/true};
  std::atomic<bool> is_closing = false;
};

// One HTTP connection, each of whose requests in turn is a Stream. It is for its loop's thread.
class HttpSession final : public std::enable_shared_from_this<HttpSession>, private Stream {
 public:
  using Clock = ServedCall::Clock;

  // It takes over `socket`. `on_end` is the last event, and may destroy the session.
  HttpSession(HttpContext& context, http::EventLoop& loop, int socket,
              std::function<void(HttpSession&)> on_end);

  void Start() { AwaitRequest(); }
  // Ends what has waited too long, and once the server is closing, a connection that is idle.
  void Review(Clock::time_point now);
  // Ends the connection soon, whatever it is doing.
  void Abort();

 private:
  enum class Phase { kHead, kBody, kWorking, kReply };

  void Enter(Phase phase);
  void AwaitRequest();
  void OnHead(const absl::Status& status);
  void ReadBody(size_t limit, std::function<void()> then);
  absl::Status CheckArrival(size_t limit);
  void Interrupt(const absl::Status& cause);
  void Respond(const absl::Status& status, std::optional<wire::MessageWriter> body);
  void Close();

  void Read(Completion& done) override;
  absl::StatusOr<wire::ReceivedBytes> TakeMessage() override;
  // No method of the API streams.
  void Write(wire::MessageWriter, Completion& done) override { Fail(done); }
  void Sleep(std::chrono::milliseconds, Completion& done) override { Fail(done); }
  void Fail(Completion& done);
  void Finish(const absl::Status& status, std::optional<wire::MessageWriter> message) override;
  void Cancel() override;
  std::string ClientCertificate() const override { return certificate_; }
  std::optional<std::string_view> Header(const char* name) const override;

  HttpContext& context_;
  http::EventLoop& loop_;
  const std::function<void(HttpSession&)> on_end_;
  const std::string peer_;
  // Null without TLS. The connection owns it.
  SSL* const tls_;
  const std::shared_ptr<http::Connection> connection_;
  const Clock::time_point opened_ = Clock::now();
  std::string certificate_;
  // How many have begun.
  std::atomic<uint64_t> requests_ = 0;

  // The rest is about the present request.
  Phase phase_ = Phase::kHead;
  // When the phase began, or the body last grew enough.
  Clock::time_point since_;
  size_t body_bytes_then_ = 0;
  bool head_has_begun_ = false;
  // Why the request cannot be read, or its reply not be sent.
  absl::Status failure_;
  Reservation arriving_{context_.arriving_bytes};
  std::optional<HttpExchange> exchange_;
  std::optional<ServedCall> call_;
};

}  // namespace tensorops::server
