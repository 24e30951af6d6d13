#include <bit>
#include <cmath>
#include <limits>
#include <random>

#include "core/maps/local/local_store.h"
#include "core/maps/map_ops.h"
#include "tests/core/ops/contexts.h"
#include "tests/pipeline/plain_pooling.h"
#include "tests/support/tables.h"

namespace tensorops {
namespace {

// A map that has only Lookup, as a remote one does.
class CopyingMap final : public Map {
 public:
  explicit CopyingMap(Map& map) : map_(map) {}
  const MapRecord& record() const override { return map_.record(); }
  absl::StatusOr<MapInfo> Describe(const OpContext& context) const override {
    return map_.Describe(context);
  }
  absl::Status Lookup(OpContext& context, const Column& keys,
                      const LookupOutput& output) const override {
    return map_.Lookup(context, keys, output);
  }
  absl::StatusOr<size_t> Write(const OpContext& context, const Mutation& mutation) override {
    return map_.Write(context, mutation);
  }
  absl::StatusOr<std::unique_ptr<MapCursor>> Scan(const OpContext& context) override {
    return map_.Scan(context);
  }
  absl::StatusOr<Swept> Sweep(const OpContext& context, int64_t cutoff, size_t rows) override {
    return map_.Sweep(context, cutoff, rows);
  }

 private:
  Map& map_;
};

class PooledLookup : public OpTest {
 protected:
  // Row i has the key i, unless `keys` are given.
  void Load(const Tensor& values, const std::optional<Tensor>& keys = {},
            RowEncoding encoding = RowEncoding::kNone) {
    const Tensor all = keys.value_or(KeyRange(0, values.shape()[0]));
    const MapSpec spec = {
        {all.dtype()}, {values.dtype(), Shape(values.shape().begin() + 1, values.shape().end())}};
    ASSERT_OK(Must(store_->BeginImport({}, {"m", spec, true, 0, true}, {encoding}))->Commit({}));
    map_ = Must(store_->Open({}, "m"));
    ASSERT_OK(BatchInsert(plain_, *map_, {all, values}));
  }

  absl::StatusOr<LookupResult> Pool(const Tensor& keys, const Pooling& pooling = {},
                                    const std::optional<Tensor>& fallback = {}) {
    return BatchLookup(plain_, *map_, keys, fallback, counts_, pooling);
  }

  template <typename T, typename Draw>
  void CheckAgainstPlainLoops(Draw draw, RowEncoding encoding = RowEncoding::kNone);

  const std::unique_ptr<MapStore> store_ =
      Must(OpenLocalStore({.max_bytes = size_t{1} << 30, .max_maps = 4}));
  std::shared_ptr<Map> map_;
  LookupCounts counts_;
  std::mt19937 random_{7};
};

template <typename T, typename Draw>
void PooledLookup::CheckAgainstPlainLoops(Draw draw, RowEncoding encoding) {
  constexpr int64_t kRows = 50;
  constexpr int64_t kSkipped = 3;
  // Among them they take every kind of strip, with vectors of 4, 8 and 16 lanes.
  for (int64_t width : {1, 7, 16, 20, 33, 66, 130, 247, 260, 400}) {
    if (encoding == RowEncoding::kInt4) width += width % 2;
    const auto drawn = [&](int64_t rows) {
      std::vector<T> elements(static_cast<size_t>(rows * width));
      std::generate(elements.begin(), elements.end(), draw);
      return Shaped({rows, width}, elements);
    };
    Load(drawn(kRows), {}, encoding);
    const std::vector<PlainRow> table = StoredRows(*map_);

    // A bag that is longer than any run of rows, and that starts with a run of padding.
    const int64_t longest = width < 20 ? 1500 : 70;
    std::vector<int64_t> splits = {0, 0, longest};
    while (splits.size() < 30)
      splits.push_back(splits.back() + static_cast<int64_t>(random_() % 7));
    splits.push_back(splits.back());
    std::vector<int64_t> keys(static_cast<size_t>(splits.back()));
    for (int64_t& key : keys) key = static_cast<int64_t>(random_() % (kRows + 5));
    std::fill_n(keys.begin(), longest * 3 / 4, kSkipped);
    std::vector<float> weights(keys.size());
    for (float& weight : weights) weight = std::normal_distribution<float>()(random_);
    const Tensor defaults = drawn(std::ssize(keys));

    for (Pooling pooling : EveryPooling(Vec(weights))) {
      pooling.row_splits = Vec(splits);
      if (random_() % 2 == 0) pooling.skip_key = Tensor::Scalar(kSkipped);
      const bool one_default = random_() % 2 == 0;
      std::vector<float> expected;
      for (size_t bag = 0; bag + 1 < splits.size(); ++bag) {
        PlainBag sum(pooling, IsQuantised(encoding), static_cast<size_t>(width));
        for (int64_t i = splits[bag]; i < splits[bag + 1]; ++i) {
          if (pooling.skip_key && keys[i] == kSkipped) continue;
          sum.Add(keys[i] < kRows ? table[keys[i]] : RowOf<T>(defaults, one_default ? 0 : i),
                  pooling.weights ? weights[i] : 1);
        }
        sum.AppendTo(expected);
      }
      const Tensor fallback = one_default ? Must(defaults.Rows(0, 1).Reshape({width})) : defaults;
      const CopyingMap copying(*map_);
      const Map& map = random_() % 2 == 0 ? *map_ : static_cast<const Map&>(copying);
      SCOPED_TRACE(fmt::format("width {}, combiner {}, arithmetic {}, weights {}", width,
                               static_cast<int>(pooling.combiner),
                               static_cast<int>(pooling.arithmetic), pooling.weights.has_value()));
      OnEveryBackend([&](OpContext& context) {
        const LookupResult result =
            Must(BatchLookup(context, map, Vec(keys), fallback, counts_, pooling));
        ASSERT_EQ(result.values, Shaped({std::ssize(splits) - 1, width}, expected));
        for (size_t i = 0; i < keys.size(); ++i) {
          ASSERT_EQ(result.found.values<bool>()[i],
                    keys[i] < kRows && !(pooling.skip_key && keys[i] == kSkipped));
        }
      });
    }
  }
}

TEST_F(PooledLookup, EncodedRowsFollowTheRulesOfEachArithmetic) {
  for (const EncodingFacts& facts : RowEncodings()) {
    SCOPED_TRACE(facts.name);
    CheckAgainstPlainLoops<float>([&] { return std::normal_distribution<float>()(random_); },
                                  facts.encoding);
  }
}

TEST_F(PooledLookup, WeightsThatCancelGiveZeros) {
  Load(Vec<float>({1, 4}));
  const Pooling mean = {.combiner = Combiner::kMean, .weights = Vec<float>({2, -2})};
  EXPECT_EQ(Must(Pool(KeyRange(0, 2), mean)).values, Tensor::Scalar(0.0f));
}

TEST_F(PooledLookup, AMaximumKeepsItsFirstRowUnlessOneIsGreater) {
  const float nan = std::numeric_limits<float>::quiet_NaN();
  Load(Shaped<float>({2, 4}, {nan, -0.0f, -3, -INFINITY, 1, 0, nan, -INFINITY}));
  EXPECT_EQ(Must(Pool(KeyRange(0, 2), {Combiner::kMax})).values,
            Vec<float>({nan, -0.0f, -3, -INFINITY}));
}

TEST_F(PooledLookup, FloatsAreAddedInKeyOrder) {
  CheckAgainstPlainLoops<float>([&] {
    return std::ldexp(std::normal_distribution<float>()(random_), static_cast<int>(random_() % 20));
  });
}

TEST_F(PooledLookup, SubnormalsCountAsZeroGoingInAndComingOut) {
  CheckAgainstPlainLoops<float>(
      [&] { return std::normal_distribution<float>(0, 2)(random_) * kSmallest; });
  volatile float smallest = kSmallest;
  EXPECT_NE(std::bit_cast<uint32_t>(smallest / 2), 0u) << "the thread's mode was not restored";
}

TEST_F(PooledLookup, NarrowFloatsAreWidenedFirst) {
  // Small exponents, so that subnormals are common and nothing is NaN.
  CheckAgainstPlainLoops<Half>([&] { return Half{static_cast<uint16_t>(random_() & 0x8fff)}; });
  CheckAgainstPlainLoops<Bfloat16>(
      [&] { return Bfloat16{static_cast<uint16_t>(random_() & 0x81ff)}; });
}

TEST_F(PooledLookup, EveryHalfKeepsItsValue) {
  std::vector<Half> halves(65536);
  for (size_t bits = 0; bits < halves.size(); ++bits) halves[bits] = {static_cast<uint16_t>(bits)};
  Load(Shaped({1, 65536}, halves));
  OnEveryBackend([&](OpContext& context) {
    const Tensor sums =
        Must(BatchLookup(context, *map_, KeyRange(0, 1), {}, counts_, Pooling())).values;
    for (const Half half : halves) {
      const float sum = sums.values<float>()[half.bits];
      ASSERT_TRUE((half.bits & 0x7fff) > 0x7c00 ? std::isnan(sum) : sum == Widened(half))
          << half.bits;
    }
  });
}

TEST_F(PooledLookup, TheLastAxisIsTheBag) {
  Load(Shaped<float>({3, 1, 2}, {1, 2, 10, 20, 100, 200}));
  EXPECT_EQ(Must(Pool(Shaped<int32_t>({2, 1, 2}, {0, 1, 2, 2}))).values,
            Shaped<float>({2, 1, 1, 2}, {11, 22, 200, 400}));
  EXPECT_EQ(Must(Pool(Shaped<int64_t>({1, 0}, {}), {Combiner::kMean})).values,
            Shaped<float>({1, 1, 2}, {0, 0}));
  EXPECT_EQ(Must(Pool(Shaped<int64_t>({0, 4}, {}))).values.shape(), (Shape{0, 1, 2}));
}

TEST_F(PooledLookup, PaddingNeedsNoDefaultAndIsNeitherHitNorMiss) {
  Load(Vec<float>({1, 4}), Vec<std::string_view>({"a", "b"}));
  const Pooling padded = {.combiner = Combiner::kMean,
                          .skip_key = Tensor::Scalar<std::string_view>("")};
  EXPECT_EQ(Must(Pool(Shaped<std::string_view>({2, 3}, {"a", "", "b", "", "", ""}), padded)).values,
            Vec<float>({2.5, 0}));
  EXPECT_EQ(counts_.hits, 2u);
  EXPECT_EQ(counts_.misses, 0u);
  EXPECT_THAT(Pool(Vec<std::string_view>({"", "a", "c"}), padded),
              Fails(Reason::kKeyAbsent, "keys[2]"));
  EXPECT_EQ(counts_.misses, 1u);
}

TEST_F(PooledLookup, RefusesWhatCannotBePooled) {
  Load(Vec<float>({1, 2}));
  const auto split = [&](const Tensor& splits) {
    return Pool(KeyRange(0, 2), {.row_splits = splits});
  };
  EXPECT_THAT(split(Vec<int32_t>({1, 2})), IsInvalid("runs from 1 to 2"));
  EXPECT_THAT(split(Vec<int64_t>({0, 3})), IsInvalid("from 0 to 2, the number of keys"));
  EXPECT_THAT(split(Vec<int64_t>({0, -1, 2})), IsInvalid("row_splits[1] = -1"));
  EXPECT_THAT(split(Vec<int64_t>({0, 9, 2})), IsInvalid("row_splits[2] = 2 follows 9"));
  EXPECT_THAT(split(Vec<int64_t>({})), IsInvalid("row_splits is DT_INT64 [0]"));
  EXPECT_THAT(split(Vec<float>({0, 2})), IsInvalid("row_splits is DT_FLOAT"));
  EXPECT_THAT(Pool(Shaped<int64_t>({1, 1}, {0}), {.row_splits = Vec<int64_t>({0, 1})}),
              IsInvalid("1-D"));
  EXPECT_THAT(Pool(Tensor::Scalar<int64_t>(0)), IsInvalid("single key"));
  const auto weigh = [&](const Tensor& weights, Combiner combiner = Combiner::kSum) {
    return Pool(KeyRange(0, 2), {combiner, {}, {}, weights, Arithmetic::kPyTorch});
  };
  EXPECT_THAT(weigh(Vec<float>({1})), IsInvalid("the keys need DT_FLOAT [2]"));
  EXPECT_THAT(weigh(Vec<double>({1, 1})), IsInvalid("weights is DT_DOUBLE"));
  EXPECT_THAT(weigh(Vec<float>({1, 1}), Combiner::kMax), IsInvalid("max takes none"));
  EXPECT_THAT(weigh(Vec<float>({1, 1}), Combiner::kMean), IsInvalid("only for the combiner sum"));
  EXPECT_THAT(weigh(Vec<float>({1, 1}), Combiner::kSqrtn), IsInvalid("no combiner sqrtn"));
  EXPECT_THAT(Pool(KeyRange(0, 2), {}, Vec<float>({1, 2, 3})), IsInvalid("[2] for one for each"));
  EXPECT_THAT(Pool(KeyRange(0, 2), {.skip_key = KeyRange(0, 2)}), IsInvalid("skip_key"));
  EXPECT_THAT(BatchLookup(limited_, *map_, Shaped<int64_t>({int64_t{1} << 40, 0}, {}), {}, counts_,
                          Pooling()),
              IsTooLarge("keys"));
  Load(Vec<double>({1, 2}));
  EXPECT_THAT(Pool(KeyRange(0, 2)), IsInvalid("holds DT_DOUBLE"));
}

TEST_F(PooledLookup, AStoreThatMustCopyRowsHoldsOnlyAWindowOfThem) {
  constexpr int64_t kWidth = 16 * 1024;
  std::vector<float> rows(kWidth, 1);
  rows.resize(2 * kWidth, 1000);
  Load(Shaped({2, kWidth}, rows));
  std::vector<int64_t> keys(300);
  keys[70] = keys[299] = 1;
  OpContext limited(nullptr, Budget(5 * kMiB));
  const Tensor sums =
      Must(BatchLookup(limited, CopyingMap(*map_), Shaped({3, 100}, keys), {}, counts_, Pooling()))
          .values;
  EXPECT_EQ(sums.Rows(0, 1), Filled(0, 1, kWidth, 1099).values);
  EXPECT_EQ(sums.Rows(1, 1), Filled(0, 1, kWidth, 100).values);
  EXPECT_EQ(sums.Rows(2, 1), Filled(0, 1, kWidth, 1099).values);
}

TEST_F(PooledLookup, BuildsNoUnpooledRowsAndOneLongBagCanBeCancelled) {
  Load(Filled(0, 2000, 64, 1).values);
  EXPECT_THAT(BatchLookup(limited_, *map_, KeyRange(0, 2000), {}, counts_), IsTooLarge("values"));
  OpContext limited(nullptr, Budget(kLimit));
  EXPECT_EQ(Must(BatchLookup(limited, *map_, KeyRange(0, 2000), {}, counts_, Pooling())).values,
            Vec(std::vector<float>(64, 2000)));
  EXPECT_THAT(BatchLookup(cancelled_, *map_, KeyRange(0, 2000), {}, counts_, Pooling()),
              IsCancelled());
}

}  // namespace
}  // namespace tensorops
