#include "core/cpu/bucketize.h"

#include <algorithm>
#include <type_traits>

#include "core/base/bytes.h"
#include "core/cpu/float_keys.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/bucketize.cc"
#include <hwy/foreach_target.h>  // Must come before highway.h.

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace tensorops::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using IntTag = hn::CappedTag<int32_t, BoundaryIndex::kPadding>;
using Ints = hn::Vec<IntTag>;
constexpr IntTag kInts;
constexpr hn::RebindToUnsigned<IntTag> kWords;
constexpr hn::Rebind<float, IntTag> kFloats;

// Values are handled a block at a time, so that what passes between stages stays in the L1 cache.
constexpr size_t kBlock = 256;

// The stages take whole groups of values. A block is a multiple of it.
HWY_INLINE size_t GroupSize() { return 4 * hn::Lanes(kInts); }

// Each LoadKeys gives keys that compare with every boundary's key as the values do with the
// boundary. NaN is below no boundary, and neither is infinity, so they get the same key.

HWY_INLINE Ints KeysOf(hn::Vec<decltype(kFloats)> floats) {
  const Ints bits = hn::BitCast(kInts, floats);
  const Ints magnitude = hn::And(bits, hn::Set(kInts, kMagnitudeBits));
  const Ints infinity = hn::Set(kInts, kInfinityBits);
  return hn::IfThenElse(hn::Gt(magnitude, infinity), infinity,
                        hn::Xor(magnitude, hn::BroadcastSignBit(bits)));
}

HWY_INLINE Ints LoadKeys(const float* values) { return KeysOf(hn::LoadU(kFloats, values)); }

HWY_INLINE Ints LoadKeys(const int32_t* values) {
  return KeysOf(hn::ConvertTo(kFloats, hn::LoadU(kInts, values)));
}

// Only AVX-512 has a vector conversion that rounds once, and there the compiler uses it.
HWY_INLINE Ints LoadKeys(const int64_t* values) {
  HWY_ALIGN float rounded[hn::MaxLanes(kFloats)];
  for (size_t i = 0; i < hn::Lanes(kFloats); ++i) rounded[i] = static_cast<float>(values[i]);
  return LoadKeys(rounded);
}

// A double is below a float exactly when the largest float that does not exceed it is. That float
// is made from the double's two halves, without floating-point arithmetic.
HWY_INLINE Ints LoadKeys(const double* values) {
  constexpr int32_t kExponentUnit = 1 << 20;
  constexpr int32_t kRebias = (1023 - 127) * kExponentUnit;
  constexpr int32_t kDoubleInfinity = 2047 * kExponentUnit;
  const auto set = [](int32_t value) HWY_ATTR { return hn::Set(kInts, value); };

  Ints low;
  Ints high;
  hn::LoadInterleaved2(kInts, reinterpret_cast<const int32_t*>(values), low, high);

  const Ints top = hn::And(high, set(kMagnitudeBits));
  const Ints rebiased =
      hn::Clamp(hn::Sub(top, set(kRebias)), hn::Zero(kInts), set(255 * kExponentUnit));
  const Ints truncated = hn::Or(hn::ShiftLeft<3>(rebiased),
                                hn::BitCast(kInts, hn::ShiftRight<29>(hn::BitCast(kWords, low))));
  const Ints positive_key = hn::Min(truncated, set(kInfinityBits - 1));

  // A negative value rounds away from zero, and must not land on a subnormal, which counts as zero.
  const Ints inexact = hn::VecFromMask(kInts, hn::Ne(hn::ShiftLeft<3>(low), hn::Zero(kInts)));
  const Ints negative_key =
      hn::Not(hn::Clamp(hn::Sub(truncated, inexact), set(kSmallestNormalBits), set(kInfinityBits)));

  const auto negative = hn::And(hn::Lt(high, hn::Zero(kInts)), hn::Gt(top, set(kExponentUnit - 1)));
  const auto minus_infinity =
      hn::And(negative, hn::And(hn::Eq(top, set(kDoubleInfinity)), hn::Eq(low, hn::Zero(kInts))));
  const auto last = hn::AndNot(minus_infinity, hn::Gt(top, set(kDoubleInfinity - 1)));
  return hn::IfThenElse(last, set(kInfinityBits),
                        hn::IfThenElse(negative, negative_key, positive_key));
}

// Compares with every boundary, four vectors at a time. A true comparison is -1.
template <typename T>
HWY_INLINE void Scan(std::span<const int32_t> boundaries, const T* values, size_t count,
                     int32_t* buckets) {
  const size_t lanes = hn::Lanes(kInts);
  for (size_t i = 0; i < count; i += GroupSize()) {
    const Ints keys0 = LoadKeys(values + i);
    const Ints keys1 = LoadKeys(values + i + lanes);
    const Ints keys2 = LoadKeys(values + i + 2 * lanes);
    const Ints keys3 = LoadKeys(values + i + 3 * lanes);
    Ints buckets0 = hn::Set(kInts, static_cast<int32_t>(boundaries.size()));
    Ints buckets1 = buckets0;
    Ints buckets2 = buckets0;
    Ints buckets3 = buckets0;
    for (const int32_t key : boundaries) {
      const Ints boundary = hn::Set(kInts, key);
      buckets0 = hn::Add(buckets0, hn::VecFromMask(kInts, hn::Gt(boundary, keys0)));
      buckets1 = hn::Add(buckets1, hn::VecFromMask(kInts, hn::Gt(boundary, keys1)));
      buckets2 = hn::Add(buckets2, hn::VecFromMask(kInts, hn::Gt(boundary, keys2)));
      buckets3 = hn::Add(buckets3, hn::VecFromMask(kInts, hn::Gt(boundary, keys3)));
    }
    hn::StoreU(buckets0, kInts, buckets + i);
    hn::StoreU(buckets1, kInts, buckets + i + lanes);
    hn::StoreU(buckets2, kInts, buckets + i + 2 * lanes);
    hn::StoreU(buckets3, kInts, buckets + i + 3 * lanes);
  }
}

// SlotMap::SlotOf, for a vector.
HWY_INLINE Ints SlotsOf(const SlotMap& slots, Ints keys) {
  const auto distance = [keys](int32_t from, int32_t to) HWY_ATTR {
    const Ints start = hn::Set(kInts, from);
    return hn::BitCast(kWords, hn::Sub(hn::Clamp(keys, start, hn::Set(kInts, to)), start));
  };
  const auto offset =
      hn::Sub(distance(slots.low, slots.high), distance(slots.gap_low, slots.gap_high));
  return hn::BitCast(kInts, hn::ShiftRightSame(offset, slots.shift));
}

// Halves each key's window, which starts at its position, until it fits a vector. A step is taken
// for all the keys before the next, and nothing branches on data, so the loads overlap.
HWY_INLINE void NarrowWindows(const BoundaryIndex& index, const int32_t* keys, size_t count,
                              int32_t* positions) {
  for (size_t window = index.window; window > hn::Lanes(kInts); window -= window / 2) {
    const int32_t* const middles = index.keys.data() + window / 2 - 1;
    const Ints half = hn::Set(kInts, static_cast<int32_t>(window / 2));
    for (size_t i = 0; i < count; i += hn::Lanes(kInts)) {
      const Ints start = hn::Load(kInts, positions + i);
      const auto above = hn::Gt(hn::GatherIndex(kInts, middles, start), hn::Load(kInts, keys + i));
      hn::Store(hn::Add(start, hn::IfThenZeroElse(above, half)), kInts, positions + i);
    }
  }
}

// One comparison of a key with its whole window finishes the search.
HWY_INLINE int32_t CountFrom(const int32_t* boundaries, size_t position, int32_t key) {
  const auto above = hn::Gt(hn::LoadU(kInts, boundaries + position), hn::Set(kInts, key));
  return static_cast<int32_t>(position + hn::Lanes(kInts) - hn::CountTrue(kInts, above));
}

// Overwrites `slots`.
HWY_NOINLINE void SearchKeys(const BoundaryIndex& index, const int32_t* keys, int32_t* slots,
                             size_t count, int32_t* buckets) {
  const int32_t* const boundaries = index.keys.data();
  const int32_t* const starts = index.starts.data();
  // The usual case: the table alone finds a window that fits a vector.
  if (starts != nullptr && index.window <= hn::Lanes(kInts)) {
    HWY_UNROLL(4)
    for (size_t i = 0; i < count; ++i)
      buckets[i] = CountFrom(boundaries, starts[slots[i]], keys[i]);
    return;
  }
  int32_t* const positions = slots;
  for (size_t i = 0; i < count; ++i) positions[i] = starts == nullptr ? 0 : starts[slots[i]];
  NarrowWindows(index, keys, count, positions);
  HWY_UNROLL(4)
  for (size_t i = 0; i < count; ++i) buckets[i] = CountFrom(boundaries, positions[i], keys[i]);
}

// `count` is a multiple of the group size, and at most a block.
template <typename T>
HWY_NOINLINE void BucketizeBlock(const BoundaryIndex& index, const T* values, size_t count,
                                 int32_t* buckets) {
  if (index.keys.size() <= BoundaryIndex::kMostToScan) {
    Scan(index.keys, values, count, buckets);
    return;
  }
  HWY_ALIGN int32_t keys[kBlock];
  HWY_ALIGN int32_t slots[kBlock];
  const SlotMap slot_map = index.slots;
  for (size_t i = 0; i < count; i += hn::Lanes(kInts)) {
    const Ints loaded = LoadKeys(values + i);
    hn::Store(loaded, kInts, keys + i);
    hn::Store(SlotsOf(slot_map, loaded), kInts, slots + i);
  }
  SearchKeys(index, keys, slots, count, buckets);
}

template <typename T>
void BucketizeStrided(const BoundaryIndex& index, const T* values, size_t count, size_t stride,
                      int32_t* buckets) {
  for (size_t first = 0; first < count; first += kBlock) {
    const size_t size = std::min(kBlock, count - first);
    const size_t padded_size = RoundUp(size, GroupSize());
    if (stride == 1 && size == padded_size) {
      BucketizeBlock(index, values + first, size, buckets + first);
      continue;
    }
    HWY_ALIGN T packed[kBlock];
    HWY_ALIGN int32_t found[kBlock];
    for (size_t i = 0; i < size; ++i) packed[i] = values[(first + i) * stride];
    std::fill(packed + size, packed + padded_size, T{});
    BucketizeBlock(index, packed, padded_size, found);
    for (size_t i = 0; i < size; ++i) buckets[(first + i) * stride] = found[i];
  }
}

// Highway dispatches to plain functions and constants, not to templates.
constexpr auto& BucketizeFloats = BucketizeStrided<float>;
constexpr auto& BucketizeDoubles = BucketizeStrided<double>;
constexpr auto& BucketizeInt32s = BucketizeStrided<int32_t>;
constexpr auto& BucketizeInt64s = BucketizeStrided<int64_t>;

}  // namespace
}  // namespace tensorops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensorops::cpu {

HWY_EXPORT(BucketizeFloats);
HWY_EXPORT(BucketizeDoubles);
HWY_EXPORT(BucketizeInt32s);
HWY_EXPORT(BucketizeInt64s);

template <typename T>
void Bucketize(const BoundaryIndex& index, std::span<const T> values, size_t stride,
               std::span<int32_t> buckets) {
  const auto run = [&](auto kernel) {
    kernel(index, values.data(), DivideRoundingUp(values.size(), stride), stride, buckets.data());
  };
  if constexpr (std::is_same_v<T, float>) run(HWY_DYNAMIC_DISPATCH(BucketizeFloats));
  if constexpr (std::is_same_v<T, double>) run(HWY_DYNAMIC_DISPATCH(BucketizeDoubles));
  if constexpr (std::is_same_v<T, int32_t>) run(HWY_DYNAMIC_DISPATCH(BucketizeInt32s));
  if constexpr (std::is_same_v<T, int64_t>) run(HWY_DYNAMIC_DISPATCH(BucketizeInt64s));
}

template void Bucketize(const BoundaryIndex&, std::span<const float>, size_t, std::span<int32_t>);
template void Bucketize(const BoundaryIndex&, std::span<const double>, size_t, std::span<int32_t>);
template void Bucketize(const BoundaryIndex&, std::span<const int32_t>, size_t, std::span<int32_t>);
template void Bucketize(const BoundaryIndex&, std::span<const int64_t>, size_t, std::span<int32_t>);

}  // namespace tensorops::cpu
#endif
