// A Redis that can forget, one that has forgotten, and a host name with two primaries.

#include <csignal>

#include "core/base/mutex.h"
#include "core/redis/primary_selector.h"
#include "tests/core/maps/test_store.h"

namespace tensorops {
namespace {

class RedisDurability : public ::testing::Test {
 protected:
  static auto Refused(const std::string& text) { return Fails(Reason::kStoreUnavailable, text); }

  // With the server's default, which refuses a volatile Redis.
  RedisOptions StrictOptions(const RedisProcess& redis) {
    RedisOptions options = OptionsFor(redis);
    options.allow_volatile = false;
    options.warn = [this](const std::string& text) {
      Lock lock(mutex_);
      log_ += text + "\n";
    };
    return options;
  }
  void Open(RedisOptions options, bool allow_volatile = false) {
    options.allow_volatile = allow_volatile;
    store_.redis = std::move(options);
    ASSERT_OK(store_.Open());
  }
  bool Logged(const std::string& text) {
    Lock lock(mutex_);
    return log_.find(text) != std::string::npos;
  }

  absl::Status Load(const std::string& name) const {
    return store_.Import({name, FloatRows(1), true}, {Filled(0, 1, 1, 1)}).status();
  }
  absl::Status Insert(int64_t key) const {
    OpContext context;
    ASSIGN_OR_RETURN(const std::shared_ptr<Map> map, store_->Open(context, "m"));
    return BatchInsert(context, *map, Filled(key, 1, 1, 2));
  }
  void RestartAndAwait(RedisProcess& redis) const {
    redis.Restart();
    Await("recovery", [&] { return store_->List({}).ok(); });
  }

  Mutex mutex_;
  std::string log_;
  TestStore store_;
};

TEST_F(RedisDurability, AVolatileRedisServesReadsAndRefusesEveryKindOfWrite) {
  const RedisProcess redis({"--rename-command", "CONFIG", ""});
  Open(StrictOptions(redis), /*allow_volatile=*/true);
  ASSERT_OK(Load("m"));
  ASSERT_OK(Insert(1));
  const TestStore::Contents before = store_.Everything();

  for (const bool sync_writes : {true, false}) {
    RedisOptions options = StrictOptions(redis);
    options.sync_writes = sync_writes;
    Open(options);
    const auto refused = ::testing::AllOf(Refused("neither an append-only file nor a replica"),
                                          Refused("--redis-allow-volatile"));
    EXPECT_THAT(Insert(2), refused);
    EXPECT_THAT(store_.On("m", BatchErase, KeyRange(0, 1)), refused);
    EXPECT_THAT(store_.Apply({{"m"}}, {.position = 1}), refused);
    EXPECT_THAT(store_->BeginImport({}, {"other"}), refused);
    EXPECT_THAT(store_->Swap({}, std::vector<SwapPair>{{"m", "other"}}, false), refused);
    EXPECT_THAT(store_.Publish("p", {store_.Info("m").map_id}), refused);
    EXPECT_THAT(store_->Delete({}, "m", 0), refused);
    EXPECT_EQ(store_.Everything(), before);
    EXPECT_EQ(TestStore::ReadAll(*Must(store_->ScanAll({})).maps.at("m")).size(), 2);
  }
  EXPECT_TRUE(Logged("refusing writes"));
}

TEST_F(RedisDurability, AnAppendOnlyFileSufficesUnlessKeysMayBeEvicted) {
  RedisProcess redis({"--appendonly", "yes", "--maxmemory", "1gb"});
  Open(StrictOptions(redis));
  ASSERT_OK(Load("m"));
  ASSERT_OK(Insert(1));
  RestartAndAwait(redis);
  EXPECT_OK(store_.GetAll("m", KeyRange(0, 2)));
  EXPECT_OK(Load("other"));
  EXPECT_FALSE(Logged("backwards"));

  redis.Ask({"CONFIG", "SET", "maxmemory-policy", "allkeys-lfu"});
  Await("a refusal", [&] { return !Insert(1).ok(); });
  EXPECT_THAT(Insert(1), Refused("may evict any key"));
  redis.Ask({"CONFIG", "SET", "maxmemory-policy", "volatile-lru"});
  Await("writes going ahead", [&] { return Insert(1).ok(); });
}

TEST_F(RedisDurability, WithoutAnAppendOnlyFileEveryWriteNeedsItsReplica) {
  const RedisProcess primary;
  RedisProcess replica(ReplicaOf(primary));
  // Nothing has been written, so the replica has yet to report an offset.
  Await("the replica", [&] { return primary.Says({"INFO", "replication"}, "state=online"); });
  RedisOptions options = StrictOptions(primary);
  options.timeout = std::chrono::seconds(6);
  Open(options);
  ASSERT_OK(Load("m"));
  ASSERT_OK(Insert(1));

  replica.Kill();
  EXPECT_THAT(Insert(2), Refused("replica"));
  replica.Restart();
  Await("writes going ahead", [&] { return Insert(2).ok(); });
}

TEST_F(RedisDurability, ACatalogueThatWentBackwardsIsLoggedAndReusesNoNumber) {
  RedisProcess redis;
  Open(StrictOptions(redis), /*allow_volatile=*/true);
  ASSERT_OK(store_.Publish("p", {Must(store_.Stage(1))}));
  redis.Ask({"SAVE"});
  const uint64_t lost_id = Must(store_.Stage(2));
  ASSERT_OK(store_.Publish("p", {lost_id}));
  ASSERT_OK(store_.Publish("q", {Must(store_.Stage(3))}));
  EXPECT_FALSE(Logged("backwards"));
  RestartAndAwait(redis);

  const uint64_t id = Must(store_.Stage(2));
  EXPECT_NE(id, lost_id);
  ASSERT_OK(store_.Publish("p", {id}));
  EXPECT_TRUE(Logged("the catalogue in Redis went backwards"));
  EXPECT_EQ(Must(store_.OpenVersion("p", 0))->version->number, 3);
  // A server that never saw the lost version goes on from the numbers that were written back.
  ASSERT_OK(store_.Open());
  ASSERT_OK(store_.Publish("q", {id}));
  EXPECT_EQ(Must(store_.OpenVersion("q", 0))->version->number, 2);
}

TEST_F(RedisDurability, AnIdleServerNoticesALossAndWritesTheNumbersBack) {
  const RedisProcess redis;
  RedisOptions options = StrictOptions(redis);
  options.lease = std::chrono::milliseconds(500);
  Open(options, /*allow_volatile=*/true);
  ASSERT_OK(store_.Publish("p", {}));
  redis.Ask({"FLUSHALL"});
  Await("the warning", [&] { return Logged("went backwards, from revision"); });
  Await("the numbers", [&] {
    return redis.Ask({"HEXISTS", "tensorops:{catalog}", "pipeline:p"}) == "1";
  });
  ASSERT_OK(store_.Open());
  ASSERT_OK(store_.Publish("p", {}));
  EXPECT_EQ(Must(store_.OpenVersion("p", 0))->version->number, 2);
}

TEST_F(RedisDurability, LostRowsAreLoggedThoughNoNameChanged) {
  RedisProcess redis;
  Open(StrictOptions(redis), /*allow_volatile=*/true);
  ASSERT_OK(Load("m"));
  ASSERT_OK(store_.Apply({{"m"}}, {.position = 1}));
  redis.Ask({"SAVE"});
  ASSERT_OK(Insert(1));
  RestartAndAwait(redis);
  ASSERT_OK(Insert(2));
  EXPECT_TRUE(Logged("went backwards, from log entry"));
}

TEST_F(RedisDurability, AnOldPrimaryThatReturnsIsNeverWrittenTo) {
  RedisProcess old_primary;
  const RedisProcess heir(ReplicaOf(old_primary));
  old_primary.AwaitReplica();
  RedisOptions options = StrictOptions(old_primary);
  options.resolve = [both = std::vector<redis::Address>{{"127.0.0.1", old_primary.port()},
                                                        {"127.0.0.1", heir.port()}}] {
    return both;
  };
  Open(options, /*allow_volatile=*/true);
  ASSERT_OK(Load("m"));
  old_primary.Ask({"SAVE"});
  old_primary.Kill();
  heir.Ask({"REPLICAOF", "NO", "ONE"});
  Await("the failover", [&] { return Insert(1).ok(); });

  old_primary.Restart();
  old_primary.Ask({"CONFIG", "SET", "slowlog-log-slower-than", "0"});
  // The second probe shows that the round of the first has ended.
  Await("two probes", [&] {
    return std::ranges::count(old_primary.AskAll({"SLOWLOG", "GET", "128"}), "INFO") >= 2;
  });
  ASSERT_OK(Insert(2));
  EXPECT_OK(store_.GetAll("m", KeyRange(0, 3)));

  heir.Signal(SIGKILL);
  Await("the refusal", [&] { return Logged("was not its replica"); });
  EXPECT_THAT(Insert(3), Refused(heir.address()));
}

class PrimarySelection : public ::testing::Test {
 protected:
  using Role = redis::NodeState::Role;

  static redis::NodeState Primary(uint16_t port, const std::string& run,
                                  const std::string& parent = "") {
    return {{"host", port}, Role::kPrimary, run, "history of " + run, "history of " + parent};
  }
  static redis::NodeState Replica(uint16_t port, const std::string& run) {
    return {{"host", port}, Role::kReplica, run};
  }
  static redis::NodeState Down(uint16_t port) { return {{"host", port}}; }

  // The port, or zero for a refusal.
  int Select(const std::vector<redis::NodeState>& states) {
    const absl::StatusOr<size_t> index = selector_.Select(states);
    return index.ok() ? states[*index].address.port : 0;
  }

  redis::PrimarySelector selector_;
};

TEST_F(PrimarySelection, AtTheStartTwoProcessesAreRefusedButTwoAddressesOfOneAreNot) {
  EXPECT_EQ(Select({Primary(1, "a"), Primary(2, "b")}), 0);
  EXPECT_EQ(Select({Primary(1, "a"), Primary(2, "a")}), 1);
  EXPECT_EQ(Select({Down(1), Primary(2, "a")}), 2);
}

TEST_F(PrimarySelection, APromotionBesideALivePrimaryIsRefusedUntilOneIsDemoted) {
  EXPECT_EQ(Select({Primary(1, "a"), Replica(2, "b")}), 1);
  EXPECT_EQ(Select({Primary(1, "a"), Primary(2, "b", "a")}), 0);
  EXPECT_EQ(Select({Replica(1, "a"), Primary(2, "b", "a")}), 2);
}

TEST_F(PrimarySelection, APrimaryThatRestartedLosesToItsPromotedReplica) {
  EXPECT_EQ(Select({Primary(1, "a"), Down(2)}), 1);
  EXPECT_EQ(Select({Primary(1, "restarted"), Primary(2, "b", "a")}), 2);
}

TEST_F(PrimarySelection, ALatePromotionIsNotMistakenForAStalePrimary) {
  EXPECT_EQ(Select({Primary(1, "a"), Replica(2, "b")}), 1);
  EXPECT_EQ(Select({Primary(1, "restarted"), Replica(2, "b")}), 1);
  EXPECT_EQ(Select({Primary(1, "restarted"), Primary(2, "b", "a")}), 0);
}

TEST_F(PrimarySelection, AnUnrelatedPrimaryIsUsedOnlyOnceTheNameLeavesTheCurrentOne) {
  EXPECT_EQ(Select({Primary(2, "b")}), 2);
  EXPECT_EQ(Select({Primary(1, "a"), Primary(2, "b")}), 2);
  EXPECT_EQ(Select({Primary(1, "a"), Down(2)}), 0);
  EXPECT_EQ(Select({Primary(1, "a")}), 1);
}

}  // namespace
}  // namespace tensorops
