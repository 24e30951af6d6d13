// A server keeps its last listing of the catalogue, and must notice whatever outdates it.

#include <random>

#include "tests/core/maps/test_store.h"

namespace tensorops {
namespace {

using namespace std::chrono_literals;
using ::testing::IsEmpty;

class RedisListing : public ::testing::Test {
 protected:
  static constexpr char kKey[] = "tensorops:{catalog}";

  void SetUp() override {
    for (TestStore& server : servers_) {
      server.redis = OptionsFor(redis_);
      server.redis->lease = 1h;  // No sweep will list the fields.
      ASSERT_OK(server.Open());
    }
  }

  // The fields that stand for named and staged maps.
  using Fields = std::map<std::string, std::string>;
  Fields InRedis() const {
    const std::vector<std::string> all = redis_.AskAll({"HGETALL", kKey});
    Fields fields;
    for (size_t i = 0; i < all.size(); i += 2) {
      if (all[i].starts_with("map:") || all[i + 1].starts_with("staged ")) {
        fields[all[i]] = all[i + 1];
      }
    }
    return fields;
  }
  static Fields SeenBy(const TestStore& server) {
    const CatalogContents catalog = Must(server->ReadCatalog({}));
    Fields fields;
    for (const auto& [name, record] : catalog.maps) fields["map:" + name] = RecordToText(record);
    for (const auto& [id, record] : catalog.staged) {
      fields[fmt::format("unnamed:{}", id)] = "staged " + RecordToText(record);
    }
    return fields;
  }

  RedisProcess redis_;
  std::array<TestStore, 2> servers_;
};

TEST_F(RedisListing, FollowsEveryChangeOfEitherServer) {
  std::mt19937 random(1);
  const auto name = [&] { return fmt::format("n{}", random() % 3); };
  int made = 0;
  for (int step = 0; step < 200; ++step) {
    const TestStore& server = servers_[random() % 4 == 0 ? 1 : 0];
    const SwapPair pair{name(), name()};
    const std::array<std::function<absl::Status()>, 6> changes = {
        [&] {
          return server.Import({name(), FloatRows(2), true}, {Filled(0, 1, 2, 1)}).status();
        },
        [&] { return server->Delete({}, name(), 0); },
        [&] {
          return server->Swap({}, {&pair, 1}, false);
        },
        [&] { return server.Stage(1).status(); },
        [&] { return server.Publish(name(), {Must(server.Stage(1))}, "a", true, 2).status(); },
        [&] { return server.Unpublish(name(), 0); }};
    made += changes[random() % changes.size()]().ok() ? 1 : 0;
    // A server may miss several changes in a row, its own among them.
    if (random() % 2 == 0) continue;
    ASSERT_EQ(SeenBy(servers_[random() % 2]), InRedis()) << step;
  }
  EXPECT_GT(made, 120);
}

TEST_F(RedisListing, IsNotMistakenForAnotherWithTheSameRevision) {
  ASSERT_OK(servers_[0].Stage(1));
  const std::string replica = redis_.Ask({"DUMP", kKey});
  ASSERT_OK(servers_[0].Stage(2));
  const std::string revision = redis_.Ask({"HGET", kKey, "revision"});
  ASSERT_EQ(SeenBy(servers_[0]), InRedis());

  redis_.Ask({"RESTORE", kKey, "0", replica, "REPLACE"});
  ASSERT_OK(servers_[1].Stage(3));
  ASSERT_EQ(redis_.Ask({"HGET", kKey, "revision"}), revision);
  EXPECT_EQ(SeenBy(servers_[0]), InRedis());
}

TEST_F(RedisListing, LosesAStagedMapThatAnotherServerSweepsAway) {
  const uint64_t id = Must(servers_[0].Stage(1));
  ASSERT_EQ(SeenBy(servers_[0]).size(), 1);
  redis_.Ask({"HSET", kKey, fmt::format("lease:{}", id), "1"});
  servers_[1].redis->lease = 100ms;
  ASSERT_OK(servers_[1].Open());
  Await("the sweep", [&] { return InRedis().empty(); });
  EXPECT_THAT(SeenBy(servers_[0]), IsEmpty());
}

TEST_F(RedisListing, IsNotReadAgainForAServersOwnPublishes) {
  const auto publish = [&](int number) {
    return servers_[0].Publish(std::to_string(number), {Must(servers_[0].Stage(1))});
  };
  ASSERT_OK(publish(0));
  redis_.Ask({"CONFIG", "RESETSTAT"});
  for (int i = 1; i < 5; ++i) ASSERT_OK(publish(i));
  EXPECT_FALSE(redis_.Says({"INFO", "commandstats"}, "cmdstat_hkeys"));
}

}  // namespace
}  // namespace tensorops
