#include "core/cpu/swap.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>

namespace tensorops::cpu {
namespace {

// Rows at random addresses miss the cache, so each is fetched this many swaps before it is needed.
constexpr size_t kSwapsAhead = 48;

template <size_t kRowBytes>
void SwapRowsOf(char* table, size_t first, std::span<const uint32_t> partners) {
  const auto prefetch = [&](size_t i) { __builtin_prefetch(table + partners[i] * kRowBytes, 1); };
  const auto swap = [&](size_t i) {
    char* const row = table + (first + i) * kRowBytes;
    char* const partner = table + partners[i] * kRowBytes;
    char held[kRowBytes];
    std::memcpy(held, row, kRowBytes);
    std::memmove(row, partner, kRowBytes);
    std::memcpy(partner, held, kRowBytes);
  };
  const size_t lead = std::min(kSwapsAhead, partners.size());
  for (size_t i = 0; i < lead; ++i) prefetch(i);
  for (size_t i = lead; i < partners.size(); ++i) {
    prefetch(i);
    swap(i - lead);
  }
  for (size_t i = partners.size() - lead; i < partners.size(); ++i) swap(i);
}

}  // namespace

bool CanSwapRows(size_t row_bytes) { return row_bytes <= 16 && std::has_single_bit(row_bytes); }

void SwapRows(std::span<char> table, size_t row_bytes, size_t first,
              std::span<const uint32_t> partners) {
  // clang-format off
  switch (row_bytes) {
    case 1: return SwapRowsOf<1>(table.data(), first, partners);
    case 2: return SwapRowsOf<2>(table.data(), first, partners);
    case 4: return SwapRowsOf<4>(table.data(), first, partners);
    case 8: return SwapRowsOf<8>(table.data(), first, partners);
    case 16: return SwapRowsOf<16>(table.data(), first, partners);
    default: std::abort();
  }
  // clang-format on
}

}  // namespace tensorops::cpu
