// The members of LocalStore that keep the maps' logs short.

#include <utility>

#include "core/base/status.h"
#include "core/maps/local/local_store_impl.h"

namespace tensorops::local {
namespace {

Entry* EntryOf(Catalog& catalog, const LocalMap& map) {
  for (auto& [name, entry] : catalog) {
    if (entry.map.get() == &map) return &entry;
  }
  return nullptr;
}

}  // namespace

std::optional<DiskHealth> LocalStore::disk_health() const {
  std::optional<DiskHealth> health = journal_->health();
  if (health && checkpoints_) health->needed_bytes += checkpoints_->NeededBytes();
  return health;
}

CheckpointScheduler::Maps LocalStore::AllMaps() const {
  CheckpointScheduler::Maps maps;
  ReaderLock lock(catalog_mutex_);
  maps.reserve(catalog_.size());
  for (const auto& [name, entry] : catalog_) maps.push_back(entry.map);
  return maps;
}

void LocalStore::AwaitSpace(LocalMap* writer, size_t bytes) {
  if (checkpoints_) checkpoints_->AwaitSpace(writer, bytes);
}

void LocalStore::CheckpointIfDue(LocalMap& map) {
  if (checkpoints_) checkpoints_->CheckpointIfDue(map);
}

void LocalStore::StopCheckpoints() {
  closing_.Cancel();
  if (checkpoints_) checkpoints_->Stop();
}

// Writes the map's rows as a new snapshot, which makes the old snapshot and the log so far
// needless.
absl::Status LocalStore::WriteCheckpoint(LocalMap& map, std::atomic<size_t>& written) {
  std::optional<Checkpoint> current;
  if (Catalog catalog = CopyCatalog(); const Entry* entry = EntryOf(catalog, map)) {
    current = entry->checkpoint;
  }
  if (!current) return absl::CancelledError();
  const LocalMap::Cut cut = map.TakeCut();
  Checkpoint next{.generation = current->generation + 1,
                  .log_start = cut.next_write,
                  .position = cut.cursor->info().position};

  const auto write_snapshot = [&] {
    ASSIGN_OR_RETURN(const auto snapshot, journal_->NewSnapshot(map.id(), next.generation));
    const auto add = [&](const Rows& rows) {
      RETURN_IF_ERROR(map.published ? snapshot->Add(rows) : absl::CancelledError());
      written += StoredBytes(rows);
      return absl::OkStatus();
    };
    RETURN_IF_ERROR(ForEachBatch(OpContext(nullptr, {}, &closing_), *cut.cursor, add));
    ASSIGN_OR_RETURN(next.chunks, snapshot->Finish());
    Lock change_lock(change_mutex_);
    Catalog catalog = CopyCatalog();
    Entry* const entry = EntryOf(catalog, map);
    if (entry == nullptr) return absl::CancelledError();
    entry->checkpoint = next;
    return Save(std::move(catalog), CurrentPipelines(), CurrentTables());
  };
  absl::Status status = write_snapshot();
  journal_->Discard(map.id(), status.ok() ? next : *current);
  if (status.ok()) map.ForgetWaste(cut);
  return status;
}

}  // namespace tensorops::local
