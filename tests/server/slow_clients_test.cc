#include "server/calls/slow_clients.h"

#include <list>
#include <random>
#include <set>

#include "tests/support/matchers.h"

namespace tensorops::server {
namespace {

class Displacement : public ::testing::Test {
 protected:
  void AddSlowCall(const std::string& peer, size_t bytes, bool abandoned = false) {
    Reservation& held = held_.emplace_back(bytes_);
    held.Resize(bytes);
    slow_.Note(&held,
               {peer, nullptr, bytes, abandoned, [this, &held] { cancelled_.insert(&held); }});
  }

  bool Claim(const std::string& peer, size_t bytes) {
    return slow_.Grow(held_.emplace_back(bytes_), bytes, peer);
  }

  Quota bytes_{1000};
  SlowClients slow_{bytes_};
  std::list<Reservation> held_;
  std::set<Reservation*> cancelled_;
};

TEST_F(Displacement, EqualsAreLeftAloneAndAHostWithManyConnectionsIsNot) {
  for (int port = 0; port < 10; ++port) AddSlowCall("ipv4:10.0.0.1:" + std::to_string(port), 100);
  EXPECT_FALSE(Claim("ipv4:10.0.0.1:99", 100));
  EXPECT_TRUE(cancelled_.empty());
  EXPECT_TRUE(Claim("ipv4:10.0.0.2:99", 150));
  EXPECT_EQ(cancelled_.size(), 2);
  // What those two will free is not sought again.
  EXPECT_TRUE(Claim("ipv4:10.0.0.2:99", 50));
  EXPECT_EQ(cancelled_.size(), 2);
}

TEST_F(Displacement, NothingIsCancelledInVainAndTheOverdraftIsBounded) {
  std::mt19937 random(1);
  size_t displacements = 0;
  for (int step = 0; step < 5'000; ++step) {
    const std::string peer = fmt::format("ipv4:10.0.0.{}:{}", random() % 3, random() % 3);
    const size_t bytes = 1 + random() % 300;
    const size_t before = cancelled_.size();
    if (held_.size() > 12 || (!held_.empty() && random() % 4 == 0)) {
      slow_.Forget(&held_.front());
      cancelled_.erase(&held_.front());
      held_.pop_front();
    } else if (bytes_.used() + bytes <= bytes_.limit()) {
      AddSlowCall(peer, bytes, random() % 4 == 0);
    } else if (Claim(peer, bytes)) {
      ++displacements;
    } else {
      ASSERT_EQ(cancelled_.size(), before);
    }
    size_t leaving = 0;
    for (const Reservation* call : cancelled_) leaving += call->size();
    ASSERT_LE(bytes_.used() - leaving, bytes_.limit());
    ASSERT_LE(bytes_.used(), 1250);
  }
  EXPECT_GT(displacements, 100);
}

}  // namespace
}  // namespace tensorops::server
