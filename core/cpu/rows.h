#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

// Moves the packed rows of a table, `row_bytes` each, whatever they hold.
namespace tensorops::cpu {

// Whether SwapRows takes rows of this size. Such rows move as cheaply as their indices would.
bool CanSwapRows(size_t row_bytes);

// For each i in turn, swaps row `first + i` with row partners[i].
void SwapRows(std::span<char> table, size_t row_bytes, size_t first,
              std::span<const uint32_t> partners);

// Makes row i of `output` a copy of row order[i] of `table`.
void GatherRows(std::span<const char> table, size_t row_bytes, std::span<const uint32_t> order,
                std::span<char> output);

}  // namespace tensorops::cpu
