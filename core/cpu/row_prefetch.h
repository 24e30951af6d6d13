#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

#include "core/base/bytes.h"

namespace tensorops::cpu {

// For reading, in order, rows that lie at random addresses: it keeps the coming ones on their way
// from memory. Null rows are passed over. GCC drops a prefetching call that it has not inlined, as
// having no effect.
class RowPrefetcher {
 public:
  // Past this much of a row, the processor's own prefetcher follows the reader.
  static constexpr size_t kMostHeadBytes = 16 * kCacheLineBytes;

  // How many rows to stay ahead by, when so many bytes of each are wanted. It is far more than can
  // be on their way at once, since most popular rows are in a cache already.
  static constexpr size_t LeadFor(size_t bytes) {
    return 256 / DivideRoundingUp(bytes, kCacheLineBytes);
  }

  // Asks for the first rows.
  [[gnu::always_inline]] RowPrefetcher(std::span<const char* const> rows, size_t row_bytes)
      : rows_(rows),
        head_bytes_(std::min(row_bytes, kMostHeadBytes)),
        lead_(LeadFor(head_bytes_)),
        straddles_(row_bytes % kCacheLineBytes != 0) {
    for (size_t i = 0; i < std::min(lead_, rows.size()); ++i) Fetch(rows[i]);
  }

  // To be called when row `i` is read.
  [[gnu::always_inline]] void AheadOf(size_t i) const {
    if (i + lead_ < rows_.size()) Fetch(rows_[i + lead_]);
  }

 private:
  [[gnu::always_inline]] void Fetch(const char* row) const {
    if (row == nullptr) return;
    for (size_t at = 0; at < head_bytes_; at += kCacheLineBytes) __builtin_prefetch(row + at);
    // A row that does not start a line may reach into one more.
    if (straddles_) __builtin_prefetch(row + head_bytes_ - 1);
  }

  const std::span<const char* const> rows_;
  const size_t head_bytes_;
  const size_t lead_;
  const bool straddles_;
};

}  // namespace tensorops::cpu
