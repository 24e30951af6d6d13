#include "server/http/http_session.h"

#include <absl/strings/match.h>
#include <netdb.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <poll.h>

#include <array>
#include <utility>

namespace tensorops::server {
namespace {

// For a request's head once it has begun, and for each kBodyStep of its body.
constexpr std::chrono::seconds kArrivalTimeout(5);
constexpr size_t kBodyStep = 16 * kKiB;
constexpr std::chrono::seconds kFirstRequestTimeout(10);
// Longer than the minute that balancers usually keep a connection, so that they close it first.
constexpr std::chrono::seconds kIdleTimeout(120);
// A client may be about to use a connection that has been quiet for less.
constexpr std::chrono::milliseconds kIdleWhenClosing(200);
// So much of a body is outside the quota, and so arrives whatever large ones hold. The call's slot
// bounds it. It is also what is read of a refused request, to keep its connection.
constexpr size_t kSmallBody = 256 * kKiB;
// Anyone may send a request that takes no body.
constexpr size_t kMostNeedlessBody = 4 * kKiB;

// As gRPC would name it.
std::string PeerOf(int socket) {
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  auto* const name = reinterpret_cast<sockaddr*>(&address);
  getpeername(socket, name, &size);
  if (address.ss_family == AF_UNIX) return "unix:";
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  getnameinfo(name, size, host.data(), host.size(), port.data(), port.size(),
              NI_NUMERICHOST | NI_NUMERICSERV);
  return address.ss_family == AF_INET ? fmt::format("ipv4:{}:{}", host.data(), port.data())
                                      : fmt::format("ipv6:%5B{}%5D:{}", host.data(), port.data());
}

// In PEM, as gRPC gives it, so that one certificate is one credential. Empty if there is none.
std::string CertificateOf(const SSL* tls) {
  const X509* const certificate = tls == nullptr ? nullptr : SSL_get0_peer_certificate(tls);
  if (certificate == nullptr) return "";
  const std::unique_ptr<BIO, decltype(&BIO_free)> text(BIO_new(BIO_s_mem()), BIO_free);
  PEM_write_bio_X509(text.get(), certificate);
  char* bytes = nullptr;
  const auto size = static_cast<size_t>(BIO_get_mem_data(text.get(), &bytes));
  return {bytes, size};
}

bool HasHungUp(int socket) {
  pollfd probe = {.fd = socket, .events = POLLRDHUP, .revents = 0};
  return poll(&probe, 1, 0) > 0;
}

}  // namespace

HttpSession::HttpSession(HttpContext& context, http::EventLoop& loop, int socket,
                         std::function<void(HttpSession&)> on_end)
    : context_(context),
      loop_(loop),
      on_end_(std::move(on_end)),
      peer_(PeerOf(socket)),
      tls_(context.tls.NewSession()),
      connection_(http::Connection::Adopt(loop, socket, tls_)) {}

void HttpSession::Enter(Phase phase) {
  phase_ = phase;
  since_ = Clock::now();
}

void HttpSession::AwaitRequest() {
  Enter(Phase::kHead);
  head_has_begun_ = false;
  connection_->ReadHead([this](const absl::Status& status) { OnHead(status); });
}

void HttpSession::OnHead(const absl::Status& status) {
  const bool is_idle = absl::IsCancelled(status) && !connection_->has_begun();
  if (absl::IsUnavailable(status) || is_idle) return Close();
  if (requests_++ == 0) certificate_ = CertificateOf(tls_);
  if (status.ok()) failure_ = absl::OkStatus();
  failure_.Update(status);
  exchange_.emplace(connection_->message());
  if (!failure_.ok()) {
    const int http_status = absl::IsInvalidArgument(failure_)     ? 400
                            : absl::IsResourceExhausted(failure_) ? 431
                                                                  : 408;
    return Respond(exchange_->Refuse(http_status, failure_), {});
  }
  Enter(Phase::kWorking);
  context_.arrivals.OnArrival(this, peer_, since_);
  CallHeaders headers{.path = exchange_->path(),
                      .peer = peer_,
                      .authorization = Header("authorization"),
                      .transport_is_quiet = !context_.arrivals.IsBusy(since_),
                      .translator = &*exchange_};
  call_.emplace(context_.executor, static_cast<Stream&>(*this), std::move(headers), since_).Start();
}

std::optional<std::string_view> HttpSession::Header(const char* name) const {
  return connection_->message().Header(name);
}

// The call begins with this, on the loop's thread.
void HttpSession::Read(Completion& done) {
  const auto then = [&done] { done.OnComplete(true); };
  const size_t limit = exchange_->takes_body()
                           ? context_.executor.backend().config.max_message_bytes
                           : kMostNeedlessBody;
  if (exchange_->refusal().ok()) failure_ = CheckArrival(limit);
  if (!exchange_->refusal().ok() || !failure_.ok()) return loop_.Post(then);
  if (!absl::EqualsIgnoreCase(Header("expect").value_or(""), "100-continue")) {
    return ReadBody(limit, then);
  }
  Enter(Phase::kBody);
  connection_->Write({{"HTTP/1.1 100 Continue\r\n\r\n", nullptr}},
                     [this, limit, then](const absl::Status& status) {
                       failure_.Update(status);
                       failure_.ok() ? ReadBody(limit, then) : then();
                     });
}

void HttpSession::ReadBody(size_t limit, std::function<void()> then) {
  Enter(Phase::kBody);
  body_bytes_then_ = 0;
  connection_->ReadBody(
      [this, limit] { return CheckArrival(limit); },
      [this, then = std::move(then)](const absl::Status& status) {
        failure_.Update(absl::IsUnavailable(status) && ReasonOf(status) == Reason::kUnspecified
                            ? absl::CancelledError("the body is cut short")
                            : status);
        Enter(Phase::kWorking);
        then();
      });
}

absl::Status HttpSession::CheckArrival(size_t limit) {
  const http::Message& request = connection_->message();
  const size_t arrived = request.body.size();
  if (const size_t size = request.content_length.value_or(arrived); size > limit) {
    return Error(Reason::kTooLarge, "the body has {}{} bytes, but the limit is {}{}",
                 request.content_length ? "" : "over ", size, limit,
                 exchange_->takes_body() ? " (--max-message-bytes); send smaller batches" : "");
  }
  if (arrived >= body_bytes_then_ + kBodyStep) {
    body_bytes_then_ = arrived;
    since_ = Clock::now();
  }
  if (arrived <= kSmallBody || arriving_.TryGrow(arrived - arriving_.size())) {
    return absl::OkStatus();
  }
  return Error(Reason::kOverloaded,
               "the server is busy: bodies that are arriving hold {} bytes (--max-inflight-bytes)",
               context_.arriving_bytes.used());
}

absl::StatusOr<wire::ReceivedBytes> HttpSession::TakeMessage() {
  RETURN_IF_ERROR(exchange_->refusal());
  RETURN_IF_ERROR(failure_);
  arriving_.Resize(0);
  const auto body = std::make_shared<const std::string>(std::move(connection_->message().body));
  return wire::ReceivedBytes{{*body}, body->size(), body};
}

void HttpSession::Fail(Completion& done) {
  loop_.Post([&done] { done.OnComplete(false); });
}

void HttpSession::Finish(const absl::Status& status, std::optional<wire::MessageWriter> message) {
  loop_.Post([this, status, message = std::move(message)]() mutable {
    // The executor has no such method, but the exchange can say why.
    const absl::Status outcome = exchange_->path().empty() ? exchange_->refusal() : status;
    const http::Message& request = connection_->message();
    if (connection_->is_complete() || !failure_.ok() || Header("expect") ||
        request.content_length.value_or(SIZE_MAX) > kSmallBody) {
      return Respond(outcome, std::move(message));
    }
    ReadBody(kSmallBody, [this, outcome] { Respond(outcome, {}); });
  });
}

void HttpSession::Respond(const absl::Status& status, std::optional<wire::MessageWriter> body) {
  Enter(Phase::kReply);
  http::Message& request = connection_->message();
  std::string().swap(request.body);
  arriving_.Resize(0);
  const bool keeps_alive = failure_.ok() && connection_->is_complete() && request.keeps_alive &&
                           !context_.is_closing &&
                           since_ - opened_ < context_.executor.backend().config.max_connection_age;
  connection_->Write(exchange_->Respond(status, std::move(body), keeps_alive).Finish(),
                     [this, keeps_alive](const absl::Status& sent) {
                       if (call_) {
                         if (!sent.ok()) call_->OnCancelled();
                         call_->End();
                         call_.reset();
                         context_.arrivals.OnEnd(this);
                       }
                       if (!keeps_alive || !sent.ok() || !failure_.ok()) return Close();
                       AwaitRequest();
                     });
}

void HttpSession::Close() {
  // The listener makes this a lingering close, so that a client that is still sending gets the
  // reply.
  shutdown(connection_->socket(), SHUT_RDWR);
  on_end_(*this);
}

void HttpSession::Interrupt(const absl::Status& cause) {
  failure_.Update(cause);
  if (phase_ == Phase::kWorking) return call_->OnCancelled();
  connection_->Interrupt();
}

void HttpSession::Cancel() {
  loop_.Post([session = weak_from_this(), request = requests_.load()] {
    const std::shared_ptr<HttpSession> self = session.lock();
    if (self == nullptr || self->requests_ != request || !self->call_) return;
    self->Interrupt(absl::CancelledError(
        "the request came too slowly, for --stall-timeout or for a server that is busy"));
  });
}

void HttpSession::Abort() { Interrupt(Error(Reason::kOverloaded, "the server is stopping")); }

void HttpSession::Review(Clock::time_point now) {
  if (call_) call_->Review(now);
  if (phase_ == Phase::kHead && connection_->has_begun() && !std::exchange(head_has_begun_, true)) {
    since_ = now;
  }
  const Clock::duration waited = now - since_;
  if (phase_ == Phase::kHead && !head_has_begun_) {
    const Clock::duration allowed = context_.is_closing ? kIdleWhenClosing
                                    : requests_ == 0    ? kFirstRequestTimeout
                                                        : kIdleTimeout;
    if (waited > allowed) Interrupt(absl::CancelledError("the connection was idle"));
  } else if (phase_ == Phase::kWorking) {
    if (waited > ServedCall::kReviewInterval && HasHungUp(connection_->socket())) {
      Interrupt(absl::CancelledError("the client has gone"));
    }
  } else if (waited > kArrivalTimeout && (phase_ != Phase::kReply || !failure_.ok())) {
    Interrupt(Error(absl::StatusCode::kDeadlineExceeded,
                    "the request came too slowly: its head, and then each {} KiB of its body, need "
                    "to arrive within {} s",
                    kBodyStep / kKiB, kArrivalTimeout.count()));
  }
}

}  // namespace tensorops::server
