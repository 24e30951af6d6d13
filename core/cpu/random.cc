// The ciphers are those of Salmon et al., "Parallel random numbers: as easy as 1, 2, 3". Each lane
// of a vector encrypts a counter of its own.

#include "core/cpu/random.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/random.cc"
#include <hwy/foreach_target.h>  // Must come before highway.h.

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace tensorops::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using WordTag = hn::ScalableTag<uint32_t>;
using Words = hn::Vec<WordTag>;
using Counter = __uint128_t;
constexpr WordTag kWords;

// Word `index` of `value` in every lane, lowest word first.
HWY_INLINE Words Broadcast(Counter value, int index) {
  return hn::Set(kWords, static_cast<uint32_t>(value >> (32 * index)));
}

// Word `index` of base + offsets. The offsets fit one word, so they carry at most once.
HWY_INLINE Words CounterWord(Counter base, Words offsets, int index) {
  const Words lowest = hn::Add(Broadcast(base, 0), offsets);
  if (index == 0) return lowest;
  return hn::IfThenElse(hn::Lt(lowest, offsets), Broadcast(base + (Counter{1} << 32), index),
                        Broadcast(base, index));
}

HWY_INLINE void MultiplyWide(Words words, uint32_t factor, Words& high, Words& low) {
  const Words factors = hn::Set(kWords, factor);
  const auto even = hn::MulEven(words, factors);
#if HWY_TARGET == HWY_SCALAR
  high = Broadcast(hn::GetLane(even), 1);
  low = Broadcast(hn::GetLane(even), 0);
#else
  const auto odd = hn::MulEven(hn::Shuffle2301(words), factors);
  high = hn::OddEven(hn::BitCast(kWords, odd), hn::BitCast(kWords, hn::ShiftRight<32>(even)));
  low = hn::OddEven(hn::BitCast(kWords, hn::ShiftLeft<32>(odd)), hn::BitCast(kWords, even));
#endif
}

class Philox {
 public:
  static constexpr size_t kBlockWords = 4;

  static HWY_INLINE void Encrypt(uint64_t key, Counter base, Words offsets, uint32_t* blocks) {
    Words x0 = CounterWord(base, offsets, 0);
    Words x1 = CounterWord(base, offsets, 1);
    Words x2 = CounterWord(base, offsets, 2);
    Words x3 = CounterWord(base, offsets, 3);
    Words key0 = Broadcast(key, 0);
    Words key1 = Broadcast(key, 1);
    for (int round = 0; round < 10; ++round) {
      Words high0, low0, high2, low2;
      MultiplyWide(x0, 0xd2511f53, high0, low0);
      MultiplyWide(x2, 0xcd9e8d57, high2, low2);
      x0 = hn::Xor(high2, hn::Xor(x1, key0));
      x1 = low2;
      x2 = hn::Xor(high0, hn::Xor(x3, key1));
      x3 = low0;
      key0 = hn::Add(key0, hn::Set(kWords, 0x9e3779b9));
      key1 = hn::Add(key1, hn::Set(kWords, 0xbb67ae85));
    }
    hn::StoreInterleaved4(x0, x1, x2, x3, kWords, blocks);
  }
};

class ThreeFry {
 public:
  static constexpr size_t kBlockWords = 2;

  static HWY_INLINE void Encrypt(uint64_t key, Counter base, Words offsets, uint32_t* blocks) {
    const auto key0 = static_cast<uint32_t>(key);
    const auto key1 = static_cast<uint32_t>(key >> 32);
    const uint32_t schedule[] = {key0, key1, key0 ^ key1 ^ 0x1bd11bda};
    Words x0 = hn::Add(CounterWord(base, offsets, 0), hn::Set(kWords, key0));
    Words x1 = hn::Add(CounterWord(base, offsets, 1), hn::Set(kWords, key1));
    for (uint32_t injection = 1; injection <= 5; ++injection) {
      if (injection % 2 == 1) {
        Mix<13, 15, 26, 6>(x0, x1);
      } else {
        Mix<17, 29, 16, 24>(x0, x1);
      }
      x0 = hn::Add(x0, hn::Set(kWords, schedule[injection % 3]));
      x1 = hn::Add(x1, hn::Set(kWords, schedule[(injection + 1) % 3] + injection));
    }
    hn::StoreInterleaved2(x0, x1, kWords, blocks);
  }

 private:
  // One round for each leftward rotation.
  template <int... kRotations>
  static HWY_INLINE void Mix(Words& x0, Words& x1) {
    ((x0 = hn::Add(x0, x1), x1 = hn::Xor(hn::RotateRight<32 - kRotations>(x1), x0)), ...);
  }
};

template <typename Cipher>
void Generate(const RandomStream& stream, size_t first, std::span<uint32_t> words) {
  const uint64_t key = stream.key;
  const Counter base =
      (Counter{stream.counter[1]} << 64 | stream.counter[0]) + first / Cipher::kBlockWords;
  const size_t step = Cipher::kBlockWords * hn::Lanes(kWords);
  HWY_ALIGN uint32_t remainder[Cipher::kBlockWords * hn::MaxLanes(kWords)];
  for (size_t i = 0; i < words.size(); i += step) {
    const bool whole = i + step <= words.size();
    Cipher::Encrypt(key, base, hn::Iota(kWords, i / Cipher::kBlockWords),
                    whole ? &words[i] : remainder);
    if (!whole) std::copy_n(remainder, words.size() - i, &words[i]);
  }
}

void GenerateWords(const RandomStream& stream, size_t first, std::span<uint32_t> words) {
  if (stream.cipher == RandomStream::Cipher::kPhilox4x32) {
    Generate<Philox>(stream, first, words);
  } else {
    Generate<ThreeFry>(stream, first, words);
  }
}

// No instruction set divides vectors of integers, but doubles do it exactly: a quotient of 32-bit
// numbers that is not whole is too far from a whole number to be rounded to one.
void WordsToPartners(size_t rows, size_t first, std::span<uint32_t> words) {
  size_t i = 0;
#if HWY_HAVE_FLOAT64 && HWY_TARGET != HWY_SCALAR
  const hn::ScalableTag<double> doubles;
  const hn::Rebind<int32_t, decltype(doubles)> ints;
  const hn::RebindToUnsigned<decltype(ints)> naturals;
  const size_t lanes = hn::Lanes(doubles);
  auto row = hn::Iota(doubles, static_cast<double>(first));
  for (; i + lanes <= words.size(); i += lanes) {
    // Only signed integers convert, so the word is shifted down by 2^31 and back.
    const auto centred =
        hn::Xor(hn::BitCast(ints, hn::LoadU(naturals, &words[i])), hn::SignBit(ints));
    const auto word = hn::Add(hn::PromoteTo(doubles, centred), hn::Set(doubles, 0x1p31));
    const auto left = hn::Sub(hn::Set(doubles, static_cast<double>(rows)), row);
    const auto partner = hn::NegMulAdd(hn::Floor(hn::Div(word, left)), left, hn::Add(word, row));
    hn::StoreU(hn::BitCast(naturals, hn::DemoteTo(ints, partner)), naturals, &words[i]);
    row = hn::Add(row, hn::Set(doubles, static_cast<double>(lanes)));
  }
#endif
  for (; i < words.size(); ++i) {
    words[i] = first + i + words[i] % static_cast<uint32_t>(rows - first - i);
  }
}

}  // namespace
}  // namespace tensorops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensorops::cpu {

HWY_EXPORT(GenerateWords);
HWY_EXPORT(WordsToPartners);

void RandomWords(const RandomStream& stream, size_t first, std::span<uint32_t> words) {
  HWY_DYNAMIC_DISPATCH(GenerateWords)(stream, first, words);
}

void DrawSwapPartners(const RandomStream& stream, size_t rows, size_t first,
                      std::span<uint32_t> partners) {
  RandomWords(stream, first, partners);
  HWY_DYNAMIC_DISPATCH(WordsToPartners)(rows, first, partners);
}

}  // namespace tensorops::cpu
#endif
