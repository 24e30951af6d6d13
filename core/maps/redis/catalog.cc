#include "core/maps/redis/catalog.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "core/base/bytes.h"
#include "core/base/status.h"
#include "core/maps/redis/catalog_scripts.h"
#include "core/maps/redis/layout.h"

namespace tensorops::redis {
namespace {

constexpr std::string_view kNamePrefix = "map:";
constexpr std::string_view kUnnamedPrefix = "unnamed:";
constexpr std::string_view kPipelinePrefix = "pipeline:";
constexpr std::string_view kDefinitionPrefix = "definition:";
constexpr std::string_view kTablePrefix = "table:";
constexpr std::string_view kStatePrefix = "state:";
constexpr std::string_view kStampField = "pipelines";
// A Lua pattern for all fields but definition:ID and pipeline:NAME.
constexpr std::string_view kAllButPipelines = "^[^dp]";
constexpr std::string_view kHeadField = "head";
// Counts the changes to the catalogue.
constexpr std::string_view kRevisionField = "revision";
constexpr size_t kPositionDigits = 20;
// Any write raises the layout to this, in which all maps follow the log.
constexpr int kStoredVersionOfStates = 2;
constexpr size_t kMostRememberedIds = 1 << 16;
// The values of a map without a name. The last is followed by its record.
constexpr char kImporting[] = "importing";
constexpr char kRetired[] = "retired";
constexpr std::string_view kStaged = "staged ";
// In place of the expected value of a field that the stamp guards.
constexpr char kAnyValue[] = "*";
constexpr Milliseconds kResendPause(50);

absl::StatusOr<Catalog::Entries> EntriesIn(const redisReply& reply,
                                           std::span<const std::string> names) {
  Catalog::Entries entries;
  for (size_t i = 0; i < names.size(); ++i) {
    const redisReply& record = *reply.element[1 + i];
    if (IsNil(record)) continue;
    ASSIGN_OR_RETURN(entries[names[i]], RecordFromText(TextOf(record)));
  }
  return entries;
}

std::string UnnamedField(uint64_t map_id) { return fmt::format("{}{}", kUnnamedPrefix, map_id); }
std::string StateField(uint64_t map_id) { return fmt::format("{}{}", kStatePrefix, map_id); }
std::string DefinitionField(uint64_t id) { return fmt::format("{}{}", kDefinitionPrefix, id); }

std::string TextOfRecord(const MapRecord* record) {
  return record == nullptr ? "" : RecordToText(*record);
}

// The value of each map's unnamed field.
std::map<uint64_t, std::string> UnnamedValues(const CatalogContents& catalog) {
  std::map<uint64_t, std::string> values;
  for (const auto& [name, record] : catalog.maps) values[record.id] = "";
  for (const auto& [id, record] : catalog.staged) {
    values[id] = std::string(kStaged) + RecordToText(record);
  }
  return values;
}

// The names that the edit changed, bound a new version to, or gave to a table.
std::set<std::string> NamesTouched(const CatalogContents& before, const CatalogContents& after) {
  std::set<std::string> names;
  for (const auto& [name, record] : before.maps) {
    if (after.Find(name) == nullptr) names.insert(name);
  }
  for (const auto& [name, record] : after.maps) {
    const MapRecord* const old = before.Find(name);
    if (old == nullptr || old->id != record.id) names.insert(name);
  }
  for (const auto& [name, schema] : after.tables) {
    if (!before.tables.contains(name)) names.insert(name);
  }
  const PipelineDefinitions old_versions = DefinitionsOf(before.pipelines);
  for (const auto& [name, record] : after.pipelines) {
    for (const PipelineVersion& version : record.versions) {
      if (old_versions.contains(version.definition_id)) continue;
      for (const MapBinding& map : version.maps) names.insert(map.name);
    }
  }
  return names;
}

}  // namespace

absl::StatusOr<MapState> MapState::From(std::string_view text) {
  MapState state;
  if (text.empty()) return state;
  ByteReader reader(text);
  state.position = NumberIn(reader.Take(kPositionDigits));
  if (!reader.rest().empty()) {
    reader.Take(1);  // A letter that no longer means anything.
    for (Lsn& lsn : state.shards) lsn = Lsn::From(reader.Take(Lsn::kBytes));
  }
  if (reader.ok() && reader.rest().empty()) return state;
  return absl::DataLossError("the catalogue has a malformed state of a map");
}

std::string PositionText(uint64_t position) {
  return fmt::format("{:0{}}", position, kPositionDigits);
}

std::string NewToken() {
  std::string token;
  AppendRaw(token, NewId());
  return token;
}

absl::Status UnexpectedReply() {
  return Error(Reason::kStoreUnavailable, "Redis gave a reply of an unexpected form");
}

const MapState& Catalog::Moment::StateOf(uint64_t map_id) const {
  static const MapState unwritten;
  const auto entry = states.find(map_id);
  return entry == states.end() ? unwritten : entry->second;
}

// An empty value stands for an absent field.
struct Catalog::Edit {
  std::string field;
  std::string expected;
  std::string next;
  // The format that `next` needs.
  int version = 1;
};

// What catalog_scripts::kRead gave.
class Catalog::Fields {
 public:
  static absl::StatusOr<Fields> Read(const OpContext& context, const Catalog& catalog,
                                     std::string_view pattern, const PipelineDefinitions& known) {
    Command script({"EVAL", catalog_scripts::kRead, "1", CatalogKey().name, pattern},
                   CatalogKey().slot);
    for (const auto& [id, definition] : known) script.Add(DefinitionField(id));
    Fields fields;
    ASSIGN_OR_RETURN(fields.reply_, catalog.cluster_.RunOne(context, script));
    const auto items = ElementsOf(*fields.reply_);
    for (size_t i = 0; i + 1 < items.size(); i += 2) {
      if (TextOf(*items[i]) == "format") RETURN_IF_ERROR(catalog.AcceptFormat(*items[i + 1]));
      fields.values_[TextOf(*items[i])] = TextOf(*items[i + 1]);
    }
    return fields;
  }

  // Empty if it is absent.
  std::string_view Get(std::string_view field) const {
    const auto entry = values_.find(field);
    return entry == values_.end() ? std::string_view() : entry->second;
  }

  // By what follows the prefix.
  std::map<std::string_view, std::string_view> Under(std::string_view prefix) const {
    std::map<std::string_view, std::string_view> found;
    for (const auto& [field, value] : values_) {
      if (field.starts_with(prefix)) found[field.substr(prefix.size())] = value;
    }
    return found;
  }

  absl::StatusOr<Entries> Named() const {
    Entries entries;
    for (const auto& [name, text] : Under(kNamePrefix)) {
      ASSIGN_OR_RETURN(entries[std::string(name)], RecordFromText(text));
    }
    return entries;
  }

  // Without the pipelines.
  absl::StatusOr<Moment> Maps() const {
    ASSIGN_OR_RETURN(Entries named, Named());
    Moment moment{.maps = std::move(named),
                  .head = Lsn::From(Get(kHeadField)),
                  .era = NumberIn(Get("era")),
                  .era_bytes = NumberIn(Get("era_bytes")),
                  .trimmed = NumberIn(Get("trimmed"))};
    for (const auto& [id, text] : Under(kStatePrefix)) {
      ASSIGN_OR_RETURN(moment.states[NumberIn(id)], MapState::From(text));
    }
    return moment;
  }

  absl::StatusOr<Published> Pipelines(PipelineDefinitions definitions) const {
    Published published{.stamp = std::string(Get(kStampField))};
    for (const auto& [name, text] : Under(kPipelinePrefix)) {
      ASSIGN_OR_RETURN(
          published.pipelines[std::string(name)],
          PipelineFromJson(nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false)));
    }
    for (const auto& [name, text] : Under(kTablePrefix)) {
      ASSIGN_OR_RETURN(
          published.tables[std::string(name)],
          TableFromJson(nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false)));
    }
    for (const auto& [id, bytes] : Under(kDefinitionPrefix)) {
      definitions[NumberIn(id)] = std::make_shared<PipelineDefinition>(std::string(bytes));
    }
    RETURN_IF_ERROR(AttachDefinitions(definitions, published.pipelines));
    for (const auto& [name, record] : published.pipelines) {
      for (const PipelineVersion& version : record.versions) {
        for (const MapBinding& map : version.maps) {
          if (map.is_followed() || published.maps.contains(map.id)) continue;
          // A record that this server cannot read fails only the versions that need it.
          published.maps[map.id] = RecordFromText(Get(std::string(kNamePrefix) + map.name));
        }
      }
    }
    return published;
  }

 private:
  Reply reply_;
  std::map<std::string_view, std::string_view> values_;
};

// Redis has no catalogue until the first map is made.
absl::Status Catalog::AcceptFormat(const redisReply& format) const {
  const uint64_t version = IsNil(format) ? 1 : NumberIn(TextOf(format));
  if (version < 1 || std::cmp_greater(version, NewestStoredVersion())) {
    return Error(absl::StatusCode::kFailedPrecondition,
                 "the maps in Redis have format version {}, but this server reads up to {}; run a "
                 "newer server",
                 Quoted(TextOf(format)), NewestStoredVersion());
  }
  return absl::OkStatus();
}

// Gives the format's value, then those of `prefix` with each of the names, and then those of
// `last`.
absl::StatusOr<Reply> Catalog::ReadFields(const OpContext& context, std::string_view prefix,
                                          std::span<const std::string> names,
                                          std::initializer_list<std::string_view> last) const {
  Command command({"HMGET", CatalogKey().name, "format"}, CatalogKey().slot);
  for (const std::string& name : names) command.Add(prefix, name);
  for (const std::string_view field : last) command.Add(field);
  ASSIGN_OR_RETURN(Reply reply, cluster_.RunOne(context, command));
  if (reply->elements != 1 + names.size() + last.size()) return UnexpectedReply();
  RETURN_IF_ERROR(AcceptFormat(*reply->element[0]));
  return reply;
}

// A state's field has its map's id in it. Guessing the ids makes this one plain command, which
// costs the catalogue's node a fraction of what a script would. A wrong guess costs a second one.
absl::StatusOr<std::vector<std::optional<Catalog::Found>>> Catalog::Find(
    const OpContext& context, std::span<const std::string> names) const {
  std::vector<uint64_t> ids = LastIds(names);
  while (true) {
    std::vector<std::string> fields;
    fields.reserve(2 * names.size());
    for (size_t i = 0; i < names.size(); ++i) {
      fields.push_back(std::string(kNamePrefix) + names[i]);
      fields.push_back(StateField(ids[i]));
    }
    ASSIGN_OR_RETURN(const Reply reply, ReadFields(context, "", fields));
    std::vector<std::optional<Found>> found(names.size());
    bool guessed = true;
    for (size_t i = 0; i < names.size(); ++i) {
      if (IsNil(*reply->element[1 + 2 * i])) continue;
      Found& map = found[i].emplace();
      ASSIGN_OR_RETURN(map.record, RecordFromText(TextOf(*reply->element[1 + 2 * i])));
      ASSIGN_OR_RETURN(map.state, MapState::From(TextOf(*reply->element[2 + 2 * i])));
      if (std::exchange(ids[i], map.record.id) == map.record.id) continue;
      NoteId(names[i], ids[i]);
      guessed = false;
    }
    if (guessed) return found;
  }
}

std::vector<uint64_t> Catalog::LastIds(std::span<const std::string> names) const {
  std::vector<uint64_t> ids;
  ids.reserve(names.size());
  ReaderLock lock(mutex_);
  for (const std::string& name : names) {
    const auto last = last_ids_.find(name);
    ids.push_back(last == last_ids_.end() ? 0 : last->second);
  }
  return ids;
}

void Catalog::NoteId(const std::string& name, uint64_t id) const {
  Lock lock(mutex_);
  // Nothing else removes names that are no longer in use.
  if (last_ids_.size() == kMostRememberedIds) last_ids_.clear();
  last_ids_[name] = id;
}

absl::StatusOr<Catalog::States> Catalog::StatesOf(const OpContext& context,
                                                  std::span<const uint64_t> ids) const {
  std::vector<std::string> names;
  names.reserve(ids.size());
  for (const uint64_t id : ids) names.push_back(std::to_string(id));
  ASSIGN_OR_RETURN(const Reply reply,
                   ReadFields(context, kStatePrefix, names, {kHeadField, kStampField}));
  const auto last = ElementsOf(*reply).last(2);
  States states{std::vector<MapState>(ids.size()), Lsn::From(TextOf(*last[0])),
                std::string(TextOf(*last[1]))};
  for (size_t i = 0; i < ids.size(); ++i) {
    ASSIGN_OR_RETURN(states.maps[i], MapState::From(TextOf(*reply->element[1 + i])));
  }
  return states;
}

absl::StatusOr<MapState> Catalog::StateOf(const OpContext& context, uint64_t id) const {
  ASSIGN_OR_RETURN(const States states, StatesOf(context, {&id, 1}));
  return states.maps.front();
}

absl::StatusOr<Lsn> Catalog::Head(const OpContext& context) const {
  ASSIGN_OR_RETURN(const States states, StatesOf(context, {}));
  return states.head;
}

absl::StatusOr<Catalog::Moment> Catalog::Now(const OpContext& context) const {
  std::shared_ptr<const Published> published = LastPublished();
  ASSIGN_OR_RETURN(const Fields fields, ReadAll(context, published));
  ASSIGN_OR_RETURN(Moment moment, fields.Maps());
  moment.published = std::move(published);
  return moment;
}

absl::StatusOr<Catalog::Moment> Catalog::List(const OpContext& context) const {
  ASSIGN_OR_RETURN(const Fields fields, Fields::Read(context, *this, kAllButPipelines, {}));
  return fields.Maps();
}

absl::StatusOr<std::shared_ptr<const Catalog::Published>> Catalog::Pipelines(
    const OpContext& context) const {
  ASSIGN_OR_RETURN(const Reply reply, ReadFields(context, "", {}, {kStampField}));
  return PipelinesAt(context, TextOf(*reply->element[1]));
}

absl::StatusOr<std::shared_ptr<const Catalog::Published>> Catalog::PipelinesAt(
    const OpContext& context, std::string_view stamp) const {
  std::shared_ptr<const Published> published = LastPublished();
  if (published->stamp != stamp) RETURN_IF_ERROR(ReadAll(context, published).status());
  return published;
}

std::shared_ptr<const Catalog::Published> Catalog::LastPublished() const {
  ReaderLock lock(mutex_);
  return published_;
}

// Leaves out the definitions that `published` has, and brings it up to the same moment.
absl::StatusOr<Catalog::Fields> Catalog::ReadAll(
    const OpContext& context, std::shared_ptr<const Published>& published) const {
  PipelineDefinitions known = DefinitionsOf(published->pipelines);
  ASSIGN_OR_RETURN(Fields fields, Fields::Read(context, *this, "", known));
  if (fields.Get(kStampField) == published->stamp) return fields;
  ASSIGN_OR_RETURN(Published fresh, fields.Pipelines(std::move(known)));
  marks_.ObserveVersions(fresh.pipelines);
  published = std::make_shared<const Published>(std::move(fresh));
  Remember(published);
  return fields;
}

// If this takes the place of a later one, the next call finds that out.
void Catalog::Remember(std::shared_ptr<const Published> published) const {
  Lock lock(mutex_);
  published_.swap(published);
}

// What reading `catalog` back from Redis would give. It must have every map.
Catalog::Published Catalog::Published::Of(CatalogContents catalog, std::string stamp) {
  Published published{std::move(stamp), std::move(catalog.pipelines), std::move(catalog.tables)};
  for (const auto& [name, record] : published.pipelines) {
    for (const PipelineVersion& version : record.versions) {
      for (const MapBinding& map : version.maps) {
        if (map.is_followed()) continue;
        const MapRecord* const bound = catalog.Find(map.name);
        published.maps.try_emplace(map.id, bound != nullptr ? *bound : RecordFromText(""));
      }
    }
  }
  return published;
}

absl::StatusOr<Catalog::Reading> Catalog::Read(const OpContext& context,
                                               std::span<const std::string> names) const {
  CatalogContents contents;
  std::shared_ptr<const Published> published;
  if (names.empty()) {
    published = LastPublished();
    ASSIGN_OR_RETURN(Fields fields, Fields::Read(context, *this, kAllButPipelines, {}));
    if (fields.Get(kStampField) != published->stamp) {
      ASSIGN_OR_RETURN(fields, ReadAll(context, published));
    }
    ASSIGN_OR_RETURN(contents.maps, fields.Named());
    for (const auto& [id, value] : fields.Under(kUnnamedPrefix)) {
      if (!value.starts_with(kStaged)) continue;
      ASSIGN_OR_RETURN(contents.staged[NumberIn(id)], RecordFromText(value.substr(kStaged.size())));
    }
  } else {
    ASSIGN_OR_RETURN(const Reply reply, ReadFields(context, kNamePrefix, names, {kStampField}));
    ASSIGN_OR_RETURN(contents.maps, EntriesIn(*reply, names));
    ASSIGN_OR_RETURN(published, PipelinesAt(context, TextOf(*ElementsOf(*reply).back())));
  }
  contents.pipelines = published->pipelines;
  contents.tables = published->tables;
  return Reading{std::move(contents), published->stamp};
}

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
  return RunScript(context, ApplyScript(map_id, {&edit, 1}, Notice::kNone), Ack::kReplica).status();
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
  std::map<uint64_t, std::string> old_values = UnnamedValues(before);
  for (const auto& [id, next] : UnnamedValues(after)) {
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
  add_changes(DefinitionsOf(old.pipelines), DefinitionsOf(after.pipelines), DefinitionField,
              [](const auto& definition) { return definition->bytes(); });
  add_changes(
      old.pipelines, after.pipelines,
      [](const std::string& name) { return std::string(kPipelinePrefix) + name; },
      [](const PipelineRecord& record) { return PipelineToJson(record).dump(); });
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
    const size_t most_names = after.CountUserMaps() > before.contents.CountUserMaps()
                                  ? options_.max_maps + OwnedIds(after.pipelines).size()
                                  : SIZE_MAX;
    ASSIGN_OR_RETURN(const bool applied,
                     Apply(context, receipt, edits, Notice::kIfLogExists, most_names));
    if (applied) {
      marks_.ObserveVersions(after.pipelines);
      if (names.empty() && stamp != before.stamp) {
        Remember(std::make_shared<const Published>(Published::Of(std::move(after), stamp)));
      }
      return absl::OkStatus();
    }
  } while (Clock::now() < give_up);
  return Error(Reason::kStoreUnavailable, "other calls kept changing the same maps or pipelines");
}

absl::StatusOr<std::optional<uint64_t>> Catalog::TryLease(const OpContext& context,
                                                          std::string_view task,
                                                          Milliseconds length) {
  Command script = Script(catalog_scripts::kTryLease);
  script.Add(task);
  script.Add(std::to_string(server_id_));
  script.Add(std::to_string(length.count()));
  ASSIGN_OR_RETURN(const Reply reply, RunScript(context, script, Ack::kPrimary));
  if (IsNil(*reply->element[1])) return std::optional<uint64_t>();
  return std::optional(static_cast<uint64_t>(reply->element[1]->integer));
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
  }
  if (std::any_of(edits.begin(), edits.end(), [&](const Edit& edit) {
        return edit.field == outcome && edit.expected == kImporting;
      })) {
    return Error(Reason::kStoreUnavailable,
                 "the import was given up while Redis was out of reach, so nothing was changed");
  }
  return outcome == "done";
}

absl::StatusOr<std::vector<uint64_t>> Catalog::Sweep(const OpContext& context,
                                                     std::span<const uint64_t> in_use) {
  Command script = Script(catalog_scripts::kSweep);
  for (const uint64_t id : in_use) script.Add(std::to_string(id));
  // Leases must be renewed whatever the replicas do. But rows may go only once a replica knows that
  // they are condemned, or a failover could give them a name again.
  ASSIGN_OR_RETURN(Reply reply, RunScript(context, script, Ack::kPrimary));
  if (reply->element[1]->elements != 0) {
    ASSIGN_OR_RETURN(reply, RunScript(context, script, Ack::kReplica));
  }
  std::vector<uint64_t> condemned;
  for (const redisReply* id : ElementsOf(*reply->element[1])) {
    condemned.push_back(NumberIn(TextOf(*id)));
  }
  return condemned;
}

absl::Status Catalog::Forget(const OpContext& context, uint64_t map_id) {
  return cluster_
      .RunOne(context, {{"HDEL", CatalogKey().name, UnnamedField(map_id), StateField(map_id)},
                        CatalogKey().slot})
      .status();
}

Command Catalog::Script(std::string_view body, Keys keys, int version) const {
  Command script({"EVAL",
                  fmt::format("local newest, staged_for = {}, {}{}{}", NewestStoredVersion(),
                              options_.staged_timeout.count(), catalog_scripts::kPrelude, body),
                  keys == Keys::kAlone ? "1" : "2", CatalogKey().name},
                 CatalogKey().slot);
  if (keys == Keys::kWithLog) script.Add(LogKey().name);
  script.Add(std::to_string(std::max(version, kStoredVersionOfStates)));
  script.Add(std::to_string(options_.lease.count()));
  return script;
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

absl::StatusOr<Reply> Catalog::RunScript(const OpContext& context, const Command& script, Ack ack) {
  ASSIGN_OR_RETURN(Reply reply, cluster_.RunOne(context, script, ack));
  if (reply->elements < 2) return UnexpectedReply();
  RETURN_IF_ERROR(AcceptFormat(*reply->element[0]));
  return reply;
}

absl::Status Catalog::TooManyMaps() const {
  return Error(Reason::kStoreFull, "the limit of {} maps has been reached (--max-maps)",
               options_.max_maps);
}

}  // namespace tensorops::redis
