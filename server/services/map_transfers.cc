#include <spdlog/spdlog.h>

#include "core/maps/map_rules.h"
#include "server/calls/registration.h"
#include "server/services/map_requests.h"
#include "server/services/services.h"

namespace tensorops::server {
namespace {

using Then = Action::Then;

absl::StatusOr<std::unique_ptr<MapCursor>> ScanMap(Call& call, std::string_view name) {
  ASSIGN_OR_RETURN(const std::shared_ptr<Map> map, OpenMap(call, name));
  return map->Scan(call.context());
}

template <typename Response>
absl::StatusOr<Action> Publish(Call& call, MapImport& import) {
  ASSIGN_OR_RETURN(const MapInfo info, import.Commit(call.context()));
  spdlog::info("{} with id {}: {} rows in {} bytes",
               info.name.empty() ? "staged a map" : "published map " + info.name, info.map_id,
               info.size, info.bytes);
  return Action{InfoReply<Response>(info), Then::kFinish};
}

class ImportHandler final : public Handler {
 public:
  absl::StatusOr<Action> OnRequest(Call& call) override {
    ASSIGN_OR_RETURN(const auto* request, call.Parse<v1::ImportMapRequest>());
    if (request->part_case() == v1::ImportMapRequest::PART_NOT_SET ||
        request->has_header() != (import_ == nullptr)) {
      return InvalidArgument("an import needs one header, then entries, then one commit");
    }
    if (request->has_commit()) return Commit(call, request->commit().entry_count());
    RETURN_IF_ERROR(request->has_header() ? Begin(call, request->header())
                                          : Add(call, request->entries()));
    return Action{std::nullopt, Then::kRead};
  }

  absl::Status OnRequestsEnded() override {
    return absl::AbortedError("the import ended without a commit message, so nothing was changed");
  }

 private:
  absl::Status Begin(Call& call, const v1::ImportMapRequest::Header& header) {
    ASSIGN_OR_RETURN(const std::optional<MapSpec> spec, wire::DecodeSpecField(header));
    ASSIGN_OR_RETURN(const std::optional<MapOptions> options, wire::DecodeOptionsField(header));
    ASSIGN_OR_RETURN(
        import_, BeginImport(call, {header.map_name(), spec, header.replace(),
                                    header.expected_map_id(), header.allow_spec_change(), options,
                                    header.staged(), header.digest(), header.position()}));
    return absl::OkStatus();
  }

  absl::Status Add(Call& call, const v1::MapEntries& message) {
    ASSIGN_OR_RETURN(const int64_t added, ImportEntries(call, message, *import_));
    received_ += added;
    return absl::OkStatus();
  }

  absl::StatusOr<Action> Commit(Call& call, int64_t entry_count) {
    if (entry_count == received_) return Publish<v1::ImportMapResponse>(call, *import_);
    return Error(absl::StatusCode::kAborted,
                 "commit.entry_count is {}, but {} entries arrived, so nothing was changed",
                 entry_count, received_);
  }

  std::unique_ptr<MapImport> import_;
  int64_t received_ = 0;
};

class ExportHandler final : public Handler {
 public:
  absl::StatusOr<Action> OnRequest(Call& call) override {
    ASSIGN_OR_RETURN(const auto* request, call.Parse<v1::ExportMapRequest>());
    ASSIGN_OR_RETURN(cursor_, ScanMap(call, request->map_name()));
    MapInfo info = cursor_->info();
    encoded_ = request->encoded();
    info.name = request->map_name();
    return Action{InfoReply<v1::ExportMapResponse>(info), Then::kContinue};
  }

  absl::StatusOr<Action> OnContinue(Call& call) override {
    ASSIGN_OR_RETURN(std::optional<wire::MessageWriter> part,
                     NextEntriesMessage(call, *cursor_, encoded_));
    if (!part) return Action{std::nullopt, Then::kFinish};
    wire::MessageWriter reply;
    reply.AddMessage(v1::ExportMapResponse::kEntriesFieldNumber, *std::move(part));
    return Action{std::move(reply), Then::kContinue};
  }

 private:
  std::unique_ptr<MapCursor> cursor_;
  bool encoded_ = false;
};

class CopyHandler final : public Handler {
 public:
  absl::StatusOr<Action> OnRequest(Call& call) override {
    ASSIGN_OR_RETURN(const auto* request, call.Parse<v1::CopyMapRequest>());
    RETURN_IF_ERROR(CheckMapName("source_name", request->source_name()));
    RETURN_IF_ERROR(CheckMapName("target_name", request->target_name()));
    ASSIGN_OR_RETURN(source_, ScanMap(call, request->source_name()));
    const MapRecord& source = source_->record();
    ASSIGN_OR_RETURN(target_, BeginImport(call, {.map_name = request->target_name(),
                                                 .spec = source.spec,
                                                 .options = source.options,
                                                 .position = source_->info().position}));
    return Action{std::nullopt, Then::kContinue};
  }

  absl::StatusOr<Action> OnContinue(Call& call) override {
    call.WaiveLimits();
    ASSIGN_OR_RETURN(const Rows rows,
                     source_->Next(call.context(), kMiB, MapCursor::Parts::kKeysAndValues));
    RETURN_IF_ERROR(
        call.context().budget().Charge("rows", rows.keys.bytes() + rows.values.bytes()));
    if (rows.keys.size() == 0) return Publish<v1::CopyMapResponse>(call, *target_);
    RETURN_IF_ERROR(target_->Add(call.context(), rows));
    return Action{std::nullopt, Then::kContinue};
  }

 private:
  std::unique_ptr<MapCursor> source_;
  std::unique_ptr<MapImport> target_;
};

}  // namespace

void AddMapTransfers(Methods& methods) {
  ServiceBuilder service(methods, kMapService);
  service.Streaming<ImportHandler>("ImportMap", kBulkWrite);
  service.Streaming<ExportHandler>("ExportMap", kBulkRead);
  service.Streaming<CopyHandler>("CopyMap", kBulkWrite);
}

}  // namespace tensorops::server
