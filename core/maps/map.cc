#include "core/maps/map.h"

#include <algorithm>
#include <array>

#include "core/base/bytes.h"
#include "core/base/status.h"
#include "core/ops/scratch.h"

namespace tensorops {

absl::Status ForEachBatch(const OpContext& context, MapCursor& cursor,
                          absl::FunctionRef<absl::Status(const Rows&)> take) {
  while (true) {
    RETURN_IF_ERROR(context.CheckWanted());
    ASSIGN_OR_RETURN(const Rows rows, cursor.Next(context, kMiB, MapCursor::Parts::kKeysAndValues));
    if (rows.keys.size() == 0) return absl::OkStatus();
    RETURN_IF_ERROR(take(rows));
  }
}

size_t Map::largest_value_bytes() const {
  const size_t width = codec().layout().value_width;
  return width == kVariableWidth ? SIZE_MAX : width;
}

absl::Status Map::Visit(OpContext& context, const Column& keys,
                        std::span<const size_t> /*piece_ends*/, ValueVisitor visit) const {
  const size_t width = codec().layout().value_width;
  // Large enough to make few round trips to a remote store.
  const size_t window = std::min(keys.size(), std::max<size_t>(1, 4 * kMiB / width));
  RETURN_IF_ERROR(context.budget().Borrow("values", window, sizeof(bool) + width));
  Budget borrowed;
  ASSIGN_OR_RETURN(auto found, Scratch<bool>::Create("found", window, borrowed));
  ASSIGN_OR_RETURN(auto copies, Scratch<char>::Create("values", window * width, borrowed));
  std::array<const char*, 64> values;
  for (size_t start = 0; start < keys.size(); start += window) {
    const size_t rows = std::min(window, keys.size() - start);
    RETURN_IF_ERROR(
        Lookup(context, keys.Slice(start, rows),
               {.found = found.values().data(), .fixed_values = copies.bytes().data()}));
    for (size_t first = 0; first < rows; first += values.size()) {
      const size_t count = std::min(values.size(), rows - first);
      for (size_t i = 0; i < count; ++i) {
        values[i] = found.values()[first + i] ? &copies.bytes()[(first + i) * width] : nullptr;
      }
      visit(start + first, std::span(values).first(count));
    }
  }
  return absl::OkStatus();
}

}  // namespace tensorops
