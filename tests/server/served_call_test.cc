// The executor behind a transport that is not gRPC, and that has no rules of its own.
#include "server/executor/served_call.h"

#include <gmock/gmock.h>
#include <spdlog/spdlog.h>

#include <future>

#include "core/maps/local/local_store.h"
#include "server/services/services.h"
#include "tensorops/v1/ops.pb.h"
#include "tests/support/matchers.h"
#include "tests/support/temp_dir.h"

namespace tensorops::server {
namespace {

using ::testing::HasSubstr;

constexpr char kBucketizePath[] = "/tensorops.v1.OpService/Bucketize";

// One unary call, whose request arrives when the test says so.
class ManualStream final : private Stream {
 public:
  ManualStream(Executor& executor, CallHeaders headers)
      : call_(executor, *this, std::move(headers), ServedCall::Clock::now()) {
    call_.Start();
  }

  ServedCall& call() { return call_; }
  bool wants_request() const { return reader_ != nullptr; }

  void Send(const google::protobuf::Message& request) {
    request_ = request.SerializeAsString();
    std::exchange(reader_, nullptr)->OnComplete(true);
  }
  void HangUp() {
    call_.OnCancelled();
    std::exchange(reader_, nullptr)->OnComplete(false);
  }
  absl::Status AwaitEnd() {
    absl::Status status = finished_.get_future().get();
    call_.End();
    return status;
  }

  std::string reply;
  std::thread::id finishing_thread;
  bool cancelled = false;

 private:
  void Read(Completion& done) override { reader_ = &done; }
  absl::StatusOr<wire::ReceivedBytes> TakeMessage() override {
    return wire::ReceivedBytes{{request_}, request_.size()};
  }
  void Write(wire::MessageWriter, Completion&) override { FAIL() << "the call is unary"; }
  void Sleep(std::chrono::milliseconds, Completion&) override { FAIL() << "the call is unary"; }
  void Finish(const absl::Status& status, std::optional<wire::MessageWriter> message) override {
    if (message) reply = std::move(*message).Flatten();
    finishing_thread = std::this_thread::get_id();
    finished_.set_value(status);
  }
  void Cancel() override { cancelled = true; }
  std::string ClientCertificate() const override { return {}; }
  std::optional<std::string_view> Header(const char*) const override { return {}; }

  std::string request_;
  Completion* reader_ = nullptr;
  std::promise<absl::Status> finished_;
  ServedCall call_;
};

class OtherTransport : public testing::Test {
 protected:
  OtherTransport() {
    spdlog::set_level(spdlog::level::off);
    backend_.SetStore(Must(OpenLocalStore({.max_bytes = kMiB, .max_maps = 1})));
  }

  static CallHeaders Headers() {
    return {.path = kBucketizePath, .peer = "test", .authorization = "Bearer 0123456789abcdef"};
  }

  // A request of a few bytes, whatever the size: its one value fills the shape.
  static v1::BucketizeRequest Filled(int64_t size) {
    v1::BucketizeRequest request;
    request.mutable_input()->set_dtype(v1::DT_FLOAT);
    request.mutable_input()->mutable_tensor_shape()->add_dim()->set_size(size);
    request.mutable_input()->add_float_val(2);
    request.add_boundaries(1);
    return request;
  }

  TempDir directory_;
  Backend backend_{[this] {
    Config config;
    config.threads = 2;
    config.max_inflight_calls = 1;
    config.tokens = directory_ / "tokens";
    WriteFile(config.tokens, "read-only 0123456789abcdef\n");
    return config;
  }()};
  std::unique_ptr<AccessControl> access_ = Must(AccessControl::Create(backend_.config));
  Metrics metrics_{backend_};
  Executor executor_{backend_, AllMethods(), *access_, metrics_};
};

TEST_F(OtherTransport, TheWorkAndNotTheRequestsSizeChoosesTheThread) {
  for (const int64_t size : {100, 4'000'000}) {
    ManualStream stream(executor_, Headers());
    stream.Send(Filled(size));
    ASSERT_OK(stream.AwaitEnd());
    EXPECT_EQ(stream.finishing_thread == std::this_thread::get_id(), size == 100);
    v1::BucketizeResponse response;
    ASSERT_TRUE(response.ParseFromString(stream.reply));
    EXPECT_EQ(response.output().tensor_content().size(), 4 * static_cast<size_t>(size));
  }
  EXPECT_THAT(metrics_.Render(), HasSubstr(R"(calls_total{method="Bucketize",status="OK"} 2)"));
}

TEST_F(OtherTransport, AccessAndLimitsApplyBeforeTheRequestIsRead) {
  CallHeaders anonymous = Headers();
  anonymous.authorization.reset();
  ManualStream refused(executor_, anonymous);
  EXPECT_FALSE(refused.wants_request());
  EXPECT_EQ(refused.AwaitEnd().code(), absl::StatusCode::kUnauthenticated);

  ManualStream first(executor_, Headers());
  ManualStream second(executor_, Headers());
  EXPECT_FALSE(second.wants_request());
  EXPECT_THAT(second.AwaitEnd(), Fails(Reason::kOverloaded, "--max-inflight-calls"));
  first.Send(Filled(1));
  EXPECT_OK(first.AwaitEnd());
}

TEST_F(OtherTransport, DeadlinesAndStallsEndACall) {
  {
    CallHeaders late = Headers();
    late.deadline = Cancellation::Clock::now();
    ManualStream stream(executor_, late);
    stream.Send(Filled(1));
    EXPECT_EQ(stream.AwaitEnd().code(), absl::StatusCode::kDeadlineExceeded);
  }
  ManualStream silent(executor_, Headers());
  silent.call().Review(ServedCall::Clock::now() + std::chrono::hours(1));
  EXPECT_TRUE(silent.cancelled);
  silent.HangUp();
  EXPECT_FALSE(silent.AwaitEnd().ok());
  EXPECT_THAT(metrics_.Render(), HasSubstr(R"(method="Bucketize",status="CANCELLED"} 1)"));
}

}  // namespace
}  // namespace tensorops::server
