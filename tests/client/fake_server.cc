#include "tests/client/fake_server.h"

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <atomic>
#include <stdexcept>
#include <thread>

#include "core/base/status.h"
#include "wire/grpc_bridge.h"

namespace tensorops {
namespace {

class Call final : public FakeCall {
 public:
  explicit Call(grpc::ServerCompletionQueue& queue) : queue_(queue) {}

  // False once the server is shutting down.
  bool Accept(grpc::AsyncGenericService& service) {
    context_.AsyncNotifyWhenDone(&done_);
    service.RequestCall(&context_, &stream_, &queue_, &queue_, this);
    return Await();
  }

  std::string Metadata(const std::string& key) const override {
    const auto found = context_.client_metadata().find(key);
    if (found == context_.client_metadata().end()) return "";
    return {found->second.data(), found->second.size()};
  }

  std::optional<std::string> Read() override {
    grpc::ByteBuffer buffer;
    stream_.Read(&buffer, this);
    grpc::Slice slice;
    if (!Await() || !buffer.DumpToSingleSlice(&slice).ok()) return std::nullopt;
    return std::string(slice.begin(), slice.end());
  }

  void Write(const std::string& message) override {
    const grpc::Slice slice(message);
    stream_.Write(grpc::ByteBuffer(&slice, 1), this);
    Await();
  }

  void WaitUntilClientGivesUp() override { WaitUntilDone(); }

  void Finish(const absl::Status& status) {
    context_.AddTrailingMetadata(wire::kReasonMetadata, std::string(ReasonName(ReasonOf(status))));
    stream_.Finish({static_cast<grpc::StatusCode>(status.code()), std::string(status.message())},
                   this);
    Await();
    WaitUntilDone();
  }

 private:
  void WaitUntilDone() {
    void* tag = nullptr;
    bool ok = false;
    if (!done_) done_ = queue_.Next(&tag, &ok);
  }

  bool Await() {
    void* tag = nullptr;
    bool ok = false;
    while (queue_.Next(&tag, &ok) && tag == &done_) done_ = true;
    return ok;
  }

  grpc::ServerCompletionQueue& queue_;
  grpc::GenericServerContext context_;
  grpc::GenericServerAsyncReaderWriter stream_{&context_};
  bool done_ = false;
};

}  // namespace

struct FakeServer::State {
  grpc::AsyncGenericService service;
  std::unique_ptr<grpc::ServerCompletionQueue> queue;
  std::unique_ptr<grpc::Server> server;
  std::string address;
  std::atomic<int> calls = 0;
  std::thread thread;
};

FakeServer::FakeServer(Handler handler, const std::string& listen)
    : state_(std::make_unique<State>()) {
  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort(listen, grpc::InsecureServerCredentials(), &port);
  builder.RegisterAsyncGenericService(&state_->service);
  state_->queue = builder.AddCompletionQueue();
  state_->server = builder.BuildAndStart();
  if (!state_->server) throw std::runtime_error("cannot listen on " + listen);
  state_->address = listen.starts_with("unix:") ? listen : fmt::format("127.0.0.1:{}", port);
  state_->thread = std::thread([state = state_.get(), handler = std::move(handler)] {
    while (true) {
      Call call(*state->queue);
      if (!call.Accept(state->service)) return;
      ++state->calls;
      call.Finish(handler(call));
    }
  });
}

FakeServer::~FakeServer() {
  state_->server->Shutdown(std::chrono::system_clock::now());
  state_->thread.join();
  state_->queue->Shutdown();
  void* tag = nullptr;
  bool ok = false;
  while (state_->queue->Next(&tag, &ok)) {
  }
  state_->server.reset();
}

const std::string& FakeServer::address() const { return state_->address; }
int FakeServer::calls() const { return state_->calls; }

}  // namespace tensorops
