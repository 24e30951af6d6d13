#include <hiredis/hiredis.h>

#include <atomic>
#include <csignal>
#include <future>
#include <thread>

#include "tests/core/maps/test_store.h"

namespace tensorops {
namespace {

using namespace std::chrono_literals;
using ::testing::AllOf;

const std::string kCatalog = "tensorops:{catalog}";

auto IsUnavailable(const std::string& text) { return Fails(Reason::kStoreUnavailable, text); }

// Passes for a replica that has confirmed one byte, and confirms more only when told to.
class PuppetReplica {
 public:
  explicit PuppetReplica(const RedisProcess& primary)
      : primary_(primary), link_(redisConnect("127.0.0.1", primary.port()), redisFree) {
    Send("PSYNC ? -1");
    Await("the snapshot", [&] { return primary.Says({"INFO", "replication"}, "state=online"); });
    Confirm(1);
    primary.AwaitReplica();
  }

  void Confirm(uint64_t offset) { Send(fmt::format("REPLCONF ACK {}", offset)); }
  void ConfirmAllSoFar() { Confirm(std::stoull(primary_.AskAll({"ROLE"}).at(1))); }

 private:
  void Send(const std::string& command) {
    redisAppendCommand(link_.get(), command.c_str());
    ASSERT_EQ(redisBufferWrite(link_.get(), nullptr), REDIS_OK);
  }

  const RedisProcess& primary_;
  const std::unique_ptr<redisContext, decltype(&redisFree)> link_;
};

class RedisReplicas : public ::testing::Test {
 protected:
  void SetUp() override {
    store_.redis = OptionsFor(primary_);
    store_.redis->lease = 10min;
    ASSERT_OK(store_.Open());
    ASSERT_OK(Load("a", 1));
    ASSERT_OK(Load("b", 2));
  }

  // A replica then has a second to confirm.
  void BeImpatient() {
    store_.redis->timeout = 2s;
    ASSERT_OK(store_.Open());
  }

  absl::Status Load(const std::string& name, float value) const {
    return store_.Import({name, FloatRows(1), true}, {Filled(0, 1, 1, value)}).status();
  }
  absl::Status Insert(float value) const {
    return store_.On("a", BatchInsert, Filled(0, 1, 1, value));
  }
  absl::Status Swap() const { return store_->Swap({}, std::vector<SwapPair>{{"a", "b"}}, false); }
  float ValueIn(const std::string& name) const {
    return Must(store_.GetAll(name, KeyRange(0, 1))).values.values<float>()[0];
  }
  void AwaitWaiter() const {
    Await("a WAIT", [&] { return primary_.Says({"INFO", "clients"}, "blocked_clients:1"); });
  }

  RedisProcess primary_;
  TestStore store_;
};

TEST_F(RedisReplicas, OneThatIsLoadingHoldsUpNothing) {
  const RedisProcess replica(LoadingForEver(primary_));
  Await("the snapshot", [&] { return primary_.Says({"INFO", "replication"}, "state=online"); });
  EXPECT_OK(Insert(3));
  EXPECT_OK(Swap());
  EXPECT_EQ(ValueIn("b"), 3);
  EXPECT_OK(Load("c", 4));
  EXPECT_OK(store_.On("c", BatchErase, KeyRange(0, 1)));
  EXPECT_OK(store_->Delete({}, "c", 0));
}

TEST_F(RedisReplicas, OneThatIsCatchingUpIsAwaited) {
  BeImpatient();
  PuppetReplica replica(primary_);
  auto insert = std::async(std::launch::async, [&] { return Insert(3); });
  AwaitWaiter();
  for (uint64_t offset = 2; offset < 15; ++offset) {
    replica.Confirm(offset);
    ASSERT_EQ(insert.wait_for(100ms), std::future_status::timeout) << insert.get();
  }
  replica.ConfirmAllSoFar();
  EXPECT_OK(insert.get());
}

TEST_F(RedisReplicas, OneThatIsFrozenGetsChangesRefusedBeforeTheyAreMade) {
  RedisProcess replica(ReplicaOf(primary_));
  primary_.AwaitReplica();
  BeImpatient();
  const auto import = Must(store_->BeginImport({}, {"a", FloatRows(1), true}));
  const TestStore::Contents before = store_.Everything();
  replica.Signal(SIGSTOP);

  const auto refused = IsUnavailable("no replica of Redis at " + primary_.address());
  EXPECT_THAT(Swap(), AllOf(refused, IsUnavailable("nothing was changed")));
  EXPECT_THAT(Insert(3), refused);
  EXPECT_THAT(store_.On("a", BatchErase, KeyRange(0, 1)), refused);
  EXPECT_THAT(store_->Delete({}, "a", 0), refused);
  EXPECT_THAT(import->Commit({}), refused);
  EXPECT_THAT(Load("c", 3), refused);
  EXPECT_EQ(store_.Everything(), before);

  replica.Signal(SIGCONT);
  Await("writes going ahead", [&] { return Insert(3).ok(); });
  replica.Signal(SIGSTOP);
  EXPECT_THAT(Insert(4), refused);
  replica.Kill();
  Await("writes going ahead", [&] { return Insert(5).ok(); });
}

TEST_F(RedisReplicas, OneThatIsFrozenCostsAnImportNotItsLease) {
  store_.redis->lease = 1s;
  BeImpatient();
  const auto import = Must(store_->BeginImport({}, {"c"}));
  const PuppetReplica replica(primary_);
  ASSERT_THAT(Insert(3), IsUnavailable("no replica"));
  std::string lease;
  for (const std::string& field : primary_.AskAll({"HKEYS", kCatalog})) {
    if (field.starts_with("unnamed:")) lease = "lease:" + field.substr(field.find(':') + 1);
  }
  const std::string end = primary_.Ask({"HGET", kCatalog, lease});
  Await("a renewal", [&] { return primary_.Ask({"HGET", kCatalog, lease}) > end; });
}

TEST_F(RedisReplicas, ASwapThatIsMadeSucceedsThoughTheReplicaThenStops) {
  BeImpatient();
  PuppetReplica replica(primary_);
  auto swap = std::async(std::launch::async, [&] { return Swap(); });
  AwaitWaiter();
  replica.ConfirmAllSoFar();
  EXPECT_OK(swap.get());
  EXPECT_EQ(ValueIn("a"), 2);
}

TEST_F(RedisReplicas, ASwapWhoseConnectionIsCutIsMadeOnceAndSucceeds) {
  PuppetReplica replica(primary_);
  auto swap = std::async(std::launch::async, [&] { return Swap(); });
  AwaitWaiter();
  replica.ConfirmAllSoFar();
  Await("the swap", [&] { return ValueIn("a") == 2; });
  AwaitWaiter();
  primary_.Ask({"CLIENT", "KILL", "TYPE", "normal"});
  replica.Confirm(1'000'000'000);
  EXPECT_OK(swap.get());
  ASSERT_OK(store_.Open());
  EXPECT_EQ(ValueIn("a"), 2);
}

TEST_F(RedisReplicas, ARefusedWaitIsNamedAndKeepsWritesFromBeingMade) {
  const RedisProcess replica(ReplicaOf(primary_));
  primary_.AwaitReplica();
  primary_.Ask({"ACL", "SETUSER", "default", "-wait"});
  const auto refused = AllOf(IsUnavailable("has to allow WAIT"), IsUnavailable("NOPERM"));
  EXPECT_THAT(Swap(), refused);
  // A server that starts now needs no write to find out.
  ASSERT_OK(store_.Open());
  EXPECT_THAT(Insert(3), refused);
  EXPECT_EQ(ValueIn("a"), 1);
  primary_.Ask({"ACL", "SETUSER", "default", "+wait"});
  Await("writes going ahead", [&] { return Insert(3).ok(); });
}

TEST_F(RedisReplicas, WritersWhoWaitLeaveLookupsTheirConnections) {
  PuppetReplica replica(primary_);
  const std::shared_ptr<Map> map = Must(store_->Open({}, "a"));
  primary_.Ask({"CONFIG", "SET", "maxclients", "10"});
  std::atomic<int> turned_away = 0;
  std::vector<std::jthread> writers(20);
  for (std::jthread& writer : writers) {
    writer = std::jthread([&] {
      OpContext context;
      turned_away += !BatchInsert(context, *map, Filled(1, 1, 1, 3)).ok();
    });
  }
  Await("Redis being full", [&] { return turned_away >= 10; });
  // Each refusal has had the node's health examined, which must not fail either.
  for (int i = 0; i < 10; ++i) {
    EXPECT_OK(store_->Open({}, "b"));
    std::this_thread::sleep_for(30ms);
  }
  EXPECT_EQ(ValueIn("a"), 1);
  replica.Confirm(1'000'000'000);
}

}  // namespace
}  // namespace tensorops
