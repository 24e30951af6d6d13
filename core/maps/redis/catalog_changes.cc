// How Catalog changes its hash: an edit becomes a script that first checks what the edit read.

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "core/base/status.h"
#include "core/maps/redis/catalog.h"
#include "core/maps/redis/catalog_fields.h"
#include "core/maps/redis/catalog_scripts.h"

namespace tensorops::redis {
namespace {

// In place of the expected value of a field that the stamp guards.
constexpr char kAnyValue[] = "*";
constexpr Milliseconds kResendPause(50);

std::string TextOfRecord(const MapRecord* record) {
  return record == nullptr ? "" : RecordToText(*record);
}

// The value of the unnamed field of each map that is staged, or whose name an edit has changed.
std::map<uint64_t, std::string> UnnamedValues(const CatalogContents& catalog,
                                              const CatalogContents& other) {
  std::map<uint64_t, std::string> values;
  for (const auto& [name, record, unused] : ChangesBetween(catalog.maps, other.maps)) {
    if (record != nullptr) values[record->id] = "";
  }
  for (const auto& [id, record] : catalog.staged) {
    values[id] = std::string(kStaged) + RecordToText(record);
  }
  return values;
}

// Whether the edit adds more names than it adds maps for its versions to own.
bool AddsUserMaps(const CatalogContents& before, const CatalogContents& after) {
  PipelineRecords old;
  PipelineRecords next;
  for (const auto& [name, was, now] : ChangesBetween(before.pipelines, after.pipelines)) {
    if (was != nullptr) old[name] = *was;
    if (now != nullptr) next[name] = *now;
  }
  return after.maps.size() + OwnedIds(old).size() > before.maps.size() + OwnedIds(next).size();
}

// The names that the edit changed, bound a new version to, or gave to a table.
std::set<std::string> NamesTouched(const CatalogContents& before, const CatalogContents& after) {
  std::set<std::string> names;
  for (const auto& map : ChangesBetween(before.maps, after.maps)) names.insert(map.name);
  for (const auto& [name, schema] : after.tables) {
    if (!before.tables.contains(name)) names.insert(name);
  }
  for (const auto& [name, old, next] : ChangesBetween(before.pipelines, after.pipelines)) {
    if (next == nullptr) continue;
    const PipelineDefinitions old_versions = DefinitionsOf(old);
    for (const PipelineVersion& version : next->versions) {
      if (old_versions.contains(version.definition_id)) continue;
      for (const MapBinding& map : version.maps) names.insert(map.name);
    }
  }
  return names;
}

}  // namespace

// An empty value stands for an absent field.
struct Catalog::Edit {
  std::string field;
  std::string expected;
  std::string next;
  // The format that `next` needs.
  int version = 1;
};

absl::Status Catalog::CheckMapLimit(const OpContext& context,
                                    const PipelineRecords& pipelines) const {
  ASSIGN_OR_RETURN(const Reply reply, ReadFields(context, "", {}, {"maps"}));
  const size_t most_names = options_.max_maps + OwnedIds(pipelines).size();
  return NumberIn(TextOf(*reply->element[1])) < most_names ? absl::OkStatus() : TooManyMaps();
}

absl::StatusOr<std::shared_ptr<const Catalog::Published>> Catalog::ObserveProgress(
    const OpContext& context) const {
  const Clock::time_point sent = Clock::now();
  ASSIGN_OR_RETURN(const Reply reply,
                   ReadFields(context, "", {}, {kRevisionField, kHeadField, kStampField}));
  const auto fields = ElementsOf(*reply).last(3);
  marks_.Observe(HighWaterMarks::Counter::kRevision, NumberIn(TextOf(*fields[0])), sent);
  marks_.Observe(HighWaterMarks::Counter::kLogHead, Lsn::From(TextOf(*fields[1])).number, sent);
  return PipelinesAt(context, TextOf(*fields[2]));
}

absl::Status Catalog::CheckForLostChanges(const OpContext& context) {
  ASSIGN_OR_RETURN(const auto published, ObserveProgress(context));
  PipelineRecords pipelines = published->pipelines;
  if (!marks_.RestoreVersionNumbers(pipelines)) return absl::OkStatus();
  return Change(context, {}, [](CatalogContents&) { return absl::OkStatus(); });
}

absl::Status Catalog::AnnounceImport(const OpContext& context, uint64_t map_id) {
  RETURN_IF_ERROR(cluster_.CheckDurable());
  const Edit edit{UnnamedField(map_id), "", kImporting};
  ASSIGN_OR_RETURN(
      const Reply reply,
      RunScript(context, ApplyScript(map_id, {&edit, 1}, Notice::kNone), Ack::kReplica));
  if (TextOf(*reply->element[1]) == "done") FollowEdits(*reply, map_id, {});
  return absl::OkStatus();
}

std::vector<Catalog::Edit> Catalog::MapEdits(std::span<const std::string> names,
                                             const CatalogContents& before,
                                             const CatalogContents& after) {
  std::vector<Edit> edits;
  std::set<std::string> guarded = NamesTouched(before, after);
  guarded.insert(names.begin(), names.end());
  for (const std::string& name : guarded) {
    const MapRecord* const next = after.Find(name);
    edits.push_back({std::string(kNamePrefix) + name, TextOfRecord(before.Find(name)),
                     TextOfRecord(next), next == nullptr ? 1 : next->stored_version()});
  }
  std::map<uint64_t, std::string> old_values = UnnamedValues(before, after);
  for (const auto& [id, next] : UnnamedValues(after, before)) {
    const auto old = old_values.extract(id);
    const std::string expected = old ? old.mapped() : kImporting;
    if (expected != next) edits.push_back({UnnamedField(id), expected, next});
  }
  for (const auto& [id, old] : old_values) edits.push_back({UnnamedField(id), old, kRetired});
  return edits;
}

// Even a change to maps alone rests on the stamp, since a new version may have bound them. Gives
// the stamp that follows the edits.
std::string Catalog::AddStampedEdits(const Reading& before, const CatalogContents& after,
                                     std::vector<Edit>& edits) {
  const auto add_changes = [&](const auto& old, const auto& next, auto field_of, auto value_of) {
    for (const auto& [key, value] : next) {
      if (const auto kept = old.find(key); kept != old.end() && kept->second == value) continue;
      edits.push_back({field_of(key), kAnyValue, value_of(value)});
    }
    for (const auto& [key, value] : old) {
      if (!next.contains(key)) edits.push_back({field_of(key), kAnyValue, ""});
    }
  };
  const CatalogContents& old = before.contents;
  if (old.pipelines == after.pipelines && old.tables == after.tables) {
    edits.push_back({std::string(kStampField), before.stamp, before.stamp});
    return before.stamp;
  }
  std::string stamp = std::to_string(NewId());
  edits.push_back({std::string(kStampField), before.stamp, stamp,
                   StoredVersionOf(after.pipelines, after.tables)});
  add_changes(
      old.tables, after.tables,
      [](const std::string& name) { return std::string(kTablePrefix) + name; },
      [](const auto& schema) { return TableToJson(schema).dump(); });
  for (const auto& [name, was, now] : ChangesBetween(old.pipelines, after.pipelines)) {
    add_changes(DefinitionsOf(was), DefinitionsOf(now), DefinitionField,
                [](const auto& definition) { return definition->bytes(); });
    edits.push_back({std::string(kPipelinePrefix) + name, kAnyValue,
                     now == nullptr ? "" : PipelineToJson(*now).dump()});
  }
  return stamp;
}

absl::Status Catalog::Change(const OpContext& context, std::span<const std::string> names,
                             CatalogEdit edit, const std::map<uint64_t, uint64_t>& positions) {
  RETURN_IF_ERROR(cluster_.CheckDurable());
  RETURN_IF_ERROR(ObserveProgress(context).status());
  const auto edit_with_numbers = [&](CatalogContents& catalog) {
    marks_.RestoreVersionNumbers(catalog.pipelines);
    return edit(catalog);
  };
  const Clock::time_point give_up = Clock::now() + options_.timeout;
  const uint64_t receipt = NewId();
  do {
    ASSIGN_OR_RETURN(const Reading before, Read(context, names));
    ASSIGN_OR_RETURN(CatalogContents after,
                     Edited(before.contents, edit_with_numbers, options_.max_maps));
    std::vector<Edit> edits = MapEdits(names, before.contents, after);
    const std::string stamp = AddStampedEdits(before, after, edits);
    for (const auto& [id, position] : positions) {
      if (position == 0) continue;
      edits.push_back({StateField(id), kAnyValue, PositionText(position), kStoredVersionOfStates});
    }
    // Replicas that do not confirm have to be found out while the change can still be refused.
    RETURN_IF_ERROR(
        WithContext("nothing was changed",
                    RunScript(context, Script(catalog_scripts::kTouch), Ack::kReplica).status()));
    // Only Redis can count the names that the edit was not shown.
    const size_t most_names = AddsUserMaps(before.contents, after)
                                  ? options_.max_maps + OwnedIds(after.pipelines).size()
                                  : SIZE_MAX;
    ASSIGN_OR_RETURN(const bool applied,
                     Apply(context, receipt, edits, Notice::kIfLogExists, most_names));
    if (applied) {
      marks_.ObserveVersions(after.pipelines);
      if (names.empty() && stamp != before.stamp) {
        Remember(std::make_shared<const Published>(Published{
            stamp, std::move(after.pipelines), std::move(after.tables), std::move(after.maps)}));
      }
      return absl::OkStatus();
    }
  } while (Clock::now() < give_up);
  return Error(Reason::kStoreUnavailable, "other calls kept changing the same maps or pipelines");
}

void Catalog::NoteWritten(Lsn lsn, Clock::time_point sent) {
  // The entry before it was the head, which shows a loss of even one entry.
  marks_.Observe(HighWaterMarks::Counter::kLogHead, lsn.number - 1, sent);
  NoteLastWritten(lsn, sent);
}

void Catalog::NoteLastWritten(Lsn lsn, Clock::time_point sent) {
  marks_.Observe(HighWaterMarks::Counter::kLogHead, lsn.number, sent);
  Lock lock(mutex_);
  auto& [last, time] = last_written_;
  // Numbers order only writes that overlapped, since a failover can set them back.
  if (lsn.number > last.number || sent > time) last = lsn;
  time = Clock::now();
}

std::pair<Lsn, Clock::time_point> Catalog::last_written() const {
  ReaderLock lock(mutex_);
  return last_written_;
}

// False, with nothing changed, if a field no longer has the expected value.
absl::StatusOr<bool> Catalog::Apply(const OpContext& context, uint64_t receipt,
                                    std::span<const Edit> edits, Notice notice, size_t most_names) {
  const Command script = ApplyScript(receipt, edits, notice, most_names);
  const Clock::time_point sent = Clock::now();
  // Well before the receipt's lease can end.
  const Clock::time_point give_up = Clock::now() + options_.lease / 2;
  absl::StatusOr<Reply> reply = RunScript(context, script, Ack::kReplicaIfPossible);
  while (absl::IsUnavailable(reply.status()) && Clock::now() < give_up) {
    RETURN_IF_ERROR(Pause(context, kResendPause));
    reply = RunScript(context, script, Ack::kReplicaIfPossible);
  }
  if (absl::IsUnavailable(reply.status())) {
    return WithContext("the change may or may not have been made", reply.status());
  }
  RETURN_IF_ERROR(reply.status());
  const std::string_view outcome = TextOf(*(*reply)->element[1]);
  if (outcome == "full") return TooManyMaps();
  if (outcome == "log") {
    knows_log_ = true;
    return Apply(context, receipt, edits, notice, most_names);
  }
  if (outcome == "done") {
    const auto results = ElementsOf(**reply).last(2);
    marks_.Observe(HighWaterMarks::Counter::kRevision, results[0]->integer, sent);
    NoteLastWritten(Lsn::From(TextOf(*results[1])), sent);
    FollowEdits(**reply, receipt, edits);
  } else {
    Remember(std::make_shared<const Listing>());
  }
  if (std::any_of(edits.begin(), edits.end(), [&](const Edit& edit) {
        return edit.field == outcome && edit.expected == kImporting;
      })) {
    return Error(Reason::kStoreUnavailable,
                 "the import was given up while Redis was out of reach, so nothing was changed");
  }
  return outcome == "done";
}

void Catalog::FollowEdits(const redisReply& reply, uint64_t receipt,
                          std::span<const Edit> edits) const {
  const auto results = ElementsOf(reply).last(3);
  const auto revision = static_cast<uint64_t>(results[1]->integer);
  const std::shared_ptr<const Listing> last = LastListing();
  if (last->mark.empty() || last->mark != ListingMark(revision - 1, TextOf(*results[0]))) return;
  Listing next{last->contents, last->stamp, ListingMark(revision, std::to_string(receipt))};
  for (const Edit& edit : edits) {
    if (edit.expected == edit.next) continue;
    if (!next.Set(edit.field, edit.next).ok()) return;
  }
  Remember(std::make_shared<const Listing>(std::move(next)));
}

Command Catalog::ApplyScript(uint64_t receipt, std::span<const Edit> edits, Notice notice,
                             size_t most_names) const {
  int version = 1;
  for (const Edit& edit : edits) version = std::max(version, edit.version);
  const bool with_log = notice == Notice::kIfLogExists && knows_log_;
  Command script =
      Script(catalog_scripts::kApply, with_log ? Keys::kWithLog : Keys::kAlone, version);
  script.Add(std::to_string(most_names));
  script.Add(std::to_string(receipt));
  script.Add(std::to_string(static_cast<int>(notice)));
  script.Add(NewToken());
  for (const Edit& edit : edits) {
    script.Add(edit.field);
    script.Add(edit.expected);
    script.Add(edit.next);
  }
  return script;
}

absl::Status Catalog::TooManyMaps() const {
  return Error(Reason::kStoreFull, "the limit of {} maps has been reached (--max-maps)",
               options_.max_maps);
}

}  // namespace tensorops::redis
