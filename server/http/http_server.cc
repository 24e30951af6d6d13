#include "server/http/http_server.h"

#include <deque>
#include <thread>
#include <unordered_map>

#include "server/http/http_session.h"
#include "server/transport/listener.h"

namespace tensorops::server {
namespace {

// A thread, and the connections that it drives.
class HttpThread {
 public:
  explicit HttpThread(HttpContext& context) : context_(context) {}

  // These three are thread-safe.
  size_t connections() const { return connections_; }
  void AbortAll() { aborts_ = true; }
  void Adopt(int socket) {
    ++connections_;
    loop_.Post([this, socket] {
      const auto session = std::make_shared<HttpSession>(
          context_, loop_, socket, [this](HttpSession& ended) { Drop(ended); });
      sessions_.emplace(session.get(), session);
      session->Start();
    });
  }

 private:
  // Its own code is still running, so it is destroyed a little later.
  void Drop(HttpSession& session) {
    loop_.Post([this, ended = std::move(sessions_.extract(&session).mapped())]() mutable {
      ended.reset();
      --connections_;
    });
  }

  void Review() {
    const HttpSession::Clock::time_point now = HttpSession::Clock::now();
    for (const auto& [address, session] : sessions_)
      aborts_ ? session->Abort() : session->Review(now);
  }

  HttpContext& context_;
  std::unordered_map<HttpSession*, std::shared_ptr<HttpSession>> sessions_;
  std::atomic<size_t> connections_ = 0;
  std::atomic<bool> aborts_ = false;
  // Last, so that its thread ends first.
  http::EventLoop loop_{"http", ServedCall::kReviewInterval, [this] { Review(); }};
};

class ThreadedHttpServer final : public HttpServer {
 public:
  ThreadedHttpServer(Executor& executor, const Tls& tls, std::unique_ptr<Listener> listener)
      : config_(executor.backend().config),
        context_{executor, tls,
                 Quota(std::max(config_.max_inflight_bytes, config_.max_message_bytes))},
        listener_(std::move(listener)) {
    for (size_t i = 0; i < config_.threads; ++i) threads_.emplace_back(context_);
    listener_->Start([this](int, int connection) {
      std::ranges::min_element(threads_, {}, &HttpThread::connections)->Adopt(connection);
    });
  }

  ~ThreadedHttpServer() override {
    BeginClosing();
    while (std::ranges::any_of(threads_, &HttpThread::connections)) {
      if (HttpSession::Clock::now() >= deadline_)
        std::ranges::for_each(threads_, &HttpThread::AbortAll);
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
    listener_->AwaitClosed(deadline_);
  }

  void BeginClosing() override {
    if (context_.is_closing.exchange(true)) return;
    deadline_ = HttpSession::Clock::now() +
                std::chrono::duration_cast<std::chrono::milliseconds>(config_.drain_timeout);
    listener_->Stop();
  }

  const std::string& address() const override { return listener_->address(); }

 private:
  const Config& config_;
  HttpContext context_;
  const std::unique_ptr<Listener> listener_;
  std::deque<HttpThread> threads_;
  HttpSession::Clock::time_point deadline_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(Executor& executor, const Tls& tls) {
  Backend& backend = executor.backend();
  ASSIGN_OR_RETURN(
      std::unique_ptr<Listener> listener,
      Listener::Bind(backend.config.http_listen, backend.refused_connections, "--http-listen"));
  return std::make_unique<ThreadedHttpServer>(executor, tls, std::move(listener));
}

}  // namespace tensorops::server
