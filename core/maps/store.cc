#include "core/maps/store.h"

#include <algorithm>
#include <array>

#include "core/base/status.h"
#include "core/maps/map_rules.h"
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

absl::StatusOr<MapInfo> MapStore::Describe(const OpContext& context, std::string_view name) const {
  ASSIGN_OR_RETURN(const std::shared_ptr<Map> map, Open(context, name));
  return map->Describe(context);
}

absl::StatusOr<uint64_t> MapStore::StageCopy(const OpContext& context, uint64_t id,
                                             const std::string& digest) {
  ASSIGN_OR_RETURN(const auto maps, OpenByIds(context, {&id, 1}));
  if (maps.front() == nullptr) return NoMapWithDigest(id, digest);
  Map& source = *maps.front();
  ASSIGN_OR_RETURN(const MapInfo before, source.Describe(context));
  if (before.digest != digest) return NoMapWithDigest(id, digest);
  ASSIGN_OR_RETURN(const auto import,
                   BeginImport(context, HeaderOfStagedCopy(before), before.options));
  const absl::Status copied = [&] {
    ASSIGN_OR_RETURN(const auto cursor, source.Scan(context));
    return ForEachBatch(context, *cursor,
                        [&](const Rows& rows) { return import->Add(context, rows); });
  }();
  // A write clears the digest for good, so one that still holds has held throughout. This comes
  // first, because a write may also be why the scan failed.
  ASSIGN_OR_RETURN(const MapInfo after, source.Describe(context));
  if (after.digest != digest) return NoMapWithDigest(id, digest);
  RETURN_IF_ERROR(copied);
  ASSIGN_OR_RETURN(const MapInfo copy, import->Commit(context));
  return copy.map_id;
}

absl::StatusOr<CatalogContents> MapStore::ReadCatalog(const OpContext& context) {
  std::optional<CatalogContents> contents;
  const absl::Status status = Change(context, [&](CatalogContents& catalog) {
    contents = std::move(catalog);
    return absl::CancelledError();
  });
  if (!contents) return status;
  return *std::move(contents);
}

absl::Status MapStore::Swap(const OpContext& context, std::span<const SwapPair> pairs,
                            bool allow_spec_change) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, NamesToSwap(pairs));
  return Change(
      context,
      [&](CatalogContents& catalog) { return SwapNames(pairs, allow_spec_change, catalog); },
      names);
}

absl::Status MapStore::Delete(const OpContext& context, std::string_view name,
                              uint64_t expected_id) {
  RETURN_IF_ERROR(CheckMapName("map_name", name));
  const std::string owned(name);
  return Change(context,
                [&](CatalogContents& catalog) { return DeleteName(name, expected_id, catalog); },
                {&owned, 1});
}

}  // namespace tensorops
