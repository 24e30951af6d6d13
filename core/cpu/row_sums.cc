#include "core/cpu/row_sums.h"

#include <cstdint>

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

// Adds whole vectors from element `at` on, and gives the element that it stopped at.
template <RowType kType, class D>
HWY_INLINE size_t AddVectors(D floats, std::span<const char* const> rows, bool from_zero,
                             std::span<float> sums, size_t at) {
  const size_t lanes = hn::Lanes(floats);
  const auto start = [&](size_t element) HWY_ATTR {
    return from_zero ? hn::Zero(floats) : hn::LoadU(floats, &sums[element]);
  };
  // An addition waits for the one before it, so four columns of them run side by side.
  for (; at + 4 * lanes <= sums.size(); at += 4 * lanes) {
    auto a = start(at), b = start(at + lanes), c = start(at + 2 * lanes), d = start(at + 3 * lanes);
    for (const char* const row : rows) {
      a = hn::Add(a, LoadWidened<kType>(floats, row, at));
      b = hn::Add(b, LoadWidened<kType>(floats, row, at + lanes));
      c = hn::Add(c, LoadWidened<kType>(floats, row, at + 2 * lanes));
      d = hn::Add(d, LoadWidened<kType>(floats, row, at + 3 * lanes));
    }
    hn::StoreU(a, floats, &sums[at]);
    hn::StoreU(b, floats, &sums[at + lanes]);
    hn::StoreU(c, floats, &sums[at + 2 * lanes]);
    hn::StoreU(d, floats, &sums[at + 3 * lanes]);
  }
  for (; at + lanes <= sums.size(); at += lanes) {
    auto sum = start(at);
    for (const char* const row : rows) sum = hn::Add(sum, LoadWidened<kType>(floats, row, at));
    hn::StoreU(sum, floats, &sums[at]);
  }
  return at;
}

template <RowType kType>
void AddRowsOf(std::span<const char* const> rows, bool from_zero, std::span<float> sums) {
  const size_t done = AddVectors<kType>(hn::ScalableTag<float>(), rows, from_zero, sums, 0);
  AddVectors<kType>(hn::CappedTag<float, 1>(), rows, from_zero, sums, done);
}

void Add(RowType type, std::span<const char* const> rows, bool from_zero, std::span<float> sums) {
  switch (type) {
    case RowType::kFloat:
      return AddRowsOf<RowType::kFloat>(rows, from_zero, sums);
    case RowType::kHalf:
      return AddRowsOf<RowType::kHalf>(rows, from_zero, sums);
    case RowType::kBfloat16:
      return AddRowsOf<RowType::kBfloat16>(rows, from_zero, sums);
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

HWY_EXPORT(Add);

void AddRows(const SubnormalsFlushed&, RowType type, std::span<const char* const> rows,
             bool from_zero, std::span<float> sums) {
  HWY_DYNAMIC_DISPATCH(Add)(type, rows, from_zero, sums);
}

void DivideSums(const SubnormalsFlushed&, float divisor, std::span<float> sums) {
  for (float& sum : sums) sum /= divisor;
}

}  // namespace tensorops::cpu
#endif
