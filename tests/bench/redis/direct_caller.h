#pragma once

#include <array>
#include <cstring>
#include <map>

#include "core/maps/redis/layout.h"
#include "core/redis/protocol.h"
#include "tests/bench/wire/lookup_callers.h"
#include "tests/redis/redis_process.h"

namespace tensorops::bench {

// The least that reading a batch from the cluster can cost. It knows the map's id and its shards'
// nodes in advance, checks nothing, sends one HMGET for each shard to all nodes before it reads
// from any, and has hiredis copy each row straight to its place in the answer.
class DirectCaller final : public LookupCaller {
 public:
  DirectCaller(RedisCluster& cluster, uint64_t map_id) {
    for (size_t i = 0; i < shards_.size(); ++i) {
      shards_[i].key = redis::ShardKey(map_id, i).name;
      const uint16_t port = cluster.PrimaryOf(shards_[i].key).port();
      if (!nodes_.contains(port)) nodes_.emplace(port, Connect(port));
      shards_[i].node = nodes_.at(port).get();
    }
  }

  void Call() override {
    for (Shard& shard : shards_) shard.rows.clear();
    for (size_t row = 0; row < kBatchKeys; ++row) {
      shards_[redis::ShardOf(KeyAt(row))].rows.push_back(row);
    }
    for (const auto& [port, node] : nodes_) {
      request_.clear();
      for (const Shard& shard : shards_) {
        if (shard.node != node.get() || shard.rows.empty()) continue;
        redis::Command command({"HMGET", shard.key}, redis::kAnySlot);
        for (const size_t row : shard.rows) command.Add(redis::kRowPrefix, KeyAt(row));
        command.AppendTo(request_);
      }
      Check(*node, redisAppendFormattedCommand(node.get(), request_.data(), request_.size()));
      for (int done = 0; done == 0;) Check(*node, redisBufferWrite(node.get(), &done));
    }
    for (const Shard& shard : shards_) {
      if (shard.rows.empty()) continue;
      reading_ = &shard;
      void* reply = nullptr;
      Check(*shard.node, redisGetReply(shard.node, &reply));
      const redis::Reply owned(static_cast<redisReply*>(reply));
      if (redis::IsError(*owned)) throw std::runtime_error(owned->str);
    }
  }

 private:
  using Context = std::unique_ptr<redisContext, decltype(&redisFree)>;

  struct Shard {
    std::string key;
    redisContext* node = nullptr;
    std::vector<size_t> rows;
  };

  static void Check(const redisContext& node, int result) {
    if (result != REDIS_OK) throw std::runtime_error(node.errstr);
  }

  // As in RedisLookupCaller, an element's result is only tested for null.
  static void* TakeString(const redisReadTask* task, char* bytes, size_t size) {
    auto* const self = static_cast<DirectCaller*>(task->privdata);
    if (task->parent == nullptr) return self->create_string_(task, bytes, size);
    std::memcpy(&self->values_[self->reading_->rows[task->idx] * kRowBytes], bytes, kRowBytes);
    return self;
  }

  Context Connect(uint16_t port) {
    Context node(redisConnect("127.0.0.1", port), redisFree);
    if (node == nullptr || node->err != 0) throw std::runtime_error("cannot connect to Redis");
    redisReader& reader = *node->reader;
    reader.maxbuf = 0;
    reader.privdata = this;
    functions_ = *reader.fn;
    create_string_ = std::exchange(functions_.createString, TakeString);
    reader.fn = &functions_;
    return node;
  }

  std::string_view KeyAt(size_t row) const {
    return {reinterpret_cast<const char*>(&keys_[row]), sizeof(int64_t)};
  }

  std::string_view answer() const override { return values_; }

  // Before the connections, which use them until they are freed.
  redisReplyObjectFunctions functions_ = {};
  decltype(functions_.createString) create_string_ = nullptr;
  std::map<uint16_t, Context> nodes_;
  std::array<Shard, redis::kShardCount> shards_;
  const Shard* reading_ = nullptr;
  std::string request_;
  std::string values_ = std::string(kBatchKeys * kRowBytes, 0);
};

}  // namespace tensorops::bench
