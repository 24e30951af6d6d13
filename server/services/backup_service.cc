#include <spdlog/spdlog.h>

#include <deque>
#include <utility>

#include "core/maps/map_rules.h"
#include "core/maps/restore.h"
#include "server/calls/registration.h"
#include "server/pipelines/named_pipeline.h"
#include "server/services/map_requests.h"
#include "server/services/services.h"
#include "tensorops/v1/backup.pb.h"
#include "wire/table_messages.h"

namespace tensorops::server {
namespace {

using Then = Action::Then;

v1::PipelineHistory EncodeHistory(const std::string& name, const PipelineRecord& record) {
  v1::PipelineHistory history;
  history.set_name(name);
  history.set_active_version(record.active);
  history.set_last_version(record.last_number);
  history.mutable_previous()->mutable_versions()->Assign(record.previous.begin(),
                                                         record.previous.end());
  for (const PipelineVersion& version : record.versions) {
    v1::PipelineHistory::Version& message = *history.add_versions();
    message.set_number(version.number);
    for (const MapBinding& map : version.maps) {
      v1::PipelineHistory::Binding& binding = (*message.mutable_maps())[map.alias];
      binding.set_map_name(map.name);
      binding.set_owned(map.owned);
      binding.set_followed(map.is_followed());
    }
  }
  return history;
}

// Each version has an empty definition.
absl::StatusOr<PipelineRecord> DecodeHistory(const v1::PipelineHistory& history,
                                             const CatalogContents::Named& maps) {
  PipelineRecord record{.active = history.active_version(), .last_number = history.last_version()};
  for (const v1::PipelineHistory::Version& message : history.versions()) {
    PipelineVersion& version = record.versions.emplace_back(
        PipelineVersion{message.number(), NewId(), std::make_shared<const PipelineDefinition>("")});
    for (const auto& [alias, binding] : message.maps()) {
      if (!maps.contains(binding.map_name())) {
        return InvalidArgument("version {} is bound to {}, which is not among the maps",
                               version.number, Quoted(binding.map_name()));
      }
      const MapRecord& map = maps.at(binding.map_name());
      version.maps.push_back(
          binding.followed()
              ? MapBinding{.alias = alias, .name = binding.map_name(), .spec = map.spec}
              : MapBinding{alias, binding.map_name(), map.id, binding.owned()});
    }
  }
  record.previous.assign(history.previous().versions().begin(),
                         history.previous().versions().end());
  if (!history.has_previous()) record.previous = PreviousByNumber(record);
  RETURN_IF_ERROR(CheckVersionNumbers(record));
  return record;
}

// Also puts the bindings in the order in which the pipeline's steps expect their maps.
absl::Status Define(Call& call, const std::string& name, const std::string& bytes,
                    PipelineVersion& version) {
  version.definition = std::make_shared<const PipelineDefinition>(bytes);
  const absl::StatusOr<const NamedPipeline*> compiled = call.backend().pipelines.Compile(
      name, *version.definition, Budget(call.backend().config.max_message_bytes));
  // A malformed definition is the caller's fault here, and no loss of the store's.
  if (absl::IsDataLoss(compiled.status())) {
    return InvalidArgument("{}", MessageOf(compiled.status()));
  }
  RETURN_IF_ERROR(compiled.status());
  std::map<std::string, MapBinding> unused;
  for (const MapBinding& map : version.maps) unused[map.alias] = map;
  version.maps.clear();
  const std::span<const std::string> aliases = (*compiled)->pipeline.map_names();
  for (const std::string& alias : aliases) {
    if (auto map = unused.extract(alias)) version.maps.push_back(std::move(map.mapped()));
  }
  if (unused.empty() && version.maps.size() == aliases.size()) return absl::OkStatus();
  return InvalidArgument("version {} of pipeline {} is not bound to the maps that it reads",
                         version.number, Quoted(name));
}

class BackupHandler final : public Handler {
 public:
  absl::StatusOr<Action> OnRequest(Call& call) override {
    RETURN_IF_ERROR(call.Parse<v1::BackupRequest>().status());
    ASSIGN_OR_RETURN(MapStore* const store, call.backend().store());
    ASSIGN_OR_RETURN(StoreSnapshot snapshot, store->ScanAll(call.context()));
    v1::BackupResponse response;
    v1::BackupContents& contents = *response.mutable_contents();
    for (auto& [name, cursor] : snapshot.maps) {
      MapInfo info = cursor->info();
      info.name = name;
      *contents.add_maps() = wire::EncodeMapInfo(info);
      cursors_.push_back(std::move(cursor));
    }
    for (const auto& [name, record] : *snapshot.pipelines) {
      *contents.add_pipelines() = EncodeHistory(name, record);
      for (const PipelineVersion& one : record.versions) definitions_.push_back(one.definition);
    }
    for (const auto& [name, schema] : *snapshot.tables) {
      (*contents.mutable_tables())[name] = wire::EncodeTableSchema(schema);
    }
    return Action{wire::MessageWriter(response), Then::kContinue};
  }

  absl::StatusOr<Action> OnContinue(Call& call) override {
    call.WaiveLimits();
    wire::MessageWriter reply;
    if (!definitions_.empty()) {
      RETURN_IF_ERROR(reply.AddBytes(v1::BackupResponse::kDefinitionFieldNumber,
                                     {definitions_.front()->bytes(), definitions_.front()},
                                     call.reply_budget()));
      definitions_.pop_front();
      return Action{std::move(reply), Then::kContinue};
    }
    for (; !cursors_.empty(); cursors_.pop_front()) {
      ASSIGN_OR_RETURN(std::optional<wire::MessageWriter> entries,
                       NextEntriesMessage(call, *cursors_.front(), /*encoded=*/true));
      if (!entries) continue;
      reply.AddMessage(v1::BackupResponse::kEntriesFieldNumber, *std::move(entries));
      return Action{std::move(reply), Then::kContinue};
    }
    return Action{std::nullopt, Then::kFinish};
  }

 private:
  // What is still to be sent. A cursor is dropped at its end, with the old rows that it kept alive.
  std::deque<std::shared_ptr<const PipelineDefinition>> definitions_;
  std::deque<std::unique_ptr<MapCursor>> cursors_;
};

// Every import stays open until the commit message. So the staged maps' time starts only then,
// however long the upload takes, and a client that dies leaves nothing to wait for it.
class RestoreHandler final : public Handler {
 public:
  ~RestoreHandler() override {
    if (!staged_.empty()) DropStaged(*store_, staged_);
  }

  absl::StatusOr<Action> OnRequest(Call& call) override {
    ASSIGN_OR_RETURN(const auto* request, call.Parse<v1::RestoreRequest>());
    if (store_ == nullptr) {
      if (!request->has_header()) return OutOfOrder("the header");
      RETURN_IF_ERROR(Begin(call, request->header()));
    } else if (!undefined_.empty()) {
      if (request->part_case() != v1::RestoreRequest::kDefinition) {
        return OutOfOrder("a definition");
      }
      RETURN_IF_ERROR(AddDefinition(call, request->definition()));
    } else if (filled_ < maps_.size()) {
      if (!request->has_entries()) {
        return OutOfOrder("more entries of map " + Quoted(maps_[filled_].name));
      }
      RETURN_IF_ERROR(AddEntries(call, request->entries()));
    } else {
      if (!request->has_commit()) return OutOfOrder("the commit");
      return Action{std::nullopt, Then::kContinue};
    }
    while (filled_ < maps_.size() && maps_[filled_].entries_due == 0) ++filled_;
    return Action{std::nullopt, Then::kRead};
  }

  absl::StatusOr<Action> OnContinue(Call& call) override {
    if (staged_.size() == maps_.size()) {
      if (LoadModels(call)) return Publish(call);
      return Action{wire::MessageWriter(), Then::kPause};
    }
    ArrivingMap& map = maps_[staged_.size()];
    RETURN_IF_ERROR(Open(call, map));
    ASSIGN_OR_RETURN(const MapInfo info, map.import->Commit(call.context()));
    map.import.reset();
    staged_.push_back(info.map_id);
    restoration_.maps[map.name] = info.map_id;
    return Action{wire::MessageWriter(), Then::kContinue};
  }

  absl::Status OnRequestsEnded() override {
    return absl::AbortedError("the restore ended without a commit message, so nothing was changed");
  }

 private:
  struct ArrivingMap {
    std::string name;
    ImportHeader header;
    int64_t entries_due = 0;
    std::unique_ptr<MapImport> import = {};
  };

  static absl::Status OutOfOrder(std::string_view due) {
    return InvalidArgument("the restore needs {} next, so nothing was changed", due);
  }

  absl::Status Begin(Call& call, const v1::RestoreRequest::Header& header) {
    ASSIGN_OR_RETURN(store_, call.backend().store());
    restoration_.replace = header.replace();
    const size_t most_maps = call.backend().config.max_maps + NewVersion::kMostOwnedMaps;
    if (std::cmp_greater(header.contents().maps_size(), most_maps)) {
      return Error(Reason::kStoreFull, "the restore would leave more than {} maps (--max-maps)",
                   most_maps);
    }
    CatalogContents stand_ins;
    for (const v1::MapInfo& info : header.contents().maps()) {
      RETURN_IF_ERROR(WithContext("map " + Quoted(info.name()), Expect(info, stand_ins)));
    }
    for (const v1::PipelineHistory& history : header.contents().pipelines()) {
      RETURN_IF_ERROR(
          WithContext("pipeline " + Quoted(history.name()), Expect(call, history, stand_ins)));
    }
    for (const auto& [name, schema] : header.contents().tables()) {
      RETURN_IF_ERROR(WithContext("table " + Quoted(name), Expect(name, schema)));
    }
    return Rehearse(call, stand_ins);
  }

  absl::Status Expect(const v1::MapInfo& info, CatalogContents& stand_ins) {
    RETURN_IF_ERROR(CheckMapName("name", info.name()));
    if (info.size() < 0) return InvalidArgument("its size is negative");
    ImportHeader header{
        .map_name = "", .staged = true, .digest = info.digest(), .position = info.position()};
    ASSIGN_OR_RETURN(header.spec, wire::DecodeSpecField(info));
    ASSIGN_OR_RETURN(header.options, wire::DecodeMapOptions(info.options()));
    ASSIGN_OR_RETURN(const MapRecord record, MapRecord::New(header.spec, *header.options));
    if (!restoration_.maps.emplace(info.name(), record.id).second) {
      return InvalidArgument("it is listed twice");
    }
    stand_ins.staged[record.id] = stand_ins.maps[info.name()] = record;
    maps_.push_back({info.name(), std::move(header), info.size()});
    return absl::OkStatus();
  }

  absl::Status Expect(const std::string& name, const v1::TableSchema& message) {
    RETURN_IF_ERROR(CheckTableName("name", name));
    ASSIGN_OR_RETURN(TableSchema schema, wire::DecodeTableSchema(message));
    RETURN_IF_ERROR(CheckTableSchema(schema));
    for (const TableColumn& column : schema.columns) {
      if (restoration_.maps.contains(ColumnMapName(name, column.name))) continue;
      return InvalidArgument("its column {} is not among the maps", Quoted(column.name));
    }
    restoration_.tables[name] = std::move(schema);
    return absl::OkStatus();
  }

  absl::Status Expect(Call& call, const v1::PipelineHistory& history,
                      const CatalogContents& stand_ins) {
    RETURN_IF_ERROR(
        history.versions().empty()
            ? CheckMapName("name", history.name())
            : CheckPublishedName(call, history.name(), absl::StatusCode::kAlreadyExists));
    ASSIGN_OR_RETURN(PipelineRecord record, DecodeHistory(history, stand_ins.maps));
    if (restoration_.pipelines.contains(history.name())) {
      return InvalidArgument("it is listed twice");
    }
    PipelineRecord& stored = restoration_.pipelines[history.name()] = std::move(record);
    for (PipelineVersion& version : stored.versions) {
      undefined_.emplace_back(history.name(), &version);
    }
    return absl::OkStatus();
  }

  // The last step decides; this spares the caller an upload that is bound to fail.
  absl::Status Rehearse(Call& call, const CatalogContents& stand_ins) const {
    const auto restore = [&](CatalogContents& catalog) {
      catalog.staged = stand_ins.staged;
      return AddRestoration(restoration_, catalog);
    };
    ASSIGN_OR_RETURN(const CatalogContents now, store_->ReadCatalog(call.context()));
    return Edited(now, restore, call.backend().config.max_maps).status();
  }

  absl::Status AddDefinition(Call& call, const std::string& bytes) {
    definition_bytes_ += bytes.size();
    if (bytes.size() > NewVersion::kMostDefinitionBytes ||
        definition_bytes_ > NewVersion::kMostBytesOfAllDefinitions) {
      return Error(Reason::kTooLarge, "a definition may have {} bytes, and all of them {}",
                   NewVersion::kMostDefinitionBytes, NewVersion::kMostBytesOfAllDefinitions);
    }
    const auto [name, version] = undefined_.front();
    undefined_.pop_front();
    return Define(call, name, bytes, *version);
  }

  absl::Status Open(Call& call, ArrivingMap& map) const {
    if (map.import == nullptr) {
      ASSIGN_OR_RETURN(map.import, BeginImport(call, map.header));
    }
    return absl::OkStatus();
  }

  absl::Status AddEntries(Call& call, const v1::MapEntries& entries) {
    ArrivingMap& map = maps_[filled_];
    RETURN_IF_ERROR(Open(call, map));
    const absl::StatusOr<int64_t> added = ImportEntries(call, entries, *map.import);
    RETURN_IF_ERROR(WithContext("map " + Quoted(map.name), added.status()));
    map.entries_due -= *added;
    if (map.entries_due >= 0) return absl::OkStatus();
    return InvalidArgument("map {} has more entries than its size", Quoted(map.name));
  }

  // Gives whether all loads have ended. A model that does not load disables only its version.
  bool LoadModels(Call& call) const {
    bool have_ended = true;
    for (const auto& [name, record] : restoration_.pipelines) {
      for (PipelineVersion version : record.versions) {
        restoration_.Bind(version);
        const PipelineModels* const models =
            call.backend().pipelines.LoadModels(*store_, name, version);
        if (models != nullptr && models->IsLoading()) have_ended = false;
      }
    }
    return have_ended;
  }

  absl::StatusOr<Action> Publish(Call& call) {
    RETURN_IF_ERROR(store_->Change(call.context(), [&](CatalogContents& catalog) {
      return AddRestoration(restoration_, catalog);
    }));
    staged_.clear();
    for (const auto& [name, record] : restoration_.pipelines) {
      call.backend().pipelines.LoadModelsOf(call.context(), *store_, name);
    }
    spdlog::info("restored a backup of {} maps", maps_.size());
    for (const std::string& sentence : DescribeSharedTables(restoration_.pipelines)) {
      spdlog::warn("{}", sentence);
    }
    RETURN_IF_ERROR(ForgetVanishedNames(call, *store_));
    return Action{std::nullopt, Then::kFinish};
  }

  // Null before the header.
  MapStore* store_ = nullptr;
  // Until a map is staged, its id here is that of a stand-in.
  Restoration restoration_;
  // The versions in `restoration_` whose definitions are still to come, with their pipelines'
  // names.
  std::deque<std::pair<std::string, PipelineVersion*>> undefined_;
  size_t definition_bytes_ = 0;
  std::vector<ArrivingMap> maps_;
  // How many of `maps_` have all their entries.
  size_t filled_ = 0;
  std::vector<uint64_t> staged_;
};

}  // namespace

void AddBackupService(Methods& methods) {
  ServiceBuilder service(methods, "tensorops.v1.BackupService");
  service.Streaming<BackupHandler>("Backup", kBulkRead);
  service.Streaming<RestoreHandler>("Restore", kBulkWrite);
}

}  // namespace tensorops::server
