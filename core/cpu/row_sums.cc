#include "core/cpu/row_sums.h"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <utility>

#include "core/cpu/row_prefetch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/row_sums.cc"
#include <hwy/foreach_target.h>  // Must come before highway.h.

#include <hwy/highway.h>

#include "core/cpu/row_elements-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tensorops::cpu::HWY_NAMESPACE {
namespace {

// A row is taken in strips, each of which keeps its sums in so many registers.
constexpr size_t kMostVectors = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3 ? 16 : 8;
// Processors without AVX-512 have less room for lines that are fetched early.
constexpr size_t kLeadDivisor = HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3 ? 2 : 1;

template <RowType kType, Accumulation kHow, class D, class V>
HWY_INLINE V Accumulate(D floats, V sum, V elements, V weight, V scale, V bias, bool is_first) {
  if constexpr (kHow == Accumulation::kFused && IsQuantised(kType)) {
    return FusedMulAdd(floats, hn::Mul(weight, scale), elements,
                       hn::Add(sum, hn::Mul(weight, bias)));
  }
  const V values = Decoded<kType>(floats, elements, scale, bias);
  if constexpr (kHow == Accumulation::kFused) return FusedMulAdd(floats, weight, values, sum);
  if constexpr (kHow == Accumulation::kRounded) return hn::Add(sum, hn::Mul(weight, values));
  return is_first ? values : hn::IfThenElse(hn::Gt(values, sum), values, sum);
}

// Adds the elements from `at` on of every row. A vector that would pass the row's end ends with it
// instead, so any width takes one pass: the lanes that repeat others come to the same sums.
// The sums are parameters, since some targets' vectors cannot be put in an array.
template <RowType kType, Accumulation kHow, class D, size_t... kVector, class... Sums>
HWY_INLINE void AddStripInRegisters(D floats, const RowRun& run, const size_t* splits, float* bag,
                                    size_t at, std::index_sequence<kVector...>, Sums... sums) {
  const size_t size = run.row_size;
  const size_t first = run.first;
  const size_t count = run.rows.size();
  const size_t lanes = hn::Lanes(floats);
  // The first half of a strip always lies within the row.
  const auto offset_of = [&](size_t vector) {
    const bool is_within = lanes > 4 && 2 * vector < sizeof...(kVector);
    return is_within ? at + vector * lanes : std::min(at + vector * lanes, size - lanes);
  };
  const size_t offsets[] = {offset_of(kVector)...};
  const char* const* const rows = run.rows.data();
  // The last byte that is read, which may lie in a line that starts no vector.
  const size_t last_byte = IsQuantised(kType)
                               ? RowBytes(kType, size) - 1
                               : ElementsBytes(kType, offsets[sizeof...(kVector) - 1] + lanes) - 1;
  // Memory gives a row's lines more cheaply together, so the first strip asks for later ones' too.
  const size_t strip_bytes = ElementsBytes(kType, RoundUp(sizeof...(kVector) * lanes, 2));
  const bool leads_others =
      sizeof...(kVector) == kMostVectors && at == 0 && size > kMostVectors * lanes;
  const size_t head_bytes =
      leads_others ? std::min(RowBytes(kType, size), RowPrefetcher::kMostHeadBytes) : 0;
  const auto prefetch = [&](const char* row) __attribute__((always_inline)) {
    if (HWY_UNLIKELY(row == nullptr)) return;
    const auto starts_line = [&](size_t vector) {
      return ElementsBytes(kType, vector * lanes) % kCacheLineBytes == 0;
    };
    ((starts_line(kVector) ? __builtin_prefetch(row + ElementsBytes(kType, offsets[kVector]))
                           : void()),
     ...);
    if (HWY_UNLIKELY(leads_others)) {
      for (size_t i = strip_bytes; i < head_bytes; i += kCacheLineBytes)
        __builtin_prefetch(row + i);
    }
    if (RowBytes(kType, size) % kCacheLineBytes != 0) __builtin_prefetch(row + last_byte);
  };
  const size_t fetched_bytes =
      std::max(head_bytes, RowBytes(kType, RoundUp(sizeof...(kVector) * lanes, 2)));
  const size_t lead = RowPrefetcher::LeadFor(fetched_bytes) / kLeadDivisor;
  for (size_t i = 0; i < std::min(lead, count); ++i) prefetch(rows[i]);
  static constexpr float kOne = 1;
  const float* const weights = run.weights != nullptr ? run.weights : &kOne;
  const size_t weight_mask = run.weights != nullptr ? ~size_t{0} : 0;

  bool is_first = !run.continues;
  if (run.continues) ((sums = hn::LoadU(floats, bag + offsets[kVector])), ...);
  for (size_t i = 0; i < count; ++splits, bag += size) {
    const size_t bag_end = std::min(count, splits[1] - first);
    if (i == bag_end) continue;
    for (; i < bag_end; ++i) {
      if (HWY_LIKELY(i + lead < count)) prefetch(rows[i + lead]);
      const char* const row = rows[i];
      if (HWY_UNLIKELY(row == nullptr)) continue;
      const auto weight = hn::Set(floats, weights[i & weight_mask]);
      const auto scale = LoadScaling<kType, 0>(floats, row, size);
      const auto bias = LoadScaling<kType, 1>(floats, row, size);
      ((sums = Accumulate<kType, kHow>(floats, sums,
                                       LoadElements<kType>(floats, row, offsets[kVector]), weight,
                                       scale, bias, is_first)),
       ...);
      is_first = false;
    }
    (hn::StoreU(sums, floats, bag + offsets[kVector]), ...);
    ((sums = hn::Zero(floats)), ...);
    is_first = true;
  }
}

// Gives the element after the strip.
template <RowType kType, Accumulation kHow, class D, size_t... kVector>
HWY_NOINLINE size_t AddStrip(D floats, std::index_sequence<kVector...> vectors, const RowRun& run,
                             const size_t* splits, float* sums, size_t at) {
  AddStripInRegisters<kType, kHow>(floats, run, splits, sums, at, vectors,
                                   (static_cast<void>(kVector), hn::Zero(floats))...);
  return at + vectors.size() * hn::Lanes(floats);
}

template <RowType kType, Accumulation kHow>
void AddRows(const RowRun& run, const size_t* splits, float* sums) {
  using std::make_index_sequence;
  const hn::ScalableTag<float> full;
  const size_t lanes = hn::Lanes(full);
  const auto add = [&](auto floats, auto vectors, size_t at) HWY_ATTR {
    return AddStrip<kType, kHow>(floats, vectors, run, splits, sums, at);
  };
  for (size_t at = 0; at < run.row_size;) {
    const size_t left = run.row_size - at;
    // Strips must not overlap, so none may leave less than a vector for the next.
    const bool leaves_sliver = left > kMostVectors * lanes && left < (kMostVectors + 1) * lanes;
    if (left < lanes) {
      at = left >= 4 && left <= 16 ? add(hn::CappedTag<float, 4>(), make_index_sequence<4>(), at)
                                   : add(hn::CappedTag<float, 1>(), make_index_sequence<1>(), at);
    } else if (left == lanes) {
      at = add(full, make_index_sequence<1>(), at);
    } else if (left <= 2 * lanes) {
      at = add(full, make_index_sequence<2>(), at);
    } else if (left <= 4 * lanes || leaves_sliver) {
      at = add(full, make_index_sequence<4>(), at);
    } else if (left <= 8 * lanes) {  // NOLINT(bugprone-branch-clone): some targets have 16.
      at = add(full, make_index_sequence<8>(), at);
    } else {
      at = add(full, make_index_sequence<kMostVectors>(), at);
    }
  }
}

template <RowType kType>
void AddRowsOf(const RowRun& run, const size_t* splits, float* sums) {
  if (run.accumulation == Accumulation::kGreatest) {
    return AddRows<kType, Accumulation::kGreatest>(run, splits, sums);
  }
  // A product with 1 needs no rounding, so then the faster will do.
  const bool either = run.weights == nullptr && !IsQuantised(kType);
  if (either ? HWY_NATIVE_FMA != 0 : run.accumulation == Accumulation::kFused) {
    return AddRows<kType, Accumulation::kFused>(run, splits, sums);
  }
  AddRows<kType, Accumulation::kRounded>(run, splits, sums);
}

void AddRowsOfAnyType(const RowRun& run, const size_t* splits, float* sums) {
  WithRowType(run.type, [&]<RowType kType>() { AddRowsOf<kType>(run, splits, sums); });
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

HWY_EXPORT(AddRowsOfAnyType);

void AddToBags(const RowRun& run, const size_t* splits, float* sums) {
  if (run.stand_ins == nullptr) return HWY_DYNAMIC_DISPATCH(AddRowsOfAnyType)(run, splits, sums);
  // Stand-ins and the other rows alternate, each as a run of their own type.
  RowRun part = run;
  for (size_t begin = 0, end = 0; begin < run.rows.size(); begin = end) {
    const bool stands_in = run.stand_ins[begin] != nullptr;
    while (end < run.rows.size() && (run.stand_ins[end] != nullptr) == stands_in) ++end;
    part.type = stands_in ? RowType::kFloat : run.type;
    part.first = run.first + begin;
    part.rows = {(stands_in ? run.stand_ins : run.rows.data()) + begin, end - begin};
    if (run.weights != nullptr) part.weights = run.weights + begin;
    HWY_DYNAMIC_DISPATCH(AddRowsOfAnyType)(part, splits, sums);
    if (end == run.rows.size()) break;
    for (; splits[1] <= run.first + end; ++splits, sums += run.row_size) part.continues = false;
    const auto in_bag = part.rows.subspan(std::max(splits[0], part.first) - part.first);
    part.continues |= std::any_of(in_bag.begin(), in_bag.end(), std::identity());
  }
}

void DivideSums(float divisor, std::span<float> sums) {
  for (float& sum : sums) sum /= divisor;
}

}  // namespace tensorops::cpu
#endif
