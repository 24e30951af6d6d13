#include "core/maps/store.h"

#include <algorithm>
#include <array>

#include "core/base/status.h"
#include "core/ops/scratch.h"

namespace tensorops {

absl::Status Map::Visit(OpContext& context, const Column& keys,
                        std::span<const size_t> /*piece_ends*/, ValueVisitor visit) const {
  const size_t width = RowLayout::Of(spec()).value_width;
  ASSIGN_OR_RETURN(auto found, Scratch<bool>::Create("found", keys.size(), context.budget()));
  RETURN_IF_ERROR(context.budget().Charge("values", keys.size(), width));
  const std::shared_ptr<char> copies = AllocateBuffer(keys.size() * width);
  RETURN_IF_ERROR(
      Lookup(context, keys, {.found = found.values().data(), .fixed_values = copies.get()}));

  std::array<const char*, 64> values;
  for (size_t first = 0; first < keys.size(); first += values.size()) {
    const size_t count = std::min(values.size(), keys.size() - first);
    for (size_t i = 0; i < count; ++i) {
      values[i] = found.values()[first + i] ? copies.get() + (first + i) * width : nullptr;
    }
    visit(first, std::span(values).first(count));
  }
  return absl::OkStatus();
}

}  // namespace tensorops
