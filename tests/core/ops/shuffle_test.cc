#include "core/ops/shuffle.h"

#include <Random123/philox.h>
#include <Random123/threefry.h>

#include <cstring>
#include <numeric>
#include <random>

#include "core/base/bytes.h"
#include "core/cpu/random.h"
#include "tests/core/ops/contexts.h"

namespace tensorops {
namespace {

using cpu::RandomStream;
using Cipher = RandomStream::Cipher;

// From Random123, the library of the ciphers' authors.
uint32_t ReferenceWord(const RandomStream& stream, size_t position) {
  const auto word = [](__uint128_t value, int index) {
    return static_cast<uint32_t>(value >> (32 * index));
  };
  if (stream.cipher == Cipher::kThreeFry2x32) {
    const uint64_t counter = stream.counter[0] + position / 2;
    return threefry2x32_R(20, {{word(counter, 0), word(counter, 1)}},
                          {{word(stream.key, 0), word(stream.key, 1)}})
        .v[position % 2];
  }
  const __uint128_t counter =
      (__uint128_t{stream.counter[1]} << 64) + stream.counter[0] + position / 4;
  return philox4x32_R(10,
                      {{word(counter, 0), word(counter, 1), word(counter, 2), word(counter, 3)}},
                      {{word(stream.key, 0), word(stream.key, 1)}})
      .v[position % 4];
}

uint32_t ReferencePartner(const RandomStream& stream, size_t rows, size_t row) {
  return row + ReferenceWord(stream, row) % (rows - row);
}

std::vector<int64_t> ReferenceOrder(const RandomStream& stream, size_t rows) {
  std::vector<int64_t> order(rows);
  std::iota(order.begin(), order.end(), 0);
  for (size_t row = 0; row + 1 < rows; ++row) {
    std::swap(order[row], order[ReferencePartner(stream, rows, row)]);
  }
  return order;
}

class ShuffleTest : public OpTest {
 protected:
  // Each word of the counter is as likely as not to carry within a few blocks.
  RandomStream DrawStream() {
    const auto word = [&](uint32_t near_carry) -> uint64_t {
      return random_() % 2 == 0 ? near_carry : static_cast<uint32_t>(random_());
    };
    const uint64_t lowest = word(~0U - random_() % 40);
    return {random_() % 2 == 0 ? Cipher::kPhilox4x32 : Cipher::kThreeFry2x32,
            random_(),
            {word(~0U) << 32 | lowest, word(~0U) << 32 | word(~0U)}};
  }

  void ExpectReferenceShuffle(int64_t rows, int64_t row_bytes) {
    SCOPED_TRACE(fmt::format("{} rows of {} bytes", rows, row_bytes));
    std::string table(RoundUp((rows + 1) * row_bytes, sizeof(uint64_t)), '\0');
    for (size_t at = 0; at < table.size(); at += sizeof(uint64_t)) {
      const uint64_t bits = random_();
      std::memcpy(&table[at], &bits, sizeof bits);
    }
    table.resize((rows + 1) * row_bytes);
    // One row into the buffer, so that odd widths are misaligned.
    const Tensor value =
        Must(Tensor::FromBytes(DType::kUint8, {rows + 1, row_bytes}, table)).Rows(1, rows);

    const RandomStream stream = DrawStream();
    const std::vector<int64_t> order = ReferenceOrder(stream, rows);
    std::string shuffled;
    for (const int64_t row : order) shuffled += value.bytes().substr(row * row_bytes, row_bytes);
    const Tensor expected = Must(Tensor::FromBytes(DType::kUint8, value.shape(), shuffled));

    ShuffleOptions options = {.key = {stream.key},
                              .counter = {stream.counter[0], stream.counter[1]},
                              .alg = stream.cipher == Cipher::kPhilox4x32
                                         ? RngAlgorithm::kPhilox
                                         : RngAlgorithm::kThreeFry};
    OnEveryBackend([&](OpContext& context) {
      for (const bool return_permutation : {false, true}) {
        options.return_permutation = return_permutation;
        const ShuffleResult result = Must(StatelessShuffle(context, value, options));
        EXPECT_EQ(result.output, expected);
        EXPECT_EQ(result.permutation,
                  return_permutation ? std::optional(Vec(order)) : std::nullopt);
      }
    });
  }

  absl::Status StatusWith(const ShuffleOptions& options) {
    return StatelessShuffle(plain_, Vec<int32_t>({1, 2, 3}), options).status();
  }

  std::mt19937_64 random_{1};
  const ShuffleOptions seeded_ = {.seed = {1, 2}};
  const ShuffleOptions with_permutation_ = {.seed = {1, 2}, .return_permutation = true};
};

TEST_F(ShuffleTest, StreamsMatchRandom123AndStayInBounds) {
  constexpr uint32_t kSentinel = 0xdeadbeef;
  for (size_t count = 0; count < 200; ++count) {
    const RandomStream stream = DrawStream();
    const size_t first = 4 * (random_() % 10);
    std::vector<uint32_t> expected(count + 2, kSentinel);
    for (size_t i = 0; i < count; ++i) expected[i + 1] = ReferenceWord(stream, first + i);
    OnEveryBackend([&](OpContext&) {
      std::vector<uint32_t> words(count + 2, kSentinel);
      cpu::RandomWords(stream, first, std::span(words).subspan(1, count));
      EXPECT_EQ(words, expected);
    });
  }
}

TEST_F(ShuffleTest, PartnersAreExactUpToTheMostRows) {
  for (const size_t rows : {1004, 1 << 16, (1 << 24) + 4, (1 << 30) + 4, 0x7ffffffc}) {
    for (const size_t first : {size_t{0}, rows - 1004}) {
      const RandomStream stream = DrawStream();
      std::vector<uint32_t> expected(1003);
      for (size_t i = 0; i < expected.size(); ++i) {
        expected[i] = ReferencePartner(stream, rows, first + i);
      }
      OnEveryBackend([&](OpContext&) {
        std::vector<uint32_t> partners(expected.size());
        cpu::DrawSwapPartners(stream, rows, first, partners);
        EXPECT_EQ(partners, expected);
      });
    }
  }
}

TEST_F(ShuffleTest, MatchesTheReferenceForEveryRowSize) {
  for (const int64_t rows : {1, 2, 3, 49, 2049, 2050, 5003}) {
    for (const int64_t row_bytes : {1, 2, 3, 4, 8, 12, 16, 32, 100, 777}) {
      ExpectReferenceShuffle(rows, row_bytes);
    }
  }
}

TEST_F(ShuffleTest, MatchesTheReferenceOnLargeTables) {
  ExpectReferenceShuffle(140'001, 4);
  ExpectReferenceShuffle(3, 600'001);
  ExpectReferenceShuffle(66'001, 256);
}

TEST_F(ShuffleTest, IgnoresSurplusCounterElements) {
  const Tensor value = Vec<int32_t>({0, 1, 2, 3, 4, 5, 6, 7, 8, 9});
  EXPECT_EQ(Must(StatelessShuffle(plain_, value, {.key = {1}, .counter = {2, 3, 4}})).output,
            Vec<int32_t>({4, 7, 1, 8, 9, 6, 5, 2, 3, 0}));
  const ShuffleOptions three_fry = {.key = {1}, .counter = {2}, .alg = RngAlgorithm::kThreeFry};
  EXPECT_EQ(Must(StatelessShuffle(plain_, value, three_fry)).output,
            Vec<int32_t>({4, 1, 5, 0, 7, 8, 6, 9, 3, 2}));
}

TEST_F(ShuffleTest, StringsOutliveTheInput) {
  const std::string text(100, 'x');
  const Tensor output =
      Must(StatelessShuffle(plain_, Vec<std::string_view>({text, text}), seeded_)).output;
  const Tensor in_the_freed_memory = Vec<std::string_view>({std::string(200, 'y')});
  EXPECT_EQ(output.values<std::string_view>()[0], text);
  EXPECT_EQ(output.values<std::string_view>()[1], text);
}

TEST_F(ShuffleTest, UnchangedValuesHaveTheIdentityPermutation) {
  EXPECT_EQ(
      Must(StatelessShuffle(plain_, Shaped<float>({3, 0}, {}), with_permutation_)).permutation,
      Vec<int64_t>({0, 1, 2}));
  EXPECT_EQ(Must(StatelessShuffle(plain_, Tensor::Scalar(1), with_permutation_)).permutation,
            Vec<int64_t>({}));
}

TEST_F(ShuffleTest, HugeShapesWithoutElementsAreInstantOrRefused) {
  const Tensor hollow = Shaped<float>({int64_t{1} << 40, 0}, {});
  EXPECT_EQ(Must(StatelessShuffle(limited_, hollow, seeded_)).output, hollow);
  EXPECT_THAT(StatelessShuffle(limited_, hollow, with_permutation_), IsTooLarge("permutation"));
}

TEST_F(ShuffleTest, ChargesItsOutputAndItsOrder) {
  EXPECT_THAT(StatelessShuffle(limited_, Vec(std::vector<float>(kLimit)), seeded_),
              IsTooLarge("output"));
  EXPECT_THAT(StatelessShuffle(limited_, Shaped({1000, 3}, std::vector<uint8_t>(3000)), seeded_),
              IsTooLarge("order"));
}

TEST_F(ShuffleTest, NamesTheOptionThatIsWrong) {
  for (const int alg : {-2, 99}) {
    EXPECT_THAT(StatusWith({.seed = {1, 2}, .alg = static_cast<RngAlgorithm>(alg)}),
                IsInvalid(fmt::format("alg is {}", alg)));
  }
  EXPECT_THAT(StatusWith({.seed = {1, 2, 3}}), IsInvalid("seed has 3 elements, but needs 2"));
  EXPECT_THAT(StatusWith({.counter = {1, 2}}), IsInvalid("key has 0 elements, but needs 1"));
  EXPECT_THAT(StatusWith({.key = {1, 2}, .counter = {1, 2}}), IsInvalid("key has 2 elements"));
  EXPECT_THAT(StatusWith({.key = {1}, .counter = {1}}),
              IsInvalid("counter has 1 elements, but Philox needs 2"));
  EXPECT_THAT(StatusWith({.key = {1}, .alg = RngAlgorithm::kThreeFry}),
              IsInvalid("counter has 0 elements, but ThreeFry needs 1"));
  EXPECT_THAT(StatusWith({}), IsInvalid("either seed, or key and counter"));
  EXPECT_THAT(StatusWith({.seed = {1, 2}, .key = {1}}), IsInvalid("2 elements of seed, 1 of key"));
  EXPECT_OK(StatusWith(seeded_));
}

TEST_F(ShuffleTest, StopsSwappingWhenCancelled) {
  EXPECT_THAT(StatelessShuffle(cancelled_, Vec(std::vector<uint8_t>(200'000)), seeded_),
              IsCancelled());
}

}  // namespace
}  // namespace tensorops
