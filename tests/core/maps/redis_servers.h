#pragma once

#include "core/maps/changes.h"
#include "core/maps/redis/follower.h"
#include "tests/core/maps/test_store.h"

// Two stores on one Redis, and ways to see what its log and its shards hold.
namespace tensorops {

constexpr int64_t kLoggedRows = 500;

inline const redis::Follower& FollowerOf(const TestStore& store) {
  return dynamic_cast<const RedisMapStore&>(*store.operator->()).follower();
}

inline absl::Status Send(const TestStore& store, const std::vector<MapChange>& changes,
                         const StreamPlace& stream = {}) {
  OpContext context;
  return ApplyChanges(context, *store.operator->(), changes, stream);
}

// At position N, both maps have the keys from N on, and every value is N.
inline absl::Status Advance(const TestStore& store, int64_t position) {
  const MapEntries rows = Filled(position, kLoggedRows, 2, static_cast<float>(position));
  return Send(store, {{"a", 0, KeyRange(0, position), rows}, {"b", 0, KeyRange(0, position), rows}},
              {static_cast<uint64_t>(position)});
}

inline void ExpectBothAt(const TestStore& store, int64_t position) {
  const std::vector<std::string> names = {"a", "b"};
  const MapEntries rows = Filled(position, kLoggedRows, 2, static_cast<float>(position));
  const auto reading = store->ReadNames(names);
  std::vector<Tensor> values;
  ASSERT_OK(reading->ReadWhole({}, [&] {
    values.clear();
    for (const std::shared_ptr<Map>& map : reading->maps) {
      OpContext context;
      LookupCounts counts;
      ASSIGN_OR_RETURN(const LookupResult found, BatchLookup(context, *map, rows.keys, {}, counts));
      values.push_back(found.values);
    }
    return absl::OkStatus();
  }));
  EXPECT_THAT(reading->positions, ::testing::Each(position));
  EXPECT_THAT(values, ::testing::Each(rows.values));
  for (const std::string& name : names) EXPECT_EQ(store.Info(name).size, kLoggedRows);
}

inline void Perform(const Mutation& mutation, TestStore::Cells& cells) {
  const auto& [keys, values] = mutation.rows;
  for (size_t i = 0; i < keys.size(); ++i) {
    cells.erase(std::string(keys[i]));
    if (mutation.kind == Mutation::Kind::kInsert) cells.emplace(keys[i], values[i]);
  }
}

// What a mirror would hold of one map.
struct FollowedCopy {
  absl::Status Load(const TestStore& store, const std::string& name) {
    const MapRecord record = Must(store->Open({}, name))->record();
    id = record.id;
    cells.clear();
    ASSIGN_OR_RETURN(const redis::Follower::Loaded loaded,
                     FollowerOf(store).Load({}, record, [&](const Mutation& mutation) {
                       Perform(mutation, cells);
                       return absl::OkStatus();
                     }));
    lsn = loaded.lsn;
    position = loaded.position;
    return absl::OkStatus();
  }

  absl::Status Follow(const TestStore& store) {
    ASSIGN_OR_RETURN(const redis::Follower::Updates updates,
                     FollowerOf(store).Read({}, lsn, std::chrono::milliseconds(1)));
    for (const redis::Entry& entry : updates.entries) {
      for (const redis::MapWrites& writes : entry.maps) {
        if (writes.map_id != id) continue;
        const size_t before = cells.size();
        Perform({Mutation::Kind::kErase, {writes.erases}}, cells);
        if (entry.kind == redis::Entry::Kind::kWrite) plainly_erased += before - cells.size();
        Perform({Mutation::Kind::kInsert, writes.inserts}, cells);
        position = std::max(position, entry.position);
      }
    }
    lsn = updates.lsn;
    return absl::OkStatus();
  }

  uint64_t id = 0;
  redis::Lsn lsn;
  uint64_t position = 0;
  TestStore::Cells cells;
  size_t plainly_erased = 0;
};

// As the shards have them, whatever the log says.
inline TestStore::Cells StoredCells(std::span<const RedisProcess* const> nodes, uint64_t id) {
  TestStore::Cells cells;
  for (const RedisProcess* node : nodes) {
    for (const std::string& key : node->AskAll({"KEYS", fmt::format("*:{}:*", id)})) {
      const std::vector<std::string> fields = node->AskAll({"HGETALL", key});
      for (size_t i = 0; i < fields.size(); i += 2) {
        if (fields[i].starts_with('k')) cells[fields[i].substr(1)] = fields[i + 1];
      }
    }
  }
  return cells;
}

// Two servers, which do nothing in the background unless a test shortens the lease.
class TwoServers : public ::testing::Test {
 protected:
  void Start(const RedisProcess& redis) {
    for (TestStore* store : {&one_, &other_}) {
      store->redis = OptionsFor(redis);
      store->redis->lease = std::chrono::hours(1);
      ASSERT_OK(store->Open());
    }
    a_ = Must(one_.Import({"a", FloatRows(2)}, {Filled(0, kLoggedRows, 2, 0)})).map_id;
    b_ = Must(one_.Import({"b", FloatRows(2)}, {Filled(0, kLoggedRows, 2, 0)})).map_id;
  }

  TestStore one_;
  TestStore other_;
  uint64_t a_ = 0;
  uint64_t b_ = 0;
};

class RedisLog : public TwoServers {
 protected:
  void SetUp() override { Start(redis_); }
  void TearDown() override {
    one_.Close();
    other_.Close();
  }

  std::string Field(const std::string& name) const {
    return redis_.Ask({"HGET", redis::CatalogKey().name, name});
  }
  TestStore::Cells Stored(uint64_t id) const { return StoredCells(std::array{&redis_}, id); }

  // The writer gets no further than the log and the shards that match.
  void DieDuring(int64_t position, const std::string& shards) {
    redis_.Ask({"ACL", "SETUSER", "default", "resetkeys", "~tensorops:{catalog}*", "~" + shards});
    EXPECT_THAT(Advance(one_, position), Fails(Reason::kStoreUnavailable, "is in the log"));
    redis_.Ask({"ACL", "SETUSER", "default", "allkeys"});
  }

  const RedisProcess redis_;
};

class RedisClusterLog : public TwoServers {
 protected:
  void SetUp() override {
    for (const RedisProcess& node : cluster_.nodes()) nodes_.push_back(&node);
    Start(*nodes_.front());
  }

  RedisCluster& cluster_ = EmptyRedisCluster();
  std::vector<const RedisProcess*> nodes_;
};

}  // namespace tensorops
