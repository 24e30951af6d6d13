#include "core/cpu/gather.h"

#include <algorithm>
#include <cstring>

#include "core/base/bytes.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/cpu/gather.cc"
#include <hwy/foreach_target.h>  // Must come before highway.h.

#include <hwy/cache_control.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace tensorops::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Rows at random addresses miss the cache, so about this many lines are kept on their way.
constexpr size_t kLinesAhead = 48;

// Past this much of a row, the processor's own prefetcher follows the copy.
constexpr size_t kMostPrefetchedBytes = 8 * kCacheLineBytes;

// A table this large pushes its own copy out of the cache, so the copy may as well bypass it,
// which saves reading every line of the output before it is written.
constexpr size_t kSmallestStreamedTable = 16 * kMiB;

template <typename CopyRow>
HWY_INLINE void ForEachRow(const char* table, size_t row_bytes, std::span<const uint32_t> order,
                           char* output, CopyRow copy_row) {
  const size_t prefetched_bytes = std::min(row_bytes, kMostPrefetchedBytes);
  const size_t lead = kLinesAhead / DivideRoundingUp(prefetched_bytes, kCacheLineBytes);
  for (size_t i = 0; i < order.size(); ++i) {
    if (i + lead < order.size()) {
      const char* const coming = table + order[i + lead] * row_bytes;
      for (size_t at = 0; at < prefetched_bytes; at += kCacheLineBytes) hwy::Prefetch(coming + at);
      // A row that does not start a line reaches into one more.
      hwy::Prefetch(coming + prefetched_bytes - 1);
    }
    copy_row(table + order[i] * row_bytes, output + i * row_bytes);
  }
}

void Gather(std::span<const char> table, size_t row_bytes, std::span<const uint32_t> order,
            char* output) {
  const hn::CappedTag<uint8_t, 32> bytes;
  const size_t lanes = hn::Lanes(bytes);
  const bool aligned = row_bytes % lanes == 0 && reinterpret_cast<uintptr_t>(output) % lanes == 0;
  if (HWY_TARGET == HWY_SCALAR || !aligned || table.size() < kSmallestStreamedTable) {
    ForEachRow(table.data(), row_bytes, order, output,
               [=](const char* from, char* to) { std::memcpy(to, from, row_bytes); });
    return;
  }
  ForEachRow(table.data(), row_bytes, order, output, [=](const char* from, char* to) HWY_ATTR {
    for (size_t at = 0; at < row_bytes; at += lanes) {
      hn::Stream(hn::LoadU(bytes, reinterpret_cast<const uint8_t*>(from + at)), bytes,
                 reinterpret_cast<uint8_t*>(to + at));
    }
  });
  hwy::FlushStream();
}

}  // namespace
}  // namespace tensorops::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tensorops::cpu {

HWY_EXPORT(Gather);

void GatherRows(std::span<const char> table, size_t row_bytes, std::span<const uint32_t> order,
                std::span<char> output) {
  HWY_DYNAMIC_DISPATCH(Gather)(table, row_bytes, order, output.data());
}

}  // namespace tensorops::cpu
#endif
