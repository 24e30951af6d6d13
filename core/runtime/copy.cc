#include "core/runtime/copy.h"

#include <algorithm>

namespace tensorops {

absl::Status RunCopies(const OpContext& context, std::span<const Copy> copies) {
  if (copies.empty()) return absl::OkStatus();
  return context.ForRanges(copies.back().end, kBytesPerPiece, [copies](size_t next, size_t end) {
    auto copy = std::partition_point(copies.begin(), copies.end(),
                                     [next](const Copy& earlier) { return earlier.end <= next; });
    for (; next < end; ++copy) {
      const size_t done = next - (copy == copies.begin() ? 0 : std::prev(copy)->end);
      const size_t size = std::min(copy->end, end) - next;
      std::copy_n(copy->from + done, size, copy->to + done);
      next += size;
    }
  });
}

}  // namespace tensorops
