#include "server/admission/congestion.h"

#include <algorithm>
#include <list>

#include "tests/server/test_server.h"

namespace tensorops {
namespace {

using server::Congestion;
using namespace std::chrono_literals;

class CongestedConnection : public ::testing::Test {
 protected:
  // Holds slots for as many of `calls` as are let in.
  std::vector<Congestion::Slot> Enter(size_t calls, const std::string& connection = "a") {
    std::vector<Congestion::Slot> slots;
    for (size_t i = 0; i < calls; ++i) {
      if (auto slot = congestion_.Admit(connection, now_); slot.ok()) slots.push_back(*slot);
    }
    return slots;
  }

  size_t FreeSlots(const std::string& connection = "a") { return Enter(1000, connection).size(); }

  void Wave(size_t calls, size_t expiring) {
    const auto admitted = now_;
    const auto slots = Enter(calls);
    now_ += 10ms;
    for (size_t i = 0; i < expiring; ++i) congestion_.OnExpiredInTransit("a", admitted, now_);
  }

  Congestion congestion_;
  Congestion::Clock::time_point now_ = Congestion::Clock::now();
};

TEST_F(CongestedConnection, OnePauseSetsNoLimit) {
  Wave(100, 100);
  EXPECT_EQ(FreeSlots(), 1000);
}

TEST_F(CongestedConnection, AFewHopelessDeadlinesSetNoLimit) {
  for (int wave = 0; wave < 300; ++wave) Wave(100, 5);
  EXPECT_EQ(FreeSlots(), 1000);
}

TEST_F(CongestedConnection, EachFurtherWaveOfExpiriesHalvesItsLimitAlone) {
  Wave(100, 100);
  Wave(100, 100);
  EXPECT_EQ(FreeSlots(), 50);
  Wave(50, 50);
  EXPECT_EQ(FreeSlots(), 25);
  for (int wave = 0; wave < 20; ++wave) Wave(4, 4);
  EXPECT_EQ(FreeSlots(), Congestion::kLowestLimit);
  EXPECT_EQ(FreeSlots("b"), 1000);
}

TEST_F(CongestedConnection, ItsLimitDoublesEachSecond) {
  Wave(128, 128);
  Wave(128, 128);
  for (const size_t limit : {128, 256, 512}) {
    now_ += 1s;
    EXPECT_EQ(FreeSlots(), limit);
  }
}

TEST_F(CongestedConnection, ItsLimitNeverWrapsAround) {
  Wave(8, 8);
  Wave(8, 8);
  for (int second = 0; second < 1000; ++second) {
    now_ += 1s;
    Wave(1, 1);
    if (second > 30) {
      ASSERT_EQ(FreeSlots(), 1000) << second;
    }
  }
}

TEST_F(CongestedConnection, ItIsForgottenOnceCalmOrSilent) {
  for (const auto gap : {100ms, 2500ms}) {
    Wave(100, 100);
    Wave(100, 100);
    ASSERT_EQ(FreeSlots(), 50);
    for (const auto end = now_ + 2500ms; now_ < end;) {
      now_ += gap;
      Enter(1);
    }
    EXPECT_FALSE(congestion_.any());
    EXPECT_EQ(FreeSlots(), 1000);
  }
}

TEST(Admission, AConnectionWhoseCallsExpireInTransitIsLimitedAndRecovers) {
  const TestServer server;
  ASSERT_OK(LoadTable(server.Connect(), "m", 1, 1, 1));
  const RawOptions shared{.shared_connection = true};
  const RawCall keeps_it_open(server.address(), "grpc.health.v1.Health/Watch", shared);
  // Sends no requests, and gives the last refusal, if there is any.
  const auto silent_wave = [&] {
    std::list<RawCall> calls;
    for (int i = 0; i < 24; ++i) {
      calls.emplace_back(server.address(), kBucketize,
                         RawOptions{.timeout = 300ms, .shared_connection = true});
    }
    EXPECT_OK(server.Call(kBucketize, PaddedBucketize(1)));
    EXPECT_OK(server.Call(kHealthCheck, "", shared));
    RawCall transfer(server.address(), "MapService/ExportMap", shared);
    transfer.Send("map_name: 'm'");
    EXPECT_TRUE(transfer.Receive().has_value());
    absl::Status refusal;
    for (RawCall& call : calls) {
      if (absl::Status status = call.AwaitStatus(); absl::IsUnavailable(status)) refusal = status;
    }
    return refusal;
  };

  absl::Status refusal;
  ASSERT_TRUE(Eventually([&] { return !(refusal = silent_wave()).ok(); }));
  EXPECT_THAT(refusal, Fails(Reason::kOverloaded, "expiring in transit"));

  EXPECT_TRUE(Eventually([&] {
    std::list<RawCall> calls;
    for (int i = 0; i < 24; ++i) calls.emplace_back(server.address(), kBucketize, shared);
    for (RawCall& call : calls) call.Send(PaddedBucketize(1));
    return std::ranges::all_of(
        calls, [](RawCall& call) { return call.Receive() && call.AwaitStatus().ok(); });
  }));
}

TEST(Admission, CallsCancelledLongBeforeTheirDeadlinesSetNoLimit) {
  const TestServer server;
  const RawOptions shared{.timeout = 10min, .shared_connection = true};
  const RawCall keeps_it_open(server.address(), "grpc.health.v1.Health/Watch", shared);
  for (int wave = 0; wave < 4; ++wave) {
    std::list<RawCall> calls;
    for (int i = 0; i < 24; ++i) calls.emplace_back(server.address(), kBucketize, shared);
    ASSERT_TRUE(server.HasInFlight("Bucketize", 24));
    calls.clear();
    ASSERT_TRUE(server.HasInFlight("Bucketize", 0));
  }
}

}  // namespace
}  // namespace tensorops
