#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace tensorops::cpu {

// Whether SwapRows takes rows of this size. Such rows move as cheaply as their indices would.
bool CanSwapRows(size_t row_bytes);

// For each i in turn, swaps row `first + i` with row partners[i]. Rows are packed.
void SwapRows(std::span<char> table, size_t row_bytes, size_t first,
              std::span<const uint32_t> partners);

}  // namespace tensorops::cpu
