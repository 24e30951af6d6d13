#include <absl/container/flat_hash_set.h>
#include <absl/hash/hash.h>
#include <spdlog/spdlog.h>

#include <cstring>
#include <utility>

#include "core/maps/map_ops.h"
#include "core/maps/table_edits.h"
#include "core/tensor/shape.h"
#include "server/calls/registration.h"
#include "server/services/map_requests.h"
#include "server/services/services.h"
#include "wire/table_messages.h"

namespace tensorops::server {
namespace {

TableInfo InfoOfTable(const std::string& name, const TableSchema& schema, const MapInfo& first) {
  TableInfo info{name, schema, {}, first.size, first.position};
  for (const TableColumn& column : schema.columns) {
    info.map_names.push_back(ColumnMapName(name, column.name));
  }
  return info;
}

// Finds the first row of a load that repeats a key, in about 16 bytes of the store's memory a row.
class RepeatFinder {
 public:
  explicit RepeatFinder(Quota& memory) : memory_(memory) {}

  // `keys` is a vector, and `cells` its stored form. It fails only for a certain repeat.
  absl::Status Add(const Tensor& keys, const Column& cells) {
    const bool is_exact = cells.width() != kVariableWidth;
    std::vector<uint64_t> marks(cells.size());
    for (size_t i = 0; i < marks.size(); ++i) {
      if (is_exact) {
        std::memcpy(&marks[i], cells[i].data(), cells.width());
      } else {
        marks[i] = absl::HashOf(cells[i]);
      }
    }
    for (size_t i = 0; i < marks.size(); ++i, ++rows_) {
      if (i + kPrefetchDistance < marks.size()) seen_.prefetch(marks[i + kPrefetchDistance]);
      if (seen_.insert(marks[i]).second || !suspicion_.ok()) continue;
      ASSIGN_OR_RETURN(const Tensor key, keys.Rows(i, 1).Reshape({}));
      suspicion_ =
          InvalidArgument("row {} (counting from 0) repeats the key {}", rows_, ElementsText(key));
      if (is_exact) return suspicion_;
    }
    memory_.Resize(seen_.capacity() * (sizeof(uint64_t) + 1));
    return absl::OkStatus();
  }

  int64_t rows() const { return rows_; }

  // Two strings may have the same hash, so only the size of a map settles it.
  absl::Status Confirm(int64_t distinct_keys) const {
    return distinct_keys == rows_ ? absl::OkStatus() : suspicion_;
  }

 private:
  static constexpr size_t kPrefetchDistance = 16;

  Reservation memory_;
  absl::flat_hash_set<uint64_t> seen_;
  int64_t rows_ = 0;
  absl::Status suspicion_;
};

// As for a restore, every import stays open until the commit message.
class LoadTableHandler final : public Handler {
 public:
  ~LoadTableHandler() override {
    if (!staged_.empty()) DropStaged(*store_, staged_);
  }

  absl::StatusOr<Action> OnRequest(Call& call) override {
    ASSIGN_OR_RETURN(const auto* request, call.Parse<v1::LoadTableRequest>());
    if (request->part_case() == v1::LoadTableRequest::PART_NOT_SET ||
        request->has_header() != (store_ == nullptr)) {
      return InvalidArgument("a load needs one header, then rows, then one commit");
    }
    if (request->has_commit()) return Commit(call, request->commit().row_count());
    RETURN_IF_ERROR(request->has_header() ? Begin(call, request->header())
                                          : Add(call, request->rows()));
    return Action{std::nullopt, Action::Then::kRead};
  }

  absl::Status OnRequestsEnded() override {
    return absl::AbortedError("the load ended without a commit message, so nothing was changed");
  }

 private:
  absl::Status Begin(Call& call, const v1::LoadTableRequest::Header& message) {
    ASSIGN_OR_RETURN(store_, call.backend().store());
    RETURN_IF_ERROR(CheckTableName("table_name", message.table_name()));
    ASSIGN_OR_RETURN(TableSchema schema, wire::DecodeTableSchema(message.schema()));
    RETURN_IF_ERROR(CheckTableSchema(schema));
    header_ = {message.table_name(),        std::move(schema),     message.replace(),
               message.allow_spec_change(), message.allow_empty(), message.position()};
    ASSIGN_OR_RETURN(const CatalogContents now, store_->ReadCatalog(call.context()));
    RETURN_IF_ERROR(Rehearse(call, now));
    for (const TableColumn& column : header_.schema.columns) {
      const ImportHeader staged{.map_name = "",
                                .spec = header_.schema.SpecOf(column),
                                .staged = true,
                                .position = header_.position};
      const MapRecord* const old = now.Find(ColumnMapName(header_.table_name, column.name));
      const MapOptions options =
          old != nullptr && old->spec == staged.spec ? old->options : MapOptions();
      ASSIGN_OR_RETURN(imports_.emplace_back(),
                       store_->BeginImport(call.context(), staged, options));
    }
    repeats_.emplace(store_->memory());
    return absl::OkStatus();
  }

  // The last step decides; this spares the caller an upload that is bound to fail.
  absl::Status Rehearse(Call& call, const CatalogContents& now) const {
    const auto load = [&](CatalogContents& catalog) {
      std::vector<uint64_t> ids;
      for (const TableColumn& column : header_.schema.columns) {
        const uint64_t id = ids.emplace_back(NewId());
        catalog.staged[id] = {id, header_.schema.SpecOf(column)};
      }
      return AddTable(header_, ids, catalog);
    };
    return Edited(now, load, call.backend().config.max_maps).status();
  }

  absl::Status Add(Call& call, const v1::LoadTableRequest::Rows& message) {
    ASSIGN_OR_RETURN(const Tensor keys, call.decoder().Decode("keys", message.keys()));
    if (keys.rank() != 1 || std::cmp_not_equal(message.columns_size(), imports_.size())) {
      return InvalidArgument("rows needs a vector of keys and {} columns, but has {} and {}",
                             imports_.size(), TypeText(keys), message.columns_size());
    }
    for (size_t i = 0; i < imports_.size(); ++i) {
      const std::string field = "column " + Quoted(header_.schema.columns[i].name);
      ASSIGN_OR_RETURN(const Tensor values,
                       call.decoder().Decode(field, message.columns(static_cast<int>(i))));
      const absl::StatusOr<Rows> rows =
          EncodeEntries(imports_[i]->codec(), {keys, values}, call.context().budget());
      RETURN_IF_ERROR(WithContext(field, rows.status()));
      if (i == 0) RETURN_IF_ERROR(repeats_->Add(keys, rows->keys));
      RETURN_IF_ERROR(imports_[i]->Add(call.context(), *rows));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Action> Commit(Call& call, int64_t row_count) {
    if (row_count != repeats_->rows()) {
      return Error(absl::StatusCode::kAborted,
                   "commit.row_count is {}, but {} rows arrived, so nothing was changed", row_count,
                   repeats_->rows());
    }
    MapInfo column;
    for (std::unique_ptr<MapImport>& import : imports_) {
      ASSIGN_OR_RETURN(column, import->Commit(call.context()));
      import.reset();
      staged_.push_back(column.map_id);
      RETURN_IF_ERROR(repeats_->Confirm(column.size));
    }
    const std::string& name = header_.table_name;
    RETURN_IF_ERROR(store_->Change(call.context(), [&](CatalogContents& catalog) {
      if (row_count == 0 && !header_.allow_empty && catalog.tables.contains(name)) {
        return InvalidArgument("there are no rows; set allow_empty to replace table {} with none",
                               Quoted(name));
      }
      return AddTable(header_, staged_, catalog);
    }));
    staged_.clear();
    spdlog::info("loaded table {}: {} rows of {} columns", name, row_count, imports_.size());
    RETURN_IF_ERROR(ForgetVanishedNames(call, *store_));
    v1::LoadTableResponse response;
    *response.mutable_info() = wire::EncodeTableInfo(InfoOfTable(name, header_.schema, column));
    return Action{wire::MessageWriter(response), Action::Then::kFinish};
  }

  // Null before the header.
  MapStore* store_ = nullptr;
  TableHeader header_;
  // One for each column.
  std::vector<std::unique_ptr<MapImport>> imports_;
  std::optional<RepeatFinder> repeats_;
  std::vector<uint64_t> staged_;
};

absl::Status HandleListTables(Call& call, const v1::ListTablesRequest& request,
                              wire::MessageWriter& reply) {
  ASSIGN_OR_RETURN(const MapStore* store, call.backend().store());
  ASSIGN_OR_RETURN(const auto tables, store->Tables(call.context()));
  v1::ListTablesResponse response;
  for (const auto& [name, schema] : *tables) {
    if (!request.table_name().empty() && name != request.table_name()) continue;
    const absl::StatusOr<MapInfo> first =
        store->Describe(call.context(), ColumnMapName(name, schema.columns[0].name));
    // It has just been deleted, or has lost that column.
    if (ReasonOf(first.status()) == Reason::kMapAbsent) continue;
    RETURN_IF_ERROR(first.status());
    *response.add_tables() = wire::EncodeTableInfo(InfoOfTable(name, schema, *first));
  }
  reply.AddFields(response);
  return absl::OkStatus();
}

absl::Status HandleDeleteTable(Call& call, const v1::DeleteTableRequest& request,
                               wire::MessageWriter&) {
  ASSIGN_OR_RETURN(MapStore* const store, call.backend().store());
  RETURN_IF_ERROR(store->Change(call.context(), [&](CatalogContents& catalog) {
    return DeleteTable(request.table_name(), catalog);
  }));
  spdlog::info("deleted table {}", request.table_name());
  return ForgetVanishedNames(call, *store);
}

}  // namespace

void AddTableService(Methods& methods) {
  ServiceBuilder service(methods, "tensorops.v1.TableService");
  service.Streaming<LoadTableHandler>("LoadTable", kBulkWrite);
  service.Unary("ListTables", kLargeRead, HandleListTables);
  service.Unary("DeleteTable", kWrite, HandleDeleteTable);
}

}  // namespace tensorops::server
