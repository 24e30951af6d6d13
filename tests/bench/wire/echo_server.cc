// The least that a gRPC server can do: it answers a Bucketize request with the same bytes,
// unparsed. It takes gRPC's shortest path, a registered unary method on completion queues, and has
// the real server's threads, allocator and tuning. It prints its address, and runs until it is
// killed.

#include <grpcpp/impl/service_type.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/support/async_unary_call.h>

#include <cstdio>
#include <thread>
#include <vector>

#include "core/runtime/machine.h"
#include "wire/grpc_bridge.h"

namespace tensorops::bench {
namespace {

// What gRPC's code generator writes for a raw asynchronous method.
class EchoService : public grpc::Service {
 public:
  EchoService() {
    AddMethod(new grpc::internal::RpcServiceMethod("/tensorops.v1.OpService/Bucketize",
                                                   grpc::internal::RpcMethod::NORMAL_RPC, nullptr));
    MarkMethodRaw(0);
  }
  using grpc::Service::RequestAsyncUnary;
};

// Owns itself from Await until its reply has been sent.
class Echo {
 public:
  static void Await(EchoService& service, grpc::ServerCompletionQueue& queue) {
    auto* const echo = new Echo;
    service.RequestAsyncUnary(0, &echo->context_, &echo->message_, &echo->writer_, &queue, &queue,
                              echo);
  }

  void Advance(bool ok, EchoService& service, grpc::ServerCompletionQueue& queue) {
    if (!ok || replied_) {
      delete this;
      return;
    }
    Await(service, queue);
    replied_ = true;
    writer_.Finish(message_, grpc::Status::OK, this);
  }

 private:
  grpc::ServerContext context_;
  grpc::ByteBuffer message_;
  grpc::ServerAsyncResponseWriter<grpc::ByteBuffer> writer_{&context_};
  bool replied_ = false;
};

void Poll(EchoService& service, grpc::ServerCompletionQueue& queue) {
  constexpr int kWaitingCalls = 16;
  for (int i = 0; i < kWaitingCalls; ++i) Echo::Await(service, queue);
  void* tag = nullptr;
  for (bool ok = false; queue.Next(&tag, &ok);)
    static_cast<Echo*>(tag)->Advance(ok, service, queue);
}

int Serve() {
  EchoService service;
  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
  builder.RegisterService(&service);
  std::vector<std::unique_ptr<grpc::ServerCompletionQueue>> queues(UsableCpus());
  for (auto& queue : queues) queue = builder.AddCompletionQueue();
  const std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (server == nullptr) return EXIT_FAILURE;

  std::vector<std::thread> threads;
  threads.reserve(queues.size());
  for (auto& queue : queues) threads.emplace_back(Poll, std::ref(service), std::ref(*queue));
  std::printf("grpc 127.0.0.1:%d\n", port);
  std::fflush(stdout);
  for (std::thread& thread : threads) thread.join();
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace tensorops::bench

int main() {
  tensorops::wire::TuneProcessForGrpc();
  return tensorops::bench::Serve();
}
