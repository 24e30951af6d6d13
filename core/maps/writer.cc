#include "core/maps/writer.h"

#include <optional>
#include <utility>

#include "core/base/status.h"
#include "core/maps/map_rules.h"

namespace tensorops {

absl::StatusOr<uint64_t> MapWriter::StageCopy(const OpContext& context, uint64_t id,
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

absl::StatusOr<CatalogContents> MapWriter::ReadCatalog(const OpContext& context) {
  std::optional<CatalogContents> contents;
  const absl::Status status = Change(context, [&](CatalogContents& catalog) {
    contents = std::move(catalog);
    return absl::CancelledError();
  });
  if (!contents) return status;
  return *std::move(contents);
}

absl::Status MapWriter::Swap(const OpContext& context, std::span<const SwapPair> pairs,
                             bool allow_spec_change) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, NamesToSwap(pairs));
  return Change(
      context,
      [&](CatalogContents& catalog) { return SwapNames(pairs, allow_spec_change, catalog); },
      names);
}

absl::Status MapWriter::Delete(const OpContext& context, std::string_view name,
                               uint64_t expected_id) {
  RETURN_IF_ERROR(CheckMapName("map_name", name));
  const std::string owned(name);
  return Change(context,
                [&](CatalogContents& catalog) { return DeleteName(name, expected_id, catalog); },
                {&owned, 1});
}

}  // namespace tensorops
