#include "client/load/workload/workload.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "client/formats/format.h"
#include "client/load/workload/call_kind.h"
#include "client/load/workload/pipelines.h"
#include "client/load/workload/synthetic_rows.h"
#include "core/base/status.h"
#include "core/ops/bucketize.h"
#include "core/ops/dedup.h"
#include "core/ops/preprocessing/ops.h"
#include "core/ops/shuffle.h"
#include "core/tensor/shape.h"

namespace tensorops::load {
namespace {

Tensor DrawIds(int64_t size, Random& random) {
  return Tensor::Vector<int64_t>(
      DrawVector<int64_t>(size, std::uniform_int_distribution<int64_t>(), random));
}

Tensor DrawWords(int64_t size, Random& random) {
  const auto word = [](Random& from) { return fmt::format("{:x}", from() >> 16); };
  const std::vector<std::string> words = DrawVector<std::string>(size, word, random);
  return Tensor::Vector<std::string_view>(
      std::vector<std::string_view>(words.begin(), words.end()));
}

// Each example is a request of a stateless op, with the answer that the ops in this process give.

struct BucketizeExample {
  absl::Status Draw(const CallPlan& plan, Random& random, OpContext& context) {
    input = DrawFloats(plan.size, random);
    boundaries = DrawBoundaries(plan.boundaries, random);
    ASSIGN_OR_RETURN(answer, Bucketize(context, input, boundaries));
    return absl::OkStatus();
  }
  auto Start(const AsyncClient& client) const { return client.Bucketize(input, boundaries); }
  bool IsRight(const Tensor& reply) const { return reply == answer; }

  Tensor input;
  std::vector<float> boundaries;
  Tensor answer;
};

struct ShuffleExample {
  absl::Status Draw(const CallPlan& plan, Random& random, OpContext& context) {
    value = DrawIds(plan.size, random);
    options.seed = DrawVector<int64_t>(2, std::uniform_int_distribution<int64_t>(), random);
    ASSIGN_OR_RETURN(answer, StatelessShuffle(context, value, options));
    return absl::OkStatus();
  }
  auto Start(const AsyncClient& client) const { return client.StatelessShuffle(value, options); }
  bool IsRight(const ShuffleResult& reply) const { return reply.output == answer.output; }

  Tensor value;
  ShuffleOptions options;
  ShuffleResult answer;
};

struct DedupExample {
  // The tuple's elements share `size` evenly, and alternate between integers and floats.
  absl::Status Draw(const CallPlan& plan, Random& random, OpContext& context) {
    constexpr int64_t kTupleSize = 8;
    std::vector<int32_t> rows;
    int64_t totals[2] = {};
    for (int32_t row = 0; row < kTupleSize; ++row) {
      const auto span = static_cast<int32_t>((plan.size + row) / kTupleSize);
      rows.insert(rows.end(), {row % 2, span});
      totals[row % 2] += span;
    }
    ASSIGN_OR_RETURN(mask, Tensor::Vector<int32_t>(rows).Reshape({kTupleSize, 2}));
    vectors = {DrawIds(totals[0], random), DrawFloats(totals[1], random)};
    ASSIGN_OR_RETURN(tuple, MergeDedupData(context, vectors, mask, {}));
    return absl::OkStatus();
  }

  Tensor mask;
  DedupVectors vectors;
  std::vector<Tensor> tuple;
};

struct MergeExample : DedupExample {
  auto Start(const AsyncClient& client) const { return client.MergeDedupData(vectors, mask); }
  bool IsRight(const std::vector<Tensor>& reply) const { return reply == tuple; }
};

struct SplitExample : DedupExample {
  auto Start(const AsyncClient& client) const { return client.SplitDedupData(tuple, mask); }
  bool IsRight(const DedupVectors& reply) const {
    return reply.integer_tensor == vectors.integer_tensor &&
           reply.float_tensor == vectors.float_tensor;
  }
};

// Hash and Cross take strings and ids, Encode indices, and the others floats.
struct PreprocessingExample {
  absl::Status Draw(const CallPlan& plan, Random& random, OpContext& context) {
    constexpr int64_t kBins = 1'000'000;
    const Tensor ids = DrawIds(plan.size, random);
    const Tensor floats = DrawFloats(plan.size, random);
    const Tensor first = DrawFloats(1, random);
    const Tensor second = DrawWeights(1, random);
    // Gives the same arguments to the op here and to the client's call of it.
    const auto use = [&](auto op, auto call, const auto&... arguments) -> absl::Status {
      start = [=](const AsyncClient& client) { return (client.*call)(arguments...); };
      ASSIGN_OR_RETURN(answer, op(context, arguments...));
      return absl::OkStatus();
    };
    switch (plan.op) {
      case Op::kHash:
        return use(Hash, &AsyncClient::Hash, DrawWords(plan.size, random),
                   HashOptions{.num_bins = kBins});
      case Op::kCross:
        return use(Cross, &AsyncClient::Cross, std::vector{DrawWords(plan.size, random), ids},
                   kBins);
      case Op::kNormalize:
        return use(Normalize, &AsyncClient::Normalize, floats, first, second);
      case Op::kRescale:
        return use(Rescale, &AsyncClient::Rescale, floats, first, second);
      case Op::kEncode: {
        const std::uniform_int_distribution<int64_t> tokens(0, plan.num_tokens - 1);
        return use(Encode, &AsyncClient::Encode,
                   Tensor::Vector<int64_t>(DrawVector<int64_t>(plan.size, tokens, random)),
                   plan.num_tokens, EncodeMode::kOneHot);
      }
      case Op::kConcat:
        return use(Concat, &AsyncClient::Concat, std::vector{floats, DrawFloats(plan.size, random)},
                   true);
      default:
        return use(Cast, &AsyncClient::Cast, floats, DType::kHalf);
    }
  }
  auto Start(const AsyncClient& client) const { return start(client); }
  bool IsRight(const Tensor& reply) const { return reply == answer; }

  std::function<Future<Tensor>(const AsyncClient&)> start;
  Tensor answer;
};

// Requests are drawn in advance, so that building one costs less than serving it. There are
// several, so that a reply that reaches the wrong caller is a wrong answer.
template <typename Example>
absl::StatusOr<CallKind> BuildFromExamples(const CallPlan& plan, Random& random) {
  constexpr int64_t kElementsInAll = 1 << 20;
  const int64_t elements = plan.size * (plan.op == Op::kEncode ? plan.num_tokens : 1);
  const auto examples = std::make_shared<std::vector<Example>>(
      std::clamp<int64_t>(kElementsInAll / (elements + plan.boundaries), 2, 64));
  for (Example& example : *examples) {
    OpContext context;
    RETURN_IF_ERROR(example.Draw(plan, random, context));
  }
  const auto build = [examples](Random& random, bool check) -> Send {
    const Example* const example = &(*examples)[random() % examples->size()];
    return [example, check](const AsyncClient& client, OnOutcome on_outcome) {
      const auto is_right = [example](const auto& reply) { return example->IsRight(reply); };
      Watch(example->Start(client), check, is_right, std::move(on_outcome));
    };
  };
  return CallKind{build, static_cast<size_t>(elements) * sizeof(int64_t) +
                             static_cast<size_t>(plan.boundaries) * sizeof(float)};
}

// Keys are drawn afresh for each call: a few reused batches would stay in the server's CPU caches.
Tensor DrawLookupKeys(const CallPlan& plan, const KeyDrawer& drawer, Random& random) {
  if (!plan.combiner) return drawer.Draw(plan.size, random);
  const Tensor keys = drawer.Draw(plan.size * plan.bag_size, random);
  return *keys.Reshape(Concatenate({plan.size, plan.bag_size}, cli::RowSpec(keys).shape));
}

Builder BuildLookups(const CallPlan& plan, const TargetMap& target) {
  return [plan, drawer = KeyDrawer(target, plan.zipf)](Random& random, bool check) -> Send {
    BatchLookupOptions options;
    if (plan.combiner) {
      options.pooling = Pooling{.combiner = *plan.combiner, .arithmetic = plan.arithmetic};
      if (plan.weighted) {
        options.pooling->weights =
            *DrawWeights(plan.size * plan.bag_size, random).Reshape({plan.size, plan.bag_size});
      }
    }
    return [&map = drawer.map(), keys = DrawLookupKeys(plan, drawer, random),
            options = std::move(options), check](const AsyncClient& client, OnOutcome on_outcome) {
      const auto is_right = [&map, keys, pooling = options.pooling](const LookupResult& reply) {
        const int64_t width = *map.synthetic_width;
        return reply.values == (pooling
                                    ? PooledSyntheticValues(keys, width, map.encoding, *pooling)
                                    : SyntheticValues(keys.values<int64_t>(), width, map.encoding));
      };
      Watch(client.BatchLookup(map.name, keys, options), check && map.synthetic_width, is_right,
            std::move(on_outcome));
    };
  };
}

// Each writes the values that its keys already have, so lookups beside it can still be checked.
Builder BuildInserts(const CallPlan& plan, const TargetMap& target) {
  return [size = plan.size, drawer = KeyDrawer(target, plan.zipf)](Random& random, bool) -> Send {
    const TargetMap& map = drawer.map();
    const Tensor keys = drawer.Draw(size, random);
    const Tensor values =
        SyntheticValues(keys.values<int64_t>(), *map.synthetic_width, map.encoding);
    return [&map, keys, values](const AsyncClient& client, OnOutcome on_outcome) {
      client.BatchInsert(map.name, keys, values)
          .OnDone([on_outcome = std::move(on_outcome)](const absl::Status& status) {
            on_outcome({.time = Clock::now(), .status = status});
          });
    };
  };
}

size_t MapCallBytes(const CallPlan& plan, const TargetMap& map) {
  const size_t bag_bytes = plan.combiner ? static_cast<size_t>(plan.bag_size) * sizeof(int64_t) : 0;
  return static_cast<size_t>(plan.size) * (map.row_bytes + bag_bytes);
}

absl::StatusOr<CallKind> MakeKind(const CallPlan& plan, const std::vector<TargetMap>& maps,
                                  std::span<const Client> servers, const RunNamed& run,
                                  const Controls& controls, Random& random) {
  switch (plan.op) {
    case Op::kBucketize:
      return BuildFromExamples<BucketizeExample>(plan, random);
    case Op::kShuffle:
      return BuildFromExamples<ShuffleExample>(plan, random);
    case Op::kMergeDedup:
      return BuildFromExamples<MergeExample>(plan, random);
    case Op::kSplitDedup:
      return BuildFromExamples<SplitExample>(plan, random);
    case Op::kHash:
    case Op::kCross:
    case Op::kNormalize:
    case Op::kRescale:
    case Op::kEncode:
    case Op::kConcat:
    case Op::kCast:
      return BuildFromExamples<PreprocessingExample>(plan, random);
    case Op::kLookup:
    case Op::kInsert: {
      const TargetMap& map = maps[plan.maps.front()];
      return CallKind{plan.op == Op::kLookup ? BuildLookups(plan, map) : BuildInserts(plan, map),
                      MapCallBytes(plan, map)};
    }
    case Op::kDlrm:
      return BuildDlrmCalls(plan, maps, random);
    case Op::kPipeline:
      return BuildServerPipelineCalls(plan, servers, run, controls, random);
  }
  return absl::InternalError("unknown op");
}

}  // namespace

absl::StatusOr<Workload> Workload::Create(const Scenario& scenario,
                                          const std::vector<TargetMap>& maps,
                                          std::span<const Client> servers, const RunNamed& run,
                                          const Controls& controls) {
  Workload workload;
  Random random;
  double weight_sum = 0;
  for (const CallPlan& plan : scenario.calls) {
    ASSIGN_OR_RETURN(CallKind kind, MakeKind(plan, maps, servers, run, controls, random));
    workload.builders_.push_back(std::move(kind.build));
    weight_sum += plan.weight;
    workload.weight_sums_.push_back(weight_sum);
    workload.weighted_bytes_ += plan.weight * static_cast<double>(kind.bytes);
  }
  return workload;
}

Workload::Call Workload::Draw(Random& random) const {
  const double point = std::uniform_real_distribution(0.0, weight_sums_.back())(random);
  const auto kind = static_cast<size_t>(
      std::upper_bound(weight_sums_.begin(), weight_sums_.end() - 1, point) - weight_sums_.begin());
  return {kind, builders_[kind](random, random() % kCheckInterval == 0)};
}

}  // namespace tensorops::load
