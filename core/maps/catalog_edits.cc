#include "core/maps/catalog_edits.h"

#include <absl/container/flat_hash_map.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <iterator>
#include <limits>
#include <set>
#include <utility>

#include "core/base/status.h"
#include "core/maps/map_rules.h"
#include "core/maps/table_edits.h"

namespace tensorops {
namespace {

std::vector<int64_t> NumbersOf(const PipelineRecord& record) {
  std::vector<int64_t> numbers;
  numbers.reserve(record.versions.size());
  for (const PipelineVersion& version : record.versions) numbers.push_back(version.number);
  return numbers;
}

// Also erases their own maps, unless another version has or follows those too.
void EraseVersions(PipelineRecord& record, const std::vector<int64_t>& numbers,
                   CatalogContents& catalog) {
  const std::set<int64_t> doomed(numbers.begin(), numbers.end());
  std::vector<MapBinding> released;
  for (const PipelineVersion& version : record.versions) {
    if (!doomed.contains(version.number)) continue;
    std::ranges::copy_if(version.maps, std::back_inserter(released), &MapBinding::owned);
  }
  std::erase_if(record.versions, [&](const auto& one) { return doomed.contains(one.number); });
  std::erase_if(record.previous, [&](int64_t number) { return doomed.contains(number); });
  if (doomed.contains(record.active)) record.active = 0;
  if (released.empty()) return;
  const auto owned = OwnedIds(catalog.pipelines);
  const auto followed = FollowedNames(catalog.pipelines);
  for (const MapBinding& map : released) {
    if (!owned.contains(map.id) && !followed.contains(map.name)) catalog.maps.erase(map.name);
  }
}

std::string NameForStaged(std::string_view pipeline, int64_t number, const MapBinding& map,
                          const CatalogContents& catalog) {
  std::string name = fmt::format("{}.{}.{}", pipeline, number, map.alias);
  const bool is_free = !catalog.maps.contains(name) && !catalog.tables.contains(name);
  if (name.size() <= kMaxMapNameLength && is_free) return name;
  const std::string suffix = fmt::format(".{}", map.id);
  return name.substr(0, kMaxMapNameLength - suffix.size()) + suffix;
}

absl::Status BindMaps(std::string_view pipeline, PipelineVersion& version,
                      CatalogContents& catalog) {
  const bool all_staged = std::ranges::all_of(version.maps, [&](const MapBinding& map) {
    return map.is_followed() || catalog.staged.contains(map.id);
  });
  absl::flat_hash_set<uint64_t> owned;
  absl::flat_hash_map<uint64_t, std::string> names;
  if (!all_staged) {
    owned = OwnedIds(catalog.pipelines);
    for (const MapBinding& map : version.maps) names.try_emplace(map.id);
    for (const auto& [name, record] : catalog.maps) {
      if (const auto wanted = names.find(record.id); wanted != names.end()) wanted->second = name;
    }
  }
  for (MapBinding& map : version.maps) {
    if (map.is_followed()) {
      if (!catalog.maps.contains(map.name)) return MapAbsent(map.name);
      continue;
    }
    if (auto staged = catalog.staged.extract(map.id)) {
      const ImportHeader header{NameForStaged(pipeline, version.number, map, catalog)};
      RETURN_IF_ERROR(AddImport(header, staged.mapped(), catalog));
      names[map.id] = header.map_name;
      owned.insert(map.id);
    } else if (map.owned) {
      return NoMapWithId(map.alias, map.id);
    }
    map.name = names[map.id];
    if (map.name.empty()) return NoMapWithId(map.alias, map.id);
    map.owned = owned.contains(map.id);
  }
  return absl::OkStatus();
}

absl::StatusOr<int64_t> NextNumber(const NewVersion& request, const PipelineRecord& record) {
  if (request.version.number > record.last_number) return request.version.number;
  if (request.version.number == 0 && record.last_number < std::numeric_limits<int64_t>::max()) {
    return record.last_number + 1;
  }
  return Error(absl::StatusCode::kAlreadyExists,
               "pipeline {} has had version {}, and a new version needs a higher number",
               Quoted(request.pipeline_name), record.last_number);
}

void MakeActive(PipelineRecord& record, int64_t number) {
  if (record.active != 0) record.previous.push_back(record.active);
  std::erase(record.previous, number);
  record.active = number;
}

absl::Status CheckActive(std::string_view name, const PipelineRecord& record, int64_t expected) {
  if (expected == 0 || expected == record.active) return absl::OkStatus();
  return Error(
      absl::StatusCode::kAborted, "pipeline {} has {} active, but {} was expected", Quoted(name),
      record.active == 0 ? "no version" : fmt::format("version {}", record.active), expected);
}

// Every version, from the most to the least worth keeping: the active one; those that rollbacks
// reach, the nearest first; and the others, the newest first. Those above the active one, unless a
// rollback reaches them first, come right after the first `rollbacks`.
std::vector<int64_t> RankVersions(const PipelineRecord& record, size_t rollbacks) {
  std::set<int64_t, std::greater<>> unranked;
  for (const PipelineVersion& version : record.versions) unranked.insert(version.number);
  std::vector<int64_t> ranked;
  const auto rank = [&](int64_t number) {
    if (unranked.erase(number) != 0) ranked.push_back(number);
  };
  const auto distant = record.previous.rbegin() +
                       static_cast<std::ptrdiff_t>(std::min(rollbacks, record.previous.size()));
  rank(record.active);
  std::for_each(record.previous.rbegin(), distant, rank);
  while (!unranked.empty() && *unranked.begin() > record.active) rank(*unranked.begin());
  std::for_each(distant, record.previous.rend(), rank);
  ranked.insert(ranked.end(), unranked.begin(), unranked.end());
  return ranked;
}

// All but the first `count`, in ascending order.
std::vector<int64_t> NumbersAfter(std::vector<int64_t> ranked, size_t count) {
  ranked.erase(ranked.begin(),
               ranked.begin() + static_cast<std::ptrdiff_t>(std::min(count, ranked.size())));
  std::sort(ranked.begin(), ranked.end());
  return ranked;
}

// The newest version is the one that is being added, and it stays.
absl::StatusOr<std::vector<int64_t>> VersionsToDrop(const NewVersion& request,
                                                    const PipelineRecord& record) {
  std::vector<int64_t> older = RankVersions(record, /*rollbacks=*/1);
  std::erase(older, record.last_number);
  std::vector<int64_t> numbers = NumbersAfter(std::move(older), request.max_versions - 1);
  if (!std::binary_search(numbers.begin(), numbers.end(), record.active)) return numbers;
  return Error(Reason::kStoreFull,
               "pipeline {} may have only its active version (--max-pipeline-versions), so a new "
               "one must be activated as it is published",
               Quoted(request.pipeline_name));
}

struct MapCounts {
  // Those that count against --max-maps: the named ones that no version owns.
  size_t user;
  size_t owned;
};

MapCounts CountMaps(const CatalogContents& catalog) {
  const auto owned = OwnedIds(catalog.pipelines);
  const auto is_users = [&](const auto& map) { return !owned.contains(map.second.id); };
  return {static_cast<size_t>(std::ranges::count_if(catalog.maps, is_users)), owned.size()};
}

absl::Status CheckMapCounts(const CatalogContents& before, const CatalogContents& after,
                            size_t max_maps) {
  // What is already stored may be past a limit, as long as it does not grow.
  const auto check = [](size_t old_count, size_t count, size_t limit, std::string_view what) {
    if (count <= std::max(old_count, limit)) return absl::OkStatus();
    return Error(Reason::kStoreFull, "there would be {} {}, and the limit is {}", count, what,
                 limit);
  };
  // Counting takes a pass over all versions, which most catalogues are too small to need.
  if (after.maps.size() > std::min(max_maps, NewVersion::kMostOwnedMaps)) {
    const MapCounts old = CountMaps(before);
    const MapCounts next = CountMaps(after);
    RETURN_IF_ERROR(
        check(old.user, next.user, max_maps, "maps besides those that versions own (--max-maps)"));
    RETURN_IF_ERROR(
        check(old.owned, next.owned, NewVersion::kMostOwnedMaps, "maps that versions own"));
  }
  return check(before.staged.size(), after.staged.size(), max_maps + NewVersion::kMostOwnedMaps,
               "staged maps");
}

// As KeepsSpec.
bool KeepsId(const MapBinding& map, const CatalogContents& before, const CatalogContents& after) {
  const MapRecord* const next = after.Find(map.name);
  return next != nullptr ? next->id == map.id : !before.maps.contains(map.name);
}

absl::Status CheckPipelineLimits(const PipelineRecords& pipelines) {
  size_t count = 0;
  size_t bytes = 0;
  for (const auto& [name, record] : pipelines) {
    if (!record.versions.empty()) ++count;
    for (const PipelineVersion& one : record.versions) bytes += one.definition->bytes().size();
  }
  if (count <= NewVersion::kMostPipelines && bytes <= NewVersion::kMostBytesOfAllDefinitions) {
    return absl::OkStatus();
  }
  return Error(Reason::kStoreFull,
               "there would be {} published pipelines with {} bytes of definitions, but the limits "
               "are {} and {}; delete some",
               count, bytes, NewVersion::kMostPipelines, NewVersion::kMostBytesOfAllDefinitions);
}

absl::Status CheckKeepsMaps(const CatalogContents& before, const CatalogContents& after) {
  absl::flat_hash_set<std::string_view> changed;
  for (const auto& map : ChangesBetween(before.maps, after.maps)) changed.insert(map.name);
  const auto check = [&](std::string_view name, const PipelineRecord& record, bool is_changed) {
    for (const PipelineVersion& version : record.versions) {
      for (const MapBinding& map : version.maps) {
        if (!is_changed && !changed.contains(map.name)) continue;
        const bool follows = map.is_followed();
        if (follows ? KeepsSpec(map.name, map.spec, before, after) : KeepsId(map, before, after)) {
          continue;
        }
        return Error(Reason::kMapInUse,
                     "version {} of pipeline {} {} map {}, which cannot be {} until every version "
                     "that uses it is deleted",
                     version.number, Quoted(name), follows ? "follows" : "is bound to",
                     Quoted(map.name),
                     follows ? "deleted or change its spec" : "deleted, swapped or replaced");
      }
    }
    return absl::OkStatus();
  };
  for (const auto& [name, old, next] : ChangesBetween(before.pipelines, after.pipelines)) {
    if (next != nullptr) RETURN_IF_ERROR(check(name, *next, /*is_changed=*/true));
  }
  if (changed.empty()) return absl::OkStatus();
  for (const auto& [name, record] : after.pipelines) {
    RETURN_IF_ERROR(check(name, record, /*is_changed=*/false));
  }
  return absl::OkStatus();
}

}  // namespace

std::vector<const MapRecord*> CatalogContents::FindByIds(std::span<const uint64_t> ids) const {
  absl::flat_hash_map<uint64_t, const MapRecord*> by_id;
  for (const uint64_t id : ids) by_id.try_emplace(id);
  const auto offer = [&](const auto& entry) {
    if (const auto wanted = by_id.find(entry.second.id); wanted != by_id.end()) {
      wanted->second = &entry.second;
    }
  };
  std::ranges::for_each(staged, offer);
  std::ranges::for_each(maps, offer);
  std::vector<const MapRecord*> records;
  records.reserve(ids.size());
  for (const uint64_t id : ids) records.push_back(by_id[id]);
  return records;
}

absl::StatusOr<CatalogContents> Edited(const CatalogContents& before, CatalogEdit edit,
                                       size_t max_maps) {
  CatalogContents after = before;
  RETURN_IF_ERROR(edit(after));
  RETURN_IF_ERROR(CheckMapCounts(before, after, max_maps));
  RETURN_IF_ERROR(CheckPipelineLimits(after.pipelines));
  RETURN_IF_ERROR(CheckTables(before, after));
  RETURN_IF_ERROR(CheckKeepsMaps(before, after));
  return after;
}

bool KeepsSpec(std::string_view name, const std::optional<MapSpec>& spec,
               const CatalogContents& before, const CatalogContents& after) {
  const MapRecord* const next = after.Find(name);
  return next != nullptr ? next->spec == spec : !before.maps.contains(name);
}

absl::Status AddImport(const ImportHeader& header, const MapRecord& record,
                       CatalogContents& catalog) {
  if (header.staged) {
    catalog.staged[record.id] = record;
  } else {
    RETURN_IF_ERROR(CheckPublish(header, catalog.Find(header.map_name)));
    catalog.maps[header.map_name] = record;
  }
  return absl::OkStatus();
}

absl::Status SwapNames(std::span<const SwapPair> pairs, bool allow_spec_change,
                       CatalogContents& catalog) {
  RETURN_IF_ERROR(CheckSwap(pairs, allow_spec_change,
                            [&](std::string_view name) { return catalog.Find(name); }));
  for (const SwapPair& pair : pairs) {
    const bool rename = !catalog.maps.contains(pair.second_name);
    std::swap(catalog.maps[pair.first_name], catalog.maps[pair.second_name]);
    if (rename) catalog.maps.erase(pair.first_name);
  }
  return absl::OkStatus();
}

absl::Status DeleteName(std::string_view name, uint64_t expected_id, CatalogContents& catalog) {
  const MapRecord* const record = catalog.Find(name);
  if (record == nullptr) return MapAbsent(name);
  RETURN_IF_ERROR(CheckExpectedId(name, record, expected_id));
  catalog.maps.erase(name);
  return absl::OkStatus();
}

absl::StatusOr<AddedVersion> AddVersion(const NewVersion& request, CatalogContents& catalog) {
  PipelineRecord& record = catalog.pipelines[request.pipeline_name];
  PipelineVersion version = request.version;
  ASSIGN_OR_RETURN(version.number, NextNumber(request, record));
  RETURN_IF_ERROR(BindMaps(request.pipeline_name, version, catalog));
  AddedVersion added{version.number};
  record.last_number = added.number;
  record.versions.push_back(std::move(version));
  if (request.activate) MakeActive(record, added.number);
  ASSIGN_OR_RETURN(added.dropped, VersionsToDrop(request, record));
  EraseVersions(record, added.dropped, catalog);
  return added;
}

absl::Status ActivateVersion(std::string_view name, int64_t number, int64_t expected_active,
                             CatalogContents& catalog) {
  ASSIGN_OR_RETURN(const PipelineVersion* const version,
                   FindVersion(catalog.pipelines, name, number));
  const int64_t chosen = version->number;
  PipelineRecord& record = catalog.pipelines[name];
  RETURN_IF_ERROR(CheckActive(name, record, expected_active));
  MakeActive(record, chosen);
  return absl::OkStatus();
}

absl::StatusOr<int64_t> RollBackVersion(std::string_view name, int64_t expected_active,
                                        CatalogContents& catalog) {
  RETURN_IF_ERROR(FindPipelineRecord(catalog.pipelines, name).status());
  PipelineRecord& record = catalog.pipelines[name];
  RETURN_IF_ERROR(CheckActive(name, record, expected_active));
  if (record.previous.empty()) {
    return Error(absl::StatusCode::kFailedPrecondition,
                 "pipeline {} has no version before the active one in the order of activations; "
                 "activate one of [{}] by its number",
                 Quoted(name), absl::StrJoin(NumbersOf(record), ", "));
  }
  record.active = record.previous.back();
  record.previous.pop_back();
  return record.active;
}

absl::StatusOr<std::vector<int64_t>> PruneVersions(std::string_view name, size_t keep,
                                                   CatalogContents& catalog) {
  RETURN_IF_ERROR(FindPipelineRecord(catalog.pipelines, name).status());
  PipelineRecord& record = catalog.pipelines[name];
  std::vector<int64_t> doomed = NumbersAfter(RankVersions(record, /*rollbacks=*/keep), keep);
  std::erase(doomed, record.active);
  for (const PipelineVersion& newest :
       std::span(record.versions).last(std::min(keep, record.versions.size()))) {
    if (newest.number > record.active) std::erase(doomed, newest.number);
  }
  EraseVersions(record, doomed, catalog);
  return doomed;
}

absl::Status DeleteVersion(std::string_view name, int64_t number, CatalogContents& catalog) {
  RETURN_IF_ERROR(number == 0 ? FindPipelineRecord(catalog.pipelines, name).status()
                              : FindVersion(catalog.pipelines, name, number).status());
  PipelineRecord& record = catalog.pipelines[name];
  if (number != 0 && number == record.active) {
    return Error(absl::StatusCode::kFailedPrecondition,
                 "version {} of pipeline {} is active; activate another, or delete all versions",
                 number, Quoted(name));
  }
  EraseVersions(record, number == 0 ? NumbersOf(record) : std::vector{number}, catalog);
  return absl::OkStatus();
}

absl::Status NoMapWithId(std::string_view alias, uint64_t id) {
  return Error(Reason::kMapAbsent,
               "there is no map with the id {}, for {}; a staged map goes after --staged-timeout, "
               "a restart or a failed publish, and must then be imported again",
               id, Quoted(alias));
}

absl::Status NoMapWithDigest(uint64_t id, std::string_view digest) {
  return Error(Reason::kMapAbsent,
               "there is no map with the id {} and the digest {}; if it has been deleted or "
               "written to, import its table again",
               id, Quoted(digest));
}

}  // namespace tensorops
