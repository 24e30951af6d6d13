// The members of LocalStore that build new maps.

#include <utility>

#include "core/base/status.h"
#include "core/maps/local/local_store_impl.h"
#include "core/maps/map_rules.h"

namespace tensorops::local {

class LocalStore::Import final : public MapImport {
 public:
  Import(LocalStore& store, ImportHeader header, MapRecord record,
         std::unique_ptr<SnapshotWriter> snapshot)
      : store_(store),
        header_(std::move(header)),
        map_(store.NewMap(std::move(record))),
        snapshot_(std::move(snapshot)) {
    map_->set_position(header_.position);
  }

  ~Import() override {
    if (map_->published) return;
    snapshot_.reset();
    map_.reset();
    store_.AwaitReaper();
  }

  RowCodec codec() const override { return map_->codec(); }

  absl::Status Add(const OpContext&, const Rows& rows) override {
    if (rows.keys.size() == 0) return absl::OkStatus();
    store_.AwaitSpace(nullptr, StoredBytes(rows));
    RETURN_IF_ERROR(map_->Load(rows));
    return snapshot_->Add(rows);
  }

  // In place of Add. The copy gets a snapshot of its own, so that it outlasts the source's files.
  absl::Status CopyFrom(const OpContext& context, LocalMap& source) {
    RETURN_IF_ERROR(map_->ShareRowsOf(source));
    return ForEachBatch(context, *map_->TakeCut().cursor, [&](const Rows& rows) {
      store_.AwaitSpace(nullptr, StoredBytes(rows));
      return snapshot_->Add(rows);
    });
  }

  absl::StatusOr<MapInfo> Commit(const OpContext&) override {
    ASSIGN_OR_RETURN(const uint64_t chunks, snapshot_->Finish());
    map_->Settle();
    MapInfo info = map_->Info();
    info.name = header_.map_name;
    const Entry entry{map_, {.chunks = chunks, .position = header_.position}};
    RETURN_IF_ERROR(store_.ApplyEdit(
        [&](CatalogContents& catalog) { return AddImport(header_, map_->record(), catalog); },
        &entry));
    return info;
  }

 private:
  LocalStore& store_;
  const ImportHeader header_;
  std::shared_ptr<LocalMap> map_;
  std::unique_ptr<SnapshotWriter> snapshot_;
};

absl::StatusOr<std::unique_ptr<MapImport>> LocalStore::BeginImport(const OpContext&,
                                                                   const ImportHeader& header,
                                                                   const MapOptions& options) {
  return NewImport(header, options);
}

absl::StatusOr<uint64_t> LocalStore::StageCopy(const OpContext& context, uint64_t id,
                                               const std::string& digest) {
  const std::shared_ptr<LocalMap> source = [&] {
    ReaderLock lock(catalog_mutex_);
    return EntriesById()[id].map;
  }();
  if (source == nullptr) return NoMapWithDigest(id, digest);
  const MapInfo info = source->Info();
  if (info.digest != digest) return NoMapWithDigest(id, digest);
  ASSIGN_OR_RETURN(const auto import, NewImport(HeaderOfStagedCopy(info), info.options));
  RETURN_IF_ERROR(import->CopyFrom(context, *source));
  ASSIGN_OR_RETURN(const MapInfo copy, import->Commit(context));
  return copy.map_id;
}

absl::StatusOr<std::unique_ptr<LocalStore::Import>> LocalStore::NewImport(
    const ImportHeader& header, const MapOptions& options) {
  RETURN_IF_ERROR(CheckImportHeader(header));
  ASSIGN_OR_RETURN(MapRecord record, MapRecord::New(header.spec, options));
  record.digest = header.digest;
  const CatalogContents now = [&] {
    ReaderLock lock(catalog_mutex_);
    return Contents();
  }();
  // The commit decides; this spares the caller an upload that is bound to fail.
  const auto add = [&](CatalogContents& catalog) { return AddImport(header, record, catalog); };
  RETURN_IF_ERROR(Edited(now, add, options_.max_maps).status());
  ASSIGN_OR_RETURN(std::unique_ptr<SnapshotWriter> snapshot, journal_->NewSnapshot(record.id, 0));
  return std::make_unique<Import>(*this, header, std::move(record), std::move(snapshot));
}

}  // namespace tensorops::local
