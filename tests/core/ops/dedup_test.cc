#include "core/ops/dedup.h"

#include <array>
#include <limits>
#include <numeric>
#include <random>

#include "tests/core/ops/contexts.h"

namespace tensorops {
namespace {

using Tuple = std::vector<Tensor>;

constexpr int32_t kMostInt32 = std::numeric_limits<int32_t>::max();

Tensor Mask(const std::vector<int32_t>& kinds_and_spans) {
  return Shaped({static_cast<int64_t>(kinds_and_spans.size() / 2), 2}, kinds_and_spans);
}
Tensor Ints(const std::vector<int32_t>& values) { return Vec(values); }
Tensor FloatVector(const std::vector<float>& values) { return Vec(values); }

// Cuts each vector into shards first, and then each shard by the mask.
Tuple ReferenceMerge(const std::array<Tensor, 2>& vectors, const std::vector<int32_t>& mask,
                     int32_t cores) {
  Tuple tuple;
  for (int32_t core = 0; core < cores; ++core) {
    std::array<size_t, 2> next = {vectors[0].size() / cores * core,
                                  vectors[1].size() / cores * core};
    for (size_t i = 0; i < mask.size(); i += 2) {
      const size_t length = mask[i + 1] / cores;
      tuple.push_back(vectors[mask[i]].Rows(next[mask[i]], length));
      next[mask[i]] += length;
    }
  }
  return tuple;
}

class DedupTest : public OpTest {
 protected:
  void ExpectRoundTrip(const DedupVectors& vectors, const Tensor& mask, const Tuple& tuple,
                       const DedupOptions& options = {}) {
    EXPECT_EQ(Must(MergeDedupData(plain_, vectors, mask, options)), tuple);
    const DedupVectors split = Must(SplitDedupData(threaded_, tuple, mask, options));
    EXPECT_EQ(split.integer_tensor, vectors.integer_tensor);
    EXPECT_EQ(split.float_tensor, vectors.float_tensor);
  }

  absl::Status Merge(const DedupVectors& vectors, const Tensor& mask,
                     const DedupOptions& options = {}) {
    return MergeDedupData(limited_, vectors, mask, options).status();
  }
  absl::Status Split(const Tuple& tuple, const Tensor& mask, const DedupOptions& options = {}) {
    return SplitDedupData(limited_, tuple, mask, options).status();
  }

  ThreadPool pool_{"test", 3};
  OpContext threaded_{&pool_};
  const DedupVectors empty_ = {Ints({}), FloatVector({})};
  const DedupVectors vectors_ = {Ints({1, 2, 3}), FloatVector({0.1})};
  const Tensor mask_ = Mask({0, 2, 1, 1, 0, 1});
  const Tuple tuple_ = {Ints({1, 2}), FloatVector({0.1}), Ints({3})};
};

TEST_F(DedupTest, DocumentedExample) { ExpectRoundTrip(vectors_, mask_, tuple_); }

TEST_F(DedupTest, ShardedExample) {
  ExpectRoundTrip(
      {Ints({1, 2, 3, 4}), FloatVector({0.5, 0.6})}, Mask({0, 2, 1, 2, 0, 2}),
      {Ints({1}), FloatVector({0.5}), Ints({2}), Ints({3}), FloatVector({0.6}), Ints({4})},
      {.spmd_cores = 2});
}

TEST_F(DedupTest, AbsentKindsFallBackToUint32AndFloat) {
  ExpectRoundTrip({Vec<uint32_t>({}), FloatVector({})}, Mask({}), {});
  ExpectRoundTrip({Vec<uint32_t>({}), FloatVector({})}, Ints({}), {});
  ExpectRoundTrip({Ints({7}), FloatVector({})}, Mask({0, 0, 0, 1}), {Ints({}), Ints({7})});
}

TEST_F(DedupTest, RandomTuplesMatchTheReferenceAndRoundTrip) {
  constexpr std::array kIntegers = {DType::kInt32, DType::kInt64, DType::kUint32, DType::kUint64};
  constexpr std::array kFloats = {DType::kHalf, DType::kBfloat16, DType::kFloat};
  std::mt19937 random(1);
  const auto random_vector = [&](DType dtype, int64_t size) {
    std::string bytes(size * ElementBytes(dtype), '\0');
    for (char& byte : bytes) byte = static_cast<char>(random());
    return Must(Tensor::FromBytes(dtype, {size}, bytes));
  };
  for (size_t trial = 0; trial < 200; ++trial) {
    SCOPED_TRACE(trial);
    const auto cores = static_cast<int32_t>(1 + random() % 4);
    std::vector<int32_t> mask;
    std::array<int64_t, 2> totals = {};
    for (size_t rows = random() % 9; rows > 0; --rows) {
      const auto kind = static_cast<int32_t>(random() % 2);
      const int32_t span = cores * static_cast<int32_t>(random() % 6);
      mask.insert(mask.end(), {kind, span});
      totals[kind] += span;
    }
    const Tensor integers = random_vector(kIntegers[trial % kIntegers.size()], totals[0]);
    const Tensor floats = random_vector(kFloats[trial % kFloats.size()], totals[1]);
    ExpectRoundTrip({integers, floats}, Mask(mask), ReferenceMerge({integers, floats}, mask, cores),
                    {cores, integers.dtype(), floats.dtype()});
  }
}

TEST_F(DedupTest, LongElementsRoundTrip) {
  std::vector<int32_t> values(400'003);
  std::iota(values.begin(), values.end(), 0);
  const Tensor integers = Vec(values);
  ExpectRoundTrip({integers, FloatVector({0.5})}, Mask({0, 3, 0, 200'000, 0, 0, 1, 1, 0, 200'000}),
                  {integers.Rows(0, 3), integers.Rows(3, 200'000), Ints({}), FloatVector({0.5}),
                   integers.Rows(200'003, 200'000)});
}

TEST_F(DedupTest, MergeCopiesNothing) {
  const Tuple tuple = Must(MergeDedupData(plain_, vectors_, mask_, {}));
  EXPECT_EQ(tuple[2].values<int32_t>().data(), &vectors_.integer_tensor.values<int32_t>()[2]);
}

TEST_F(DedupTest, NamesWhatIsWrongWithTheMask) {
  EXPECT_THAT(Merge(empty_, Ints({0, 0})), IsInvalid("tuple_mask is DT_INT32 [2], but must be"));
  EXPECT_THAT(Merge(empty_, Shaped<int64_t>({1, 2}, {0, 0})), IsInvalid("is DT_INT64 [1, 2]"));
  EXPECT_THAT(Merge(empty_, Mask({0, 0, 2, 0})), IsInvalid("tuple_mask[1] has the kind 2"));
  EXPECT_THAT(Split({}, Mask({0, -1})), IsInvalid("tuple_mask[0] has the span -1"));
  EXPECT_THAT(Merge(vectors_, mask_, {.spmd_cores = 2}),
              IsInvalid("tuple_mask[1] has the span 1, but needs a multiple of "
                        "num_cores_per_replica, 2"));
  EXPECT_THAT(Merge(vectors_, mask_, {.spmd_cores = 0}), IsInvalid("num_cores_per_replica is 0"));
}

TEST_F(DedupTest, MergeNeedsVectorsThatTheSpansUseUp) {
  EXPECT_THAT(Merge({Ints({1, 2}), FloatVector({1})}, mask_),
              IsInvalid("integer_tensor has the shape [2], but the spans of tuple_mask need [3]"));
  EXPECT_THAT(Merge({Ints({1, 2, 3}), FloatVector({1, 2})}, mask_),
              IsInvalid("float_tensor has the shape [2]"));
  EXPECT_THAT(Merge({Ints({1, 2, 3}), Tensor::Scalar(1.0F)}, mask_),
              IsInvalid("float_tensor has the shape []"));
  EXPECT_THAT(Merge({Ints({1, 2, 3}), Vec<double>({1})}, mask_),
              IsInvalid("float_tensor is DT_DOUBLE, but must be DT_HALF"));
  EXPECT_THAT(Merge(empty_, Mask({0, kMostInt32, 0, kMostInt32, 0, 2})),
              IsInvalid("need [4294967296]"));
}

TEST_F(DedupTest, SplitChecksEachElement) {
  EXPECT_THAT(Split({tuple_[0]}, mask_), IsInvalid("input has 1 tensors, but needs 3"));
  EXPECT_THAT(Split({tuple_[0], tuple_[1], Ints({3, 4})}, mask_),
              IsInvalid("input[2] is DT_INT32 [2], but integer_type and tuple_mask[2] need "
                        "DT_INT32 [1]"));
  EXPECT_THAT(Split({tuple_[0], tuple_[1], Tensor::Scalar(3)}, mask_),
              IsInvalid("input[2] is DT_INT32 []"));
  EXPECT_THAT(Split({tuple_[0], tuple_[1], Vec<int64_t>({3})}, mask_),
              IsInvalid("input[2] is DT_INT64 [1]"));
  EXPECT_THAT(Split({tuple_[0], Ints({1}), tuple_[2]}, mask_),
              IsInvalid("input[1] is DT_INT32, but must be DT_HALF"));
  EXPECT_THAT(Split(tuple_, mask_, {.float_type = DType::kHalf}), IsInvalid("need DT_HALF [1]"));
  EXPECT_THAT(Split(tuple_, mask_, {.integer_type = DType::kInt8}),
              IsInvalid("integer_type is DT_INT8"));
}

TEST_F(DedupTest, BillionsOfCoresAreInstantOrRefused) {
  const DedupOptions most_cores = {.spmd_cores = kMostInt32};
  EXPECT_OK(Merge(empty_, Mask({}), most_cores));
  EXPECT_OK(Split({}, Mask({}), most_cores));
  EXPECT_THAT(Merge(empty_, Mask({0, 0}), most_cores), IsTooLarge("output"));
  EXPECT_THAT(Split({}, Mask({0, 0}), most_cores), IsInvalid("but needs 2147483647"));
}

TEST_F(DedupTest, SplitChargesItsVectors) {
  EXPECT_THAT(Split({FloatVector(std::vector<float>(kLimit))}, Mask({1, kLimit})),
              IsTooLarge("float_tensor"));
}

TEST_F(DedupTest, StopsWhenCancelled) {
  const DedupOptions options = {.spmd_cores = 5000};
  EXPECT_THAT(MergeDedupData(cancelled_, empty_, Mask({0, 0}), options), IsCancelled());
  EXPECT_THAT(SplitDedupData(cancelled_, Tuple(5000, Ints(std::vector<int32_t>(100))),
                             Mask({0, 500'000}), options),
              IsCancelled());
}

}  // namespace
}  // namespace tensorops
