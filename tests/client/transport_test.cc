// How the library behaves when servers refuse, stall, vanish or talk nonsense.

#include <absl/time/clock.h>
#include <grpc/grpc.h>

#include <atomic>
#include <cstdlib>
#include <future>
#include <latch>

#include "client/cpp/retry.h"
#include "client/cpp/throttle.h"
#include "tensorops/client.h"
#include "tensorops/v1/maps.pb.h"
#include "tests/client/fake_server.h"
#include "tests/support/matchers.h"
#include "tests/support/temp_dir.h"
#include "wire/map_messages.h"

namespace tensorops {
namespace {

using absl::StatusCode;

const MapSpec kSpec = {{DType::kInt64}, {DType::kFloat}};

absl::Status ReplySize(FakeCall& call) {
  v1::TensorMapSizeResponse response;
  response.set_size(7);
  call.Write(response.SerializeAsString());
  return absl::OkStatus();
}

absl::Status Stall(FakeCall& call) {
  call.WaitUntilClientGivesUp();
  return absl::OkStatus();
}

FakeServer::Handler FailFirst(int failures, const absl::Status& status) {
  return [=](FakeCall& call) mutable { return failures-- > 0 ? status : ReplySize(call); };
}

Client ClientOf(const FakeServer& server) {
  return Must(Client::Create({.addresses = {server.address()}}));
}

MapEntries Entries(size_t count) {
  return {Vec(std::vector<int64_t>(count)), Vec(std::vector<float>(count))};
}

TEST(ClientOptions, RefusesWhatCannotWork) {
  EXPECT_THAT(Client::Create({.addresses = {}}), IsInvalid("addresses is empty"));
  for (const char* address : {"", "host", "host:", ":1", "http://host:1", "a b:1", "unix:"}) {
    EXPECT_THAT(Client::Create({.addresses = {address}}), IsInvalid("HOST:PORT")) << address;
  }
  EXPECT_THAT(Client::Create({.token = "secret\n"}), IsInvalid("line breaks"));
  EXPECT_THAT(Client::Create({.tls = {{.private_key = "key"}}}), IsInvalid("together"));
  EXPECT_THAT(Client::Create({.tls = {{.root_certificates = "ca.pem"}}}), IsInvalid("PEM text"));
  EXPECT_THAT(Client::Create({.timeout = absl::ZeroDuration()}), IsInvalid("positive"));
  EXPECT_THAT(Client::Create({.max_attempts = 0}), IsInvalid("1 or more"));
}

// Creating a client connects to nothing.
TEST(ClientOptions, ATokenLeavesTheMachineOnlyWithTlsOrByChoice) {
  for (const char* address : {"127.0.0.1:1", "127.9.8.7:1", "LocalHost:1", "[::1]:1", "0.0.0.0:1",
                              "[::]:1", "[::ffff:127.0.0.1]:1", "unix:socket"}) {
    EXPECT_OK(Client::Create({.addresses = {address}, .token = "secret"})) << address;
  }
  for (const std::string address :
       {"192.0.2.1:1", "server.test:1", "[2001:db8::1]:1", "[::ffff:192.0.2.1]:1",
        "127.0.0.1.test:1", "localhost.test:1"}) {
    const std::vector<std::string> addresses = {"localhost:1", address};
    EXPECT_THAT(Client::Create({.addresses = addresses, .token = "secret"}),
                IsInvalid("the token would go to " + address + " unencrypted"));
    EXPECT_OK(Client::Create({.addresses = addresses}));
    EXPECT_OK(
        Client::Create({.addresses = addresses, .tls = ClientOptions::Tls(), .token = "secret"}));
    EXPECT_OK(Client::Create(
        {.addresses = addresses, .token = "secret", .allow_plaintext_tokens = true}));
  }
}

TEST(Transport, SendsTheTokenOverAUnixSocket) {
  const TempDir directory;
  const FakeServer server(
      [](FakeCall& call) { return absl::PermissionDeniedError(call.Metadata("authorization")); },
      "unix:" + directory / "socket");
  const Client client = Must(Client::Create({.addresses = {server.address()}, .token = "abc"}));
  EXPECT_THAT(client.ListMaps(), Fails(StatusCode::kPermissionDenied, "Bearer abc"));
  EXPECT_THAT(client.ExportMap("m"), Fails(StatusCode::kPermissionDenied, "Bearer abc"));
}

TEST(Transport, KeepsTheCodeAndTheReason) {
  const FakeServer server(FailFirst(1, MakeStatus(StatusCode::kNotFound, Reason::kMapAbsent, "m")));
  const absl::Status status = ClientOf(server).GetMap("m").status();
  EXPECT_THAT(status, Fails(StatusCode::kNotFound, "m"));
  EXPECT_EQ(ReasonOf(status), Reason::kMapAbsent);
  EXPECT_EQ(server.calls(), 1);
}

TEST(Transport, BlamesTheServerForAMalformedReply) {
  for (const std::string reply : {"\xff\xff", ""}) {
    const FakeServer server([&](FakeCall& call) {
      call.Write(reply);
      return absl::OkStatus();
    });
    EXPECT_THAT(ClientOf(server).Bucketize({}, {}), Fails(StatusCode::kInternal, "malformed"));
    EXPECT_THAT(ClientOf(server).ExportMap("m"), Fails(StatusCode::kInternal, "malformed"));
  }
}

// Refuses a pipeline's inputs, and then stalls when asked what they should be.
FakeServer::Handler RefuseThenStall() {
  return [calls = 0](FakeCall& call) mutable {
    return calls++ == 0 ? absl::InvalidArgumentError("wrong dtype") : Stall(call);
  };
}

TEST(Transport, ADeadlineEndsALaterExchange) {
  const FakeServer server(RefuseThenStall());
  EXPECT_THAT(ClientOf(server).WithTimeout(absl::Milliseconds(500)).RunPipeline("p", {}),
              Fails(StatusCode::kDeadlineExceeded, ""));
}

TEST(Transport, CancelEndsALaterExchange) {
  const FakeServer server(RefuseThenStall());
  const Future<PipelineResult> call = ClientOf(server).async().RunPipeline("p", {});
  const absl::Time limit = absl::Now() + absl::Seconds(20);
  while (server.calls() < 2 && absl::Now() < limit) absl::SleepFor(absl::Milliseconds(1));
  call.Cancel();
  EXPECT_THAT(call.Get(), Fails(StatusCode::kCancelled, ""));
  EXPECT_EQ(server.calls(), 2);
}

TEST(Retries, RepeatAReadAfterAnyUnavailable) {
  const FakeServer server(FailFirst(2, absl::UnavailableError("gone")));
  EXPECT_EQ(Must(ClientOf(server).TensorMapSize("m")), 7);
  EXPECT_EQ(server.calls(), 3);
}

TEST(Retries, RepeatAWriteThatWasRefusedUnseen) {
  const FakeServer server(FailFirst(2, MakeStatus(Reason::kOverloaded, "busy")));
  EXPECT_OK(ClientOf(server).async().SwapMaps({{"a", "b"}}).Get());
  EXPECT_EQ(server.calls(), 3);
}

TEST(Retries, NeverRepeatAWriteThatMayHaveHappened) {
  for (const absl::Status& failure :
       {absl::UnavailableError("lost"), MakeStatus(Reason::kStoreUnavailable, "lost")}) {
    const FakeServer server(FailFirst(100, failure));
    const Client client = ClientOf(server);
    const Tensor key = Tensor::Scalar(1);
    const std::vector<absl::Status> outcomes = {
        client.EmptyTensorMap("m").status(),  client.TensorMapInsert("m", key, key),
        client.TensorMapErase("m", key),      client.BatchInsert("m", key, key),
        client.BatchErase("m", key).status(), client.CopyMap("m", "n").status(),
        client.SwapMaps({{"m", "n"}}),        client.DeleteMap("m")};
    EXPECT_THAT(outcomes, testing::Each(Fails(StatusCode::kUnavailable, "lost")));
    EXPECT_EQ(server.calls(), static_cast<int>(outcomes.size()));
  }
}

TEST(Retries, StopAtTheLimit) {
  const FakeServer server(FailFirst(100, MakeStatus(Reason::kOverloaded, "busy")));
  const Client client = Must(Client::Create({.addresses = {server.address()}, .max_attempts = 2}));
  EXPECT_THAT(client.TensorMapSize("m"), Fails(Reason::kOverloaded, "busy"));
  EXPECT_EQ(server.calls(), 2);
  EXPECT_THAT(client.ExportMap("m"), Fails(Reason::kOverloaded, "busy"));
  EXPECT_EQ(server.calls(), 4);
}

TEST(Retries, BackOffAndNeverWaitPastTheDeadline) {
  absl::Time now = absl::UnixEpoch();
  const absl::Time deadline = now + absl::Seconds(10);
  client_internal::RetrySchedule schedule(client_internal::Effect::kRead, 1000, deadline);
  std::vector<absl::Duration> pauses;
  while (const auto next = schedule.NextAttempt(absl::UnavailableError(""), now)) {
    pauses.push_back(*next - std::exchange(now, *next));
  }
  EXPECT_LT(now, deadline);
  ASSERT_GT(pauses.size(), 5);
  EXPECT_LE(pauses.front(), absl::Milliseconds(25));
  EXPECT_GE(pauses.back(), absl::Seconds(1));
  EXPECT_LE(pauses.back(), absl::Seconds(2));
}

// Begins calls until one is held back, or `most` have begun.
size_t BeginCalls(client_internal::Throttle& throttle, std::string_view method, size_t most,
                  absl::Time now) {
  size_t begun = 0;
  while (begun < most && throttle.TryBegin(method, now)) ++begun;
  return begun;
}

TEST(Throttle, FollowsWhatTheServerTakes) {
  using client_internal::Throttle;
  Throttle throttle;
  const absl::Time now = absl::UnixEpoch();
  const auto end = [&](size_t calls, const absl::Status& outcome) {
    for (size_t i = 0; i < calls; ++i) throttle.End("a", outcome, now);
  };
  const absl::Status busy = MakeStatus(Reason::kOverloaded, "busy");
  EXPECT_EQ(BeginCalls(throttle, "a", 100, now), 100);
  end(60, busy);
  EXPECT_EQ(BeginCalls(throttle, "a", 100, now), 0);
  EXPECT_EQ(BeginCalls(throttle, "another", 100, now), 100);
  end(5, absl::NotFoundError(""));
  EXPECT_EQ(BeginCalls(throttle, "a", 100, now), 5);
  end(7, absl::OkStatus());
  EXPECT_EQ(BeginCalls(throttle, "a", 100, now), 7);
  end(9, absl::OkStatus());
  EXPECT_EQ(BeginCalls(throttle, "a", 100, now), 9 + 2);
  end(42, busy);
  EXPECT_EQ(BeginCalls(throttle, "a", 100, now), Throttle::kLowestLimit);
  EXPECT_EQ(BeginCalls(throttle, "a", 100, now + Throttle::kLimitLifetime), 100);
}

TEST(Throttle, KeepsAFloodFromTheServerUnlessItIsOff) {
  const FakeServer server([](FakeCall&) { return MakeStatus(Reason::kOverloaded, "busy"); });
  constexpr int kCalls = 100;
  const auto count_sent = [&](bool throttle) {
    const int before = server.calls();
    const Client client = Must(
        Client::Create({.addresses = {server.address()}, .max_attempts = 1, .throttle = throttle}));
    std::vector<Future<int64_t>> flood;
    // A limit is brief, so the flood follows a refusal until one is soon enough.
    while (server.calls() - before == std::ssize(flood) && flood.size() < 10 * kCalls) {
      flood.push_back(client.async().TensorMapSize("m"));
      flood.back().Get().IgnoreError();
      for (int i = 1; i < kCalls; ++i) flood.push_back(client.async().TensorMapSize("m"));
      for (const auto& call : flood) EXPECT_THAT(call.Get(), Fails(Reason::kOverloaded, "busy"));
    }
    return std::pair(server.calls() - before, std::ssize(flood));
  };
  const auto [sent, made] = count_sent(true);
  EXPECT_LT(sent, made);
  EXPECT_EQ(count_sent(false).first, 10 * kCalls);
}

TEST(Deadlines, EndAStalledCall) {
  const FakeServer server(Stall);
  const Client client = ClientOf(server);
  const auto expired = Fails(StatusCode::kDeadlineExceeded, "");
  EXPECT_THAT(client.WithTimeout(absl::Milliseconds(30)).ListMaps(), expired);
  EXPECT_THAT(client.WithTimeout(absl::Milliseconds(30)).ExportMap("m"), expired);
  EXPECT_THAT(client.WithDeadline(absl::Now() + absl::Milliseconds(30)).ExportMap("m"), expired);
  EXPECT_THAT(client.WithDeadline(absl::InfinitePast()).async().ListMaps().Get(), expired);
}

TEST(Balancing, UsesEveryServerAndSkipsADeadOne) {
  const TempDir directory;
  const FakeServer first(ReplySize);
  const FakeServer second(ReplySize);
  const Client client = Must(Client::Create(
      {.addresses = {"unix:" + directory / "absent", first.address(), second.address()}}));
  // Writes, because no retry hides a bad choice of server from them.
  for (int i = 0; i < 5000 && std::min(first.calls(), second.calls()) < 10; ++i) {
    ASSERT_OK(client.DeleteMap("m"));
  }
  EXPECT_GE(first.calls(), 10);
  EXPECT_GE(second.calls(), 10);
}

TEST(Balancing, NamesTheAddressWhenNoServerAnswers) {
  const TempDir directory;
  const Client client = Must(Client::Create(
      {.addresses = {"unix:" + directory / "a", "unix:" + directory / "b"}, .max_attempts = 1}));
  EXPECT_THAT(client.ListMaps(), Fails(StatusCode::kUnavailable, directory.path()));
  EXPECT_THAT(client.ImportMap({"m"}), Fails(StatusCode::kUnavailable, directory.path()));
}

TEST(Balancing, FindsAServerThatStartsLate) {
  const TempDir directory;
  const std::string address = "unix:" + directory / "socket";
  const Client client = Must(Client::Create({.addresses = {address}, .max_attempts = 20}));
  ASSERT_THAT(client.DeleteMap("m"), Fails(StatusCode::kUnavailable, address));
  const FakeServer server(ReplySize, address);
  EXPECT_EQ(Must(client.TensorMapSize("m")), 7);
}

TEST(Futures, RunEachCallbackOnce) {
  const FakeServer server(ReplySize);
  const AsyncClient client = ClientOf(server).async();
  constexpr int kCalls = 100;
  std::atomic<int64_t> total = 0;
  std::latch ended(kCalls);
  for (int i = 0; i < kCalls; ++i) {
    const Future<int64_t> size = client.TensorMapSize("m");
    // Some callbacks are attached before the end, and some after.
    if (i % 10 == 0) size.Get().IgnoreError();
    size.OnDone([&](const absl::StatusOr<int64_t>& result) {
      total += result.value_or(0);
      ended.count_down();
    });
  }
  ended.wait();
  EXPECT_EQ(total, 7 * kCalls);
}

TEST(Futures, OutliveTheirClient) {
  std::promise<void> client_gone;
  const FakeServer server([&](FakeCall& call) {
    client_gone.get_future().wait();
    return ReplySize(call);
  });
  const Future<int64_t> size = ClientOf(server).async().TensorMapSize("m");
  client_gone.set_value();
  EXPECT_EQ(Must(size.Get()), 7);
}

TEST(Futures, CanBeCancelledInFlightOrBetweenAttempts) {
  for (const FakeServer::Handler& handler :
       {FakeServer::Handler(Stall), FailFirst(1000, absl::UnavailableError(""))}) {
    const FakeServer server(handler);
    const Client client =
        Must(Client::Create({.addresses = {server.address()}, .max_attempts = 1000}));
    const Future<int64_t> size = client.async().TensorMapSize("m");
    while (server.calls() == 0) absl::SleepFor(absl::Milliseconds(1));
    size.Cancel();
    EXPECT_THAT(size.Get(), Fails(StatusCode::kCancelled, ""));
  }
}

TEST(ImportStream, CutsALargeBatchIntoSmallMessagesAndCountsThem) {
  constexpr int64_t kEntries = 500'001;
  size_t largest = 0;
  int64_t received = 0;
  int64_t claimed = 0;
  {
    const FakeServer server([&](FakeCall& call) {
      while (const std::optional<std::string> bytes = call.Read()) {
        v1::ImportMapRequest request;
        EXPECT_TRUE(request.ParseFromString(*bytes));
        largest = std::max(largest, bytes->size());
        received += std::ssize(request.entries().keys().tensor_content()) / 8;
        claimed = request.commit().entry_count();
      }
      v1::ImportMapResponse response;
      response.mutable_info()->set_name("m");
      call.Write(response.SerializeAsString());
      return absl::OkStatus();
    });
    ImportStream stream = Must(ClientOf(server).ImportMap({"m", kSpec}));
    ASSERT_OK(stream.Write(Entries(kEntries)));
    EXPECT_EQ(Must(stream.Commit()).name, "m");
    EXPECT_THAT(stream.Write(Entries(1)), Fails(StatusCode::kFailedPrecondition, "already ended"));
  }
  EXPECT_LT(largest, 1 << 20);
  EXPECT_EQ(received, kEntries);
  EXPECT_EQ(claimed, kEntries);
}

TEST(ImportStream, KeepsReportingTheServersRefusal) {
  const FakeServer server([](FakeCall& call) {
    call.Read();
    return MakeStatus(Reason::kStoreFull, "full");
  });
  ImportStream stream = Must(ClientOf(server).ImportMap({"m", kSpec}));
  absl::Status status;
  for (int i = 0; i < 1000 && status.ok(); ++i) status = stream.Write(Entries(10'000));
  EXPECT_THAT(status, Fails(Reason::kStoreFull, "full"));
  EXPECT_THAT(stream.Commit(), Fails(Reason::kStoreFull, "full"));
}

TEST(ExportStream, DoesNotTakeAShortStreamForTheWholeMap) {
  const FakeServer server([](FakeCall& call) {
    v1::ExportMapResponse response;
    *response.mutable_info() = wire::EncodeMapInfo({.name = "m", .spec = kSpec, .size = 3});
    call.Write(response.SerializeAsString());
    return absl::OkStatus();
  });
  ExportStream stream = Must(ClientOf(server).ExportMap("m"));
  EXPECT_EQ(stream.info().size, 3);
  EXPECT_THAT(stream.Next(), Fails(StatusCode::kDataLoss, "after 0 entries, but the map has 3"));
}

// In a new process, where no other test's channel or server keeps it running.
TEST(Lifetime, GrpcOutlastsTheLastClient) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto close_and_exit = [] {
    const bool was_made = Client::Create({.addresses = {"127.0.0.1:1"}}).ok();
    absl::SleepFor(absl::Milliseconds(200));
    std::_Exit(was_made && grpc_is_initialized() != 0 ? 0 : 1);
  };
  EXPECT_EXIT(close_and_exit(), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace tensorops
