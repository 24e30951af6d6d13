#include "core/cpu/row_sums.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "core/cpu/row_prefetch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/row_sums.cc"
#include <hwy/foreach_target.h>  // Must come before highway.h.

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace tensorops::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Highway's own widening of halves loses infinities and NaN on targets without an instruction.
template <class D>
HWY_INLINE hn::Vec<D> WidenHalves(D floats, hn::Vec<hn::RebindToUnsigned<D>> halves) {
  const hn::RebindToUnsigned<D> words;
  const hn::RebindToSigned<D> integers;
  const auto magnitude = hn::BitCast(integers, hn::And(halves, hn::Set(words, 0x7fff)));
  const auto sign = hn::BitCast(floats, hn::ShiftLeft<16>(hn::And(halves, hn::Set(words, 0x8000))));
  const auto special = hn::Gt(magnitude, hn::Set(integers, 0x7bff));
  const auto exponent_shift = hn::IfThenElse(special, hn::Set(integers, (255 - 31) << 23),
                                             hn::Set(integers, (127 - 15) << 23));
  const auto normal = hn::BitCast(floats, hn::Add(hn::ShiftLeft<13>(magnitude), exponent_shift));
  const auto subnormal = hn::Mul(hn::ConvertTo(floats, magnitude), hn::Set(floats, 0x1p-24f));
  const auto is_subnormal = hn::RebindMask(floats, hn::Lt(magnitude, hn::Set(integers, 0x400)));
  return hn::Or(sign, hn::IfThenElse(is_subnormal, subnormal, normal));
}

template <RowType kType, class D>
HWY_INLINE hn::Vec<D> LoadWidened(D floats, const char* row, size_t at) {
  if constexpr (kType == RowType::kFloat) {
    return hn::LoadU(floats, reinterpret_cast<const float*>(row + at * sizeof(float)));
  } else {
    const auto narrow = hn::LoadU(hn::Rebind<uint16_t, D>(),
                                  reinterpret_cast<const uint16_t*>(row + at * sizeof(uint16_t)));
    const auto bits = hn::PromoteTo(hn::RebindToUnsigned<D>(), narrow);
    if constexpr (kType == RowType::kHalf) return WidenHalves(floats, bits);
    return hn::BitCast(floats, hn::ShiftLeft<16>(bits));
  }
}

// The rows of a run that belong to one bag.
struct BagPart {
  size_t begin;
  size_t end;
  bool starts_bag;
  float* sum;
};

template <RowType kType>
constexpr size_t kElementBytes = kType == RowType::kFloat ? sizeof(float) : sizeof(uint16_t);

// The sums are parameters, since some targets' vectors cannot be put in an array.
template <RowType kType, class D, size_t... kVector, class... Sums>
HWY_INLINE void AddInRegisters(D floats, const RowPrefetcher& rows, const BagPart& part, size_t at,
                               std::index_sequence<kVector...>, Sums... sums) {
  const size_t lanes = hn::Lanes(floats);
  for (size_t i = part.begin; i < part.end; ++i) {
    rows.AheadOf(i, at * kElementBytes<kType>, sizeof...(kVector) * lanes * kElementBytes<kType>);
    const char* const row = rows[i];
    if (HWY_UNLIKELY(row == nullptr)) continue;
    ((sums = hn::Add(sums, LoadWidened<kType>(floats, row, at + kVector * lanes))), ...);
  }
  (hn::StoreU(sums, floats, part.sum + at + kVector * lanes), ...);
}

// Adds strips of so many vectors from element `at` on, and gives the element that it stopped at.
template <RowType kType, class D, size_t... kVector>
HWY_INLINE size_t AddStrips(D floats, std::index_sequence<kVector...> vectors,
                            const RowPrefetcher& rows, const BagPart& part, size_t at,
                            size_t size) {
  const size_t lanes = hn::Lanes(floats);
  for (; at + vectors.size() * lanes <= size; at += vectors.size() * lanes) {
    AddInRegisters<kType>(
        floats, rows, part, at, vectors,
        (part.starts_bag ? hn::Zero(floats)
                         : hn::LoadU(floats, part.sum + at + kVector * lanes))...);
  }
  return at;
}

template <RowType kType>
void AddToBagsOf(const RowRun& run, const size_t* splits, float* sums) {
  using std::make_index_sequence;
  const hn::ScalableTag<float> full;
  const size_t size = run.row_size;
  const size_t first = run.first;
  const size_t count = run.rows.size();
  const RowPrefetcher rows(run.rows, size * kElementBytes<kType>);
  for (size_t begin = 0; begin < count; ++splits, sums += size) {
    const BagPart part = {begin, std::min(count, splits[1] - first), splits[0] >= first, sums};
    if (part.end == begin) continue;
    begin = part.end;
    size_t at = AddStrips<kType>(full, make_index_sequence<8>(), rows, part, 0, size);
    at = AddStrips<kType>(full, make_index_sequence<4>(), rows, part, at, size);
    if (at == size) continue;
    at = AddStrips<kType>(full, make_index_sequence<2>(), rows, part, at, size);
    at = AddStrips<kType>(full, make_index_sequence<1>(), rows, part, at, size);
    if (at == size) continue;
    at =
        AddStrips<kType>(hn::CappedTag<float, 4>(), make_index_sequence<1>(), rows, part, at, size);
    AddStrips<kType>(hn::CappedTag<float, 1>(), make_index_sequence<1>(), rows, part, at, size);
  }
}

void AddToBagsOfAnyType(const RowRun& run, const size_t* splits, float* sums) {
  switch (run.type) {
    case RowType::kFloat:
      return AddToBagsOf<RowType::kFloat>(run, splits, sums);
    case RowType::kHalf:
      return AddToBagsOf<RowType::kHalf>(run, splits, sums);
    case RowType::kBfloat16:
      return AddToBagsOf<RowType::kBfloat16>(run, splits, sums);
  }
}

}  // namespace
}  // namespace tensorops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensorops::cpu {
namespace {

#if defined(__x86_64__)
// Flush to zero, and denormals are zero.
constexpr size_t kFlushBits = 0x8040;
size_t FloatMode() { return __builtin_ia32_stmxcsr(); }
void SetFloatMode(size_t mode) { __builtin_ia32_ldmxcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
constexpr size_t kFlushBits = size_t{1} << 24;
size_t FloatMode() {
  size_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void SetFloatMode(size_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
#error "Pooling needs x86-64 or AArch64"
#endif

}  // namespace

SubnormalsFlushed::SubnormalsFlushed() : previous_mode_(FloatMode()) {
  SetFloatMode(previous_mode_ | kFlushBits);
}

SubnormalsFlushed::~SubnormalsFlushed() { SetFloatMode(previous_mode_); }

HWY_EXPORT(AddToBagsOfAnyType);

void AddToBags(const SubnormalsFlushed&, const RowRun& run, const size_t* splits, float* sums) {
  HWY_DYNAMIC_DISPATCH(AddToBagsOfAnyType)(run, splits, sums);
}

void DivideSums(const SubnormalsFlushed&, float divisor, std::span<float> sums) {
  for (float& sum : sums) sum /= divisor;
}

}  // namespace tensorops::cpu
#endif
