#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace tensorops::cpu {

// Makes row i of `output` a copy of row order[i] of `table`. Rows are packed, `row_bytes` each.
void GatherRows(std::span<const char> table, size_t row_bytes, std::span<const uint32_t> order,
                std::span<char> output);

}  // namespace tensorops::cpu
