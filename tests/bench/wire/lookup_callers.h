#pragma once

#include <hiredis/hiredis.h>

#include <algorithm>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "client/load/workload/synthetic_rows.h"
#include "tensorops/client.h"
#include "tests/bench/wire/measure.h"

// The same table in tensorops and in Redis, and the same batches of uniform keys from each.
namespace tensorops::bench {

constexpr int64_t kTableRows = 1'000'000;
constexpr int64_t kRowFloats = 64;
constexpr size_t kRowBytes = kRowFloats * sizeof(float);
constexpr size_t kBatchKeys = 1024;

class LookupCaller : public Caller {
 public:
  void DrawRequest(load::Random& random) final {
    for (int64_t& key : keys_) key = load::SyntheticKey(random() % kTableRows);
  }

  bool AnswerIsRight() const final {
    return answer() == load::SyntheticValues(keys_, kRowFloats).bytes();
  }

 protected:
  virtual std::string_view answer() const = 0;

  static void ForEachTableBatch(const std::function<void(const MapEntries&)>& visit) {
    constexpr int64_t kRows = 4000;
    static_assert(kTableRows % kRows == 0);
    for (int64_t first = 0; first < kTableRows; first += kRows) {
      visit(load::SyntheticRows(first, kRows, kRowFloats));
    }
  }

  std::vector<int64_t> keys_ = std::vector<int64_t>(kBatchKeys);
};

class TensoropsLookupCaller final : public LookupCaller {
 public:
  explicit TensoropsLookupCaller(const std::string& address)
      : client_(Must(Client::Create({.addresses = {address}}))) {}

  void LoadTable() const {
    const MapSpec spec{{DType::kInt64}, {DType::kFloat, {kRowFloats}}};
    ImportStream stream = Must(client_.ImportMap({.map_name = kMapName, .spec = spec}));
    ForEachTableBatch([&](const MapEntries& rows) { Must(stream.Write(rows)); });
    Must(stream.Commit());
  }

  void Call() override {
    values_ = Must(client_.BatchLookup(kMapName, Tensor::Vector<int64_t>(keys_))).values;
  }

 private:
  static constexpr char kMapName[] = "items";

  std::string_view answer() const override { return values_.bytes(); }

  const Client client_;
  Tensor values_;
};

// Redis at its best: keys are their 8 raw bytes, a row is one binary string, and hiredis copies
// each row straight into the answer, where by default it would allocate two objects for it.
class RedisLookupCaller final : public LookupCaller {
 public:
  explicit RedisLookupCaller(int port) : redis_(redisConnect("127.0.0.1", port), redisFree) {
    if (redis_ == nullptr || redis_->err != 0) throw std::runtime_error("cannot connect to Redis");
    redisReader& reader = *redis_->reader;
    reader.maxbuf = 0;
    reader.privdata = this;
    functions_ = *reader.fn;
    create_string_ = std::exchange(functions_.createString, TakeString);
    reader.fn = &functions_;
  }

  void LoadTable() {
    ForEachTableBatch([&](const MapEntries& rows) {
      Start("MSET");
      for (size_t i = 0; i < rows.keys.size(); ++i) {
        Add(rows.keys.bytes().substr(i * sizeof(int64_t), sizeof(int64_t)));
        Add(rows.values.bytes().substr(i * kRowBytes, kRowBytes));
      }
      Send();
    });
  }

  void Call() override {
    Start("MGET");
    for (const int64_t& key : keys_) Add({reinterpret_cast<const char*>(&key), sizeof key});
    values_.clear();
    Send();
  }

 private:
  // hiredis passes an element's result only to its own test for null, and frees the array alone.
  static void* TakeString(const redisReadTask* task, char* bytes, size_t size) {
    auto* const self = static_cast<RedisLookupCaller*>(task->privdata);
    if (task->parent == nullptr) return self->create_string_(task, bytes, size);
    self->values_.append(bytes, size);
    return self;
  }

  void Start(std::string_view command) {
    arguments_ = {command.data()};
    sizes_ = {command.size()};
  }

  void Add(std::string_view argument) {
    arguments_.push_back(argument.data());
    sizes_.push_back(argument.size());
  }

  void Send() {
    const std::unique_ptr<redisReply, decltype(&freeReplyObject)> reply(
        static_cast<redisReply*>(redisCommandArgv(redis_.get(), static_cast<int>(sizes_.size()),
                                                  arguments_.data(), sizes_.data())),
        freeReplyObject);
    if (reply == nullptr) throw std::runtime_error(redis_->errstr);
    if (reply->type == REDIS_REPLY_ERROR) throw std::runtime_error(reply->str);
  }

  std::string_view answer() const override { return values_; }

  // Before the connection, which uses them until it is freed.
  redisReplyObjectFunctions functions_ = {};
  decltype(functions_.createString) create_string_ = nullptr;
  const std::unique_ptr<redisContext, decltype(&redisFree)> redis_;
  std::vector<const char*> arguments_;
  std::vector<size_t> sizes_;
  std::string values_;
};

}  // namespace tensorops::bench
