#include "core/maps/redis/catalog.h"

#include <absl/strings/strip.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "core/base/bytes.h"
#include "core/base/status.h"
#include "core/maps/redis/catalog_fields.h"
#include "core/maps/redis/catalog_scripts.h"
#include "core/maps/redis/layout.h"

namespace tensorops::redis {
namespace {

// Lua patterns. Both leave out lease:ID, of which each recent change has left one, and the second
// also definition:ID and pipeline:NAME.
constexpr std::string_view kAllFields = "^[^l]";
constexpr std::string_view kAllButPipelines = "^[^dlp]";
constexpr size_t kPositionDigits = 20;
constexpr size_t kMostRememberedIds = 1 << 16;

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

absl::StatusOr<const MapRecord*> Catalog::Published::RecordOf(const MapBinding& map) const {
  if (const MapRecord* const record = maps.Find(map.name)) return record;
  if (const auto failure = unreadable.find(map.name); failure != unreadable.end()) {
    return failure->second;
  }
  return Error(absl::StatusCode::kDataLoss, "the catalogue has no map {}", Quoted(map.name));
}

absl::Status Catalog::Listing::Set(std::string_view field, std::string_view value) {
  if (field == kStampField) {
    stamp = value;
  } else if (absl::ConsumePrefix(&field, kNamePrefix)) {
    contents.maps.erase(field);
    if (value.empty()) return absl::OkStatus();
    ASSIGN_OR_RETURN(contents.maps[field], RecordFromText(value));
  } else if (absl::ConsumePrefix(&field, kUnnamedPrefix)) {
    contents.staged.erase(NumberIn(field));
    if (!absl::ConsumePrefix(&value, kStaged)) return absl::OkStatus();
    ASSIGN_OR_RETURN(contents.staged[NumberIn(field)], RecordFromText(value));
  }
  return absl::OkStatus();
}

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

  absl::StatusOr<std::shared_ptr<const Listing>> NamedAndStaged() const {
    Listing listing{.mark = ListingMark(NumberIn(Get(kRevisionField)), Get(kChangeField))};
    for (const auto& [field, value] : values_) RETURN_IF_ERROR(listing.Set(field, value));
    return std::make_shared<const Listing>(std::move(listing));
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
    std::set<std::string> bound;
    for (const auto& [name, record] : published.pipelines) {
      for (const PipelineVersion& version : record.versions) {
        for (const MapBinding& map : version.maps) {
          if (!map.is_followed()) bound.insert(map.name);
        }
      }
    }
    // A record that this server cannot read fails only the versions that need it.
    for (const std::string& name : bound) {
      absl::StatusOr<MapRecord> record = RecordFromText(Get(std::string(kNamePrefix) + name));
      if (record.ok()) {
        published.maps[name] = *std::move(record);
      } else {
        published.unreadable[name] = record.status();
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

absl::StatusOr<std::shared_ptr<const Catalog::Listing>> Catalog::ReadMaps(
    const OpContext& context) const {
  std::shared_ptr<const Listing> listing = LastListing();
  if (!listing->mark.empty()) {
    ASSIGN_OR_RETURN(const Reply reply,
                     ReadFields(context, "", {}, {kRevisionField, kChangeField}));
    const auto now = ElementsOf(*reply).last(2);
    if (ListingMark(NumberIn(TextOf(*now[0])), TextOf(*now[1])) == listing->mark) return listing;
  }
  ASSIGN_OR_RETURN(const Fields fields, Fields::Read(context, *this, kAllButPipelines, {}));
  ASSIGN_OR_RETURN(listing, fields.NamedAndStaged());
  Remember(listing);
  return listing;
}

std::shared_ptr<const Catalog::Listing> Catalog::LastListing() const {
  ReaderLock lock(mutex_);
  return listing_;
}

// If this takes the place of a later one, the next call finds that out.
void Catalog::Remember(std::shared_ptr<const Listing> listing) const {
  Lock lock(mutex_);
  listing_.swap(listing);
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
  ASSIGN_OR_RETURN(Fields fields, Fields::Read(context, *this, kAllFields, known));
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

absl::StatusOr<Catalog::Reading> Catalog::Read(const OpContext& context,
                                               std::span<const std::string> names) const {
  CatalogContents contents;
  std::shared_ptr<const Published> published;
  if (names.empty()) {
    published = LastPublished();
    ASSIGN_OR_RETURN(std::shared_ptr<const Listing> listing, ReadMaps(context));
    if (listing->stamp != published->stamp) {
      ASSIGN_OR_RETURN(const Fields fields, ReadAll(context, published));
      ASSIGN_OR_RETURN(listing, fields.NamedAndStaged());
    }
    contents = listing->contents;
  } else {
    ASSIGN_OR_RETURN(const Reply reply, ReadFields(context, kNamePrefix, names, {kStampField}));
    ASSIGN_OR_RETURN(contents.maps, EntriesIn(*reply, names));
    ASSIGN_OR_RETURN(published, PipelinesAt(context, TextOf(*ElementsOf(*reply).back())));
  }
  contents.pipelines = published->pipelines;
  contents.tables = published->tables;
  return Reading{std::move(contents), published->stamp};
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

absl::StatusOr<Reply> Catalog::RunScript(const OpContext& context, const Command& script, Ack ack) {
  ASSIGN_OR_RETURN(Reply reply, cluster_.RunOne(context, script, ack));
  if (reply->elements < 2) return UnexpectedReply();
  RETURN_IF_ERROR(AcceptFormat(*reply->element[0]));
  return reply;
}

}  // namespace tensorops::redis
