#include "server/transport/rpc_server.h"

#include <grpcpp/resource_quota.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <pthread.h>

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <list>
#include <thread>

#include "server/transport/listener.h"
#include "server/transport/poller_group.h"
#include "server/transport/rpc.h"
#include "wire/grpc_bridge.h"

namespace tensorops::server {
namespace {

using std::chrono::duration_cast;
using std::chrono::milliseconds;

constexpr int kStreamWindowBytes = kMiB;

// A thread that drives the calls of one completion queue.
class Poller {
 public:
  Poller(Executor& executor, PollerGroup& group, grpc::AsyncGenericService& service,
         std::unique_ptr<grpc::ServerCompletionQueue> queue)
      : executor_(executor), group_(group), service_(service), queue_(std::move(queue)) {}

  void Start() {
    thread_ = std::thread([this] {
      pthread_setname_np(pthread_self(), "rpc");
      Run();
    });
  }

  // The server must have been shut down, or never started.
  ~Poller() {
    if (thread_.joinable()) thread_.join();
    queue_->Shutdown();
    void* tag = nullptr;
    for (bool ok = false; queue_->Next(&tag, &ok);) {
    }
  }

  // Lets the thread end once its calls have. Until the server's shutdown has returned it must go on
  // polling, since that is what moves connections along.
  void Stop() {
    stopping_ = true;
    group_.Wake();
    wake_.Set(queue_.get(), std::chrono::system_clock::now(), nullptr);
  }

 private:
  using Clock = ServedCall::Clock;
  static constexpr milliseconds kReviewInterval = ServedCall::kReviewInterval;

  void PostAccepts() {
    for (int more = group_.AcceptsToPost(accepts_, Clock::now()); more > 0; --more) {
      ++accepts_;
      const auto rpc = rpcs_.emplace(rpcs_.end(), executor_, group_, *queue_);
      rpc->Accept(service_,
                  {.on_arrival = [this] { OnArrival(); }, .on_end = [this, rpc] { OnEnd(rpc); }});
    }
  }

  void OnArrival() {
    // While enough are left, the accept is replaced only after its call, which is then not delayed.
    if (--accepts_ < PollerGroup::kAccepts / 2) PostAccepts();
  }

  void OnEnd(std::list<Rpc>::iterator rpc) {
    rpcs_.erase(rpc);
    if (!stopping_) PostAccepts();
  }

  void Run() {
    Clock::time_point next_check = Clock::now();
    while (!stopping_ || !rpcs_.empty()) {
      if (accepts_ == 0 && !stopping_) PostAccepts();
      // Accepts that a shutdown has ended still count, so a poller that had any goes on polling.
      if (accepts_ == 0 && rpcs_.empty()) {
        group_.Sleep();
        continue;
      }
      void* tag = nullptr;
      bool ok = false;
      const auto event =
          queue_->AsyncNext(&tag, &ok, std::chrono::system_clock::now() + kReviewInterval);
      if (event == grpc::CompletionQueue::GOT_EVENT && tag != nullptr) {
        static_cast<Completion*>(tag)->OnComplete(ok);
      }
      if (const Clock::time_point now = Clock::now(); now >= next_check) {
        for (Rpc& rpc : rpcs_) rpc.Review(now);
        next_check = now + kReviewInterval;
      }
    }
  }

  Executor& executor_;
  PollerGroup& group_;
  grpc::AsyncGenericService& service_;
  const std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  // The calls in flight, and the posted accepts. For the poller's thread alone.
  std::list<Rpc> rpcs_;
  // How many of `rpcs_` wait for a call.
  int accepts_ = 0;
  std::atomic<bool> stopping_ = false;
  grpc::Alarm wake_;
  std::thread thread_;
};

void LimitMemory(const Config& config, grpc::ServerBuilder& builder) {
  // A request somewhat over our limit still reaches us, and is told which limit that is.
  builder.SetMaxReceiveMessageSize(
      static_cast<int>(std::min<size_t>(INT_MAX, 2 * config.max_message_bytes)));
  // gRPC buffers a whole message before it checks the size. Only a quota bounds that, and a
  // compressed message would get past the quota.
  builder.SetResourceQuota(grpc::ResourceQuota().Resize(
      std::max(config.max_inflight_bytes, 2 * config.max_message_bytes + 32 * kMiB)));
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
}

void ConfigureConnections(const Config& config, grpc::ServerBuilder& builder) {
  // A connection that says nothing holds a descriptor until this timeout.
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, 10'000);
  builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
  // gRPC's own choice is to read 16 MiB or more ahead of a stream. An import's backlog then holds
  // up every other call for milliseconds at a time, while the poller copies it to fresh memory.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, kStreamWindowBytes);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_FRAME_SIZE, kStreamWindowBytes);
  // Clients find new replicas when they reconnect. Calls in flight are left to finish.
  builder.AddChannelArgument(
      GRPC_ARG_MAX_CONNECTION_AGE_MS,
      static_cast<int>(duration_cast<milliseconds>(config.max_connection_age).count()));
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 20'000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 5'000);
}

class GrpcServer final : public RpcServer {
 public:
  explicit GrpcServer(const Config& config) : config_(config) {}

  ~GrpcServer() override {
    if (server_ == nullptr) return;
    listener_->Stop();
    const auto timeout = duration_cast<milliseconds>(config_.drain_timeout);
    const auto deadline = std::chrono::steady_clock::now() + timeout;
    server_->Shutdown(std::chrono::system_clock::now() + timeout);
    listener_->AwaitClosed(deadline);
    for (Poller& poller : pollers_) poller.Stop();
  }

  absl::Status Listen(Executor& executor, const Tls& tls) {
    using Experimental = grpc::ServerBuilder::experimental_type;
    ASSIGN_OR_RETURN(listener_,
                     Listener::Bind(config_.listen, executor.backend().refused_connections));
    grpc::ServerBuilder builder;
    acceptor_ = builder.experimental().AddExternalConnectionAcceptor(
        Experimental::ExternalConnectionType::FROM_FD, tls.MakeCredentials());
    builder.RegisterAsyncGenericService(&service_);
    LimitMemory(config_, builder);
    ConfigureConnections(config_, builder);
    for (size_t i = 0; i < config_.threads; ++i) {
      pollers_.emplace_back(executor, poller_group_, service_, builder.AddCompletionQueue());
    }
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) return absl::InternalError("gRPC's server did not start");
    for (Poller& poller : pollers_) poller.Start();
    listener_->Start([this](int listening, int connection) {
      grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters parameters;
      parameters.listener_fd = listening;
      parameters.fd = connection;
      acceptor_->HandleNewConnection(&parameters);
    });
    return absl::OkStatus();
  }

  const std::string& address() const override { return listener_->address(); }

 private:
  const Config& config_;
  // With gRPC's default way of polling, any one thread serves every socket.
  PollerGroup poller_group_{/*may_sleep=*/std::getenv("GRPC_POLL_STRATEGY") == nullptr};
  std::unique_ptr<Listener> listener_;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> acceptor_;
  grpc::AsyncGenericService service_;
  std::unique_ptr<grpc::Server> server_;
  std::list<Poller> pollers_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(Executor& executor, const Tls& tls) {
  wire::KeepGrpcRunning();
  auto server = std::make_unique<GrpcServer>(executor.backend().config);
  RETURN_IF_ERROR(server->Listen(executor, tls));
  return server;
}

}  // namespace tensorops::server
