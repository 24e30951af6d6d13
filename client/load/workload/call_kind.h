#pragma once

#include <absl/status/statusor.h>
#include <algorithm>
#include <functional>
#include <utility>
#include <vector>
#include "client/load/measures/histogram.h"
#include "client/load/workload/maps.h"
#include "client/load/workload/random.h"
#include "tensorops/client.h"
#include "tensorops/tensor.h"

// The interface of each kind of call in a workload, and helpers that build requests.
namespace tensorops::load {

enum class Answer { kUnchecked, kRight, kWrong };

struct Outcome {
  // Taken before the answer is checked.
  Clock::time_point time;
  absl::Status status = {};
  Answer answer = Answer::kUnchecked;
};

using OnOutcome = std::function<void(const Outcome&)>;
// Sends a request that has been built. `on_outcome` runs once, as a Future's callback does.
using Send = std::function<void(const AsyncClient&, OnOutcome on_outcome)>;

// Builds one request; `check` says whether to verify its reply. Thread-safe, and must outlive its
// calls.
using Builder = std::function<Send(Random&, bool check)>;

// Runs a named pipeline, whether or not it uses the client for that.
using RunNamed = std::function<void(const AsyncClient&, const std::string& name, int64_t version,
                                    const ByName<Tensor>& inputs,
                                    std::function<void(const ResultOf<VersionedResult>&)> done)>;

inline void RunByGrpc(const AsyncClient& client, const std::string& name, int64_t version,
                      const ByName<Tensor>& inputs,
                      std::function<void(const ResultOf<VersionedResult>&)> done) {
  client.RunPipelineVersion(name, version, inputs).OnDone(std::move(done));
}

struct CallKind {
  Builder build;
  // About how much memory a call in flight holds.
  size_t bytes = 0;
};

template <typename T, typename IsRight>
void Watch(const Future<T>& reply, bool check, IsRight is_right, OnOutcome on_outcome) {
  reply.OnDone([check, is_right = std::move(is_right),
                on_outcome = std::move(on_outcome)](const ResultOf<T>& result) {
    Outcome outcome{.time = Clock::now(), .status = result.status()};
    if (check && result.ok()) outcome.answer = is_right(*result) ? Answer::kRight : Answer::kWrong;
    on_outcome(outcome);
  });
}

// The random tensors that requests are made of.

template <typename T, typename Distribution>
std::vector<T> DrawVector(int64_t size, Distribution distribution, Random& random) {
  std::vector<T> values(static_cast<size_t>(size));
  for (T& value : values) value = distribution(random);
  return values;
}

inline Tensor DrawFloats(int64_t size, Random& random) {
  return Tensor::Vector<float>(DrawVector<float>(size, std::normal_distribution<float>(), random));
}

// Powers of two, as PooledSyntheticValues needs.
inline Tensor DrawWeights(int64_t size, Random& random) {
  const auto weight = [](Random& from) { return 0.25F * static_cast<float>(1 << from() % 4); };
  return Tensor::Vector<float>(DrawVector<float>(size, weight, random));
}

inline std::vector<float> DrawBoundaries(int64_t count, Random& random) {
  std::vector<float> boundaries =
      DrawVector<float>(count, std::normal_distribution<float>(), random);
  std::sort(boundaries.begin(), boundaries.end());
  return boundaries;
}

class KeyDrawer {
 public:
  KeyDrawer(TargetMap map, double zipf) : map_(std::move(map)), ranks_(map_.rows, zipf) {}

  const TargetMap& map() const { return map_; }

  Tensor Draw(int64_t count, Random& random) const {
    // A prime above any count of rows. It keeps the popular rows from being neighbours in memory.
    constexpr uint64_t kScatter = 2'654'435'761;
    std::vector<uint64_t> rows(static_cast<size_t>(count));
    for (uint64_t& row : rows) row = ranks_.Draw(random) * kScatter % map_.rows;
    return map_.keys_of(rows);
  }

 private:
  TargetMap map_;
  Zipf ranks_;
};

// Random data for one input of a pipeline. Drawing keys for each call would cost more than serving
// them, so each call takes a slice, at a random offset, of data that was drawn in advance.
class InputPool {
 public:
  // How many elements to draw beyond one call's, for each of a pipeline's `inputs`.
  static int64_t ExtraElements(size_t inputs) {
    return std::min<int64_t>(1 << 18, (1 << 23) / static_cast<int64_t>(inputs));
  }

  // A slice is `rows` of the first axis of `all`, and must have as many elements as `shape`.
  InputPool(Tensor all, int64_t rows, Shape shape)
      : all_(std::move(all)), rows_(static_cast<size_t>(rows)), shape_(std::move(shape)) {}

  Tensor Take(Random& random) const {
    const size_t starts = static_cast<size_t>(all_.shape()[0]) - rows_ + 1;
    return *all_.Rows(random() % starts, rows_).Reshape(shape_);
  }

 private:
  Tensor all_;
  size_t rows_;
  Shape shape_;
};

}  // namespace tensorops::load
