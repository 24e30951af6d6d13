#pragma once

#include <absl/functional/function_ref.h>

#include <span>
#include <string_view>

#include "core/base/bytes.h"
#include "core/maps/rows/rows.h"

// Cutting batches into what one exchange with Redis carries, and putting them together again.
namespace tensorops::redis {

// A larger batch is read, and applied to its shards, in several exchanges. That bounds the buffers
// on both sides, and the time for which Redis serves nobody else.
constexpr size_t kWindowRows = 16384;
constexpr size_t kWindowBytes = 8 * kMiB;

// A copy of `cells`, each of which must have that width unless it is kVariableWidth.
Column ColumnOf(std::span<const std::string_view> cells, size_t width);
Column Gather(const Column& column, std::span<const size_t> rows);
Column DropFront(const Column& column, size_t count);
// How many of `count` rows fit in `bytes`, and at least one.
size_t RowsWithin(size_t bytes, size_t count, absl::FunctionRef<size_t(size_t)> weight);

}  // namespace tensorops::redis
