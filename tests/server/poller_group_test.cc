#include "server/transport/poller_group.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>

namespace tensorops::server {
namespace {

// Three pollers, and gRPC, which may give a call to any that has an accept.
class PollerGroupTest : public testing::Test {
 protected:
  void Post() {
    for (int& own : accepts_) own += group_.AcceptsToPost(own, now_);
  }

  void Calls(int count, std::string_view peer, bool ending) {
    for (int i = 0; i < count; ++i) {
      ASSERT_NE(AtWork(), 0);
      size_t poller = random_() % accepts_.size();
      while (accepts_[poller] == 0) poller = (poller + 1) % accepts_.size();
      --accepts_[poller];
      group_.OnArrival(this, peer, now_);
      if (ending) group_.OnEnd(this);
      Post();
    }
  }

  size_t AtWork() const {
    return accepts_.size() - static_cast<size_t>(std::count(accepts_.begin(), accepts_.end(), 0));
  }

  PollerGroup group_{/*may_sleep=*/true};
  PollerGroup::Clock::time_point now_ = PollerGroup::Clock::now();
  std::array<int, 3> accepts_ = {};
  std::mt19937 random_{1};
};

TEST_F(PollerGroupTest, ALoneCallerHasOnePollerAndOverlappingCallsHaveAll) {
  Post();
  for (int round = 0; round < 20; ++round) {
    Calls(3 * PollerGroup::kAccepts, "a", /*ending=*/true);
    EXPECT_EQ(AtWork(), 1);
    Calls(PollerGroup::kBusyCalls + 1, "a", /*ending=*/false);
    EXPECT_EQ(AtWork(), 3);
    now_ += PollerGroup::kBusyTime;
  }
}

TEST_F(PollerGroupTest, SeveralConnectionsWakeAllOnlyIfTheirCallsAreFrequent) {
  Post();
  for (const auto pause : {PollerGroup::kInterval, std::chrono::milliseconds(1)}) {
    EXPECT_EQ(AtWork(), 1);
    for (int i = 0; i < 2 * PollerGroup::kBusyCalls; ++i, now_ += pause)
      Calls(1, i % 2 ? "a" : "b", true);
  }
  EXPECT_EQ(AtWork(), 3);
}

}  // namespace
}  // namespace tensorops::server
