#include "core/maps/disk/record_runs.h"

#include <rocksdb/convenience.h>

#include <memory>

#include "core/base/bytes.h"
#include "core/base/status.h"
#include "core/maps/disk/database.h"
#include "core/maps/disk/records.h"

namespace tensorops::disk {
namespace {

// No map lives long enough to use this write number.
std::string PastLog(uint64_t map_id) { return MakeKey(kLogPrefix, {map_id, UINT64_MAX}); }

}  // namespace

absl::StatusOr<LogEnd> ReplayRecords(rocksdb::Iterator& records, const std::string& prefix,
                                     LogEnd start, RowLayout layout,
                                     absl::FunctionRef<absl::Status(const Mutation&)> apply) {
  LogEnd end = start;
  for (records.Seek(ExtendKey(prefix, start.next_write));
       records.Valid() && records.key().starts_with(prefix); records.Next(), ++end.next_write) {
    if (records.key() != ExtendKey(prefix, end.next_write)) {
      return Error(absl::StatusCode::kDataLoss, "record {} is missing", end.next_write);
    }
    ASSIGN_OR_RETURN(const LoggedWrite write, DecodeWrite(records.value().ToStringView(), layout));
    for (const Mutation& mutation : write.mutations) RETURN_IF_ERROR(apply(mutation));
    if (write.position != 0) end.position = write.position;
  }
  RETURN_IF_ERROR(ToStatus(records.status()));
  return end;
}

absl::StatusOr<std::set<uint64_t>> LoggedIds(rocksdb::DB& db) {
  std::set<uint64_t> ids;
  const std::unique_ptr<rocksdb::Iterator> records(db.NewIterator({}));
  for (records->Seek(MakeKey(kLogPrefix, {})); records->Valid();) {
    const uint64_t id = MapIdOfKey(records->key().ToStringView());
    if (!ids.insert(id).second) return absl::DataLossError("it has a key that is not ours");
    records->Seek(PastLog(id));
  }
  RETURN_IF_ERROR(ToStatus(records->status()));
  return ids;
}

absl::Status TrimLog(rocksdb::DB& db, uint64_t map_id, const std::optional<Checkpoint>& keep,
                     bool compact) {
  const std::string first = MakeKey(kLogPrefix, {map_id});
  const std::string past_last = keep ? ExtendKey(first, keep->log_start) : PastLog(map_id);
  const rocksdb::Range range(first, past_last);
  {
    const std::unique_ptr<rocksdb::Iterator> records(db.NewIterator({}));
    records->Seek(first);
    if (!records->Valid() || records->key().compare(past_last) >= 0) {
      return ToStatus(records->status());
    }
  }
  RETURN_IF_ERROR(ToStatus(rocksdb::DeleteFilesInRange(&db, db.DefaultColumnFamily(), &range.start,
                                                       &range.limit, /*include_end=*/false)));
  // RocksDB's estimate for a range of the memtable is far out when records are few and large. After
  // a checkpoint it does not count: the map is being written, and the next flush drops those
  // records.
  uint64_t in_memory = 0;
  uint64_t in_files = 0;
  if (!keep) db.GetIntProperty(rocksdb::DB::Properties::kCurSizeAllMemTables, &in_memory);
  db.GetApproximateSizes(db.DefaultColumnFamily(), &range, 1, &in_files);

  rocksdb::WriteOptions synced;
  synced.sync = true;  // Like every write, or the synced sequence could run ahead of the disk.
  RETURN_IF_ERROR(ToStatus(db.DeleteRange(synced, db.DefaultColumnFamily(), first, past_last)));
  // A small log can wait for RocksDB's own compactions.
  if (!compact || in_memory + in_files < kMiB) return absl::OkStatus();
  // Unless forced, RocksDB may just move the dead records to the last level, and leave them there.
  rocksdb::CompactRangeOptions thorough;
  thorough.bottommost_level_compaction = rocksdb::BottommostLevelCompaction::kForceOptimized;
  thorough.allow_write_stall = true;
  return ToStatus(db.CompactRange(thorough, &range.start, &range.limit));
}

}  // namespace tensorops::disk
