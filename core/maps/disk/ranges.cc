#include "core/maps/disk/ranges.h"

#include <rocksdb/convenience.h>

#include <utility>

#include "core/base/bytes.h"
#include "core/base/status.h"
#include "core/maps/disk/records.h"

namespace tensorops::disk {
namespace {

rocksdb::Status DeleteBases(const Database& database, const rocksdb::Slice& begin,
                            const rocksdb::Slice& end) {
  return rocksdb::DeleteFilesInRange(&database.db(), database.bases(), &begin, &end, false);
}

rocksdb::Status DeleteLog(const Database& database, const rocksdb::Slice& begin,
                          const rocksdb::Slice& end) {
  {
    const std::unique_ptr<rocksdb::Iterator> records = database.NewIterator(database.logs());
    records->Seek(begin);
    if (!records->Valid() || records->key().compare(end) >= 0) return records->status();
  }
  rocksdb::WriteOptions synced;
  synced.sync = true;  // Like every write, or the synced sequence could run ahead of the disk.
  const rocksdb::Status status = database.db().DeleteRange(synced, database.logs(), begin, end);
  if (!status.ok()) return status;
  // A small log can wait for RocksDB's own compactions.
  const rocksdb::Range range(begin, end);
  uint64_t bytes = 0;
  database.db().GetApproximateSizes(rocksdb::SizeApproximationOptions(), database.logs(), &range, 1,
                                    &bytes);
  if (bytes < kMiB) return status;
  return database.db().CompactRange({}, database.logs(), &begin, &end);
}

}  // namespace

absl::StatusOr<uint64_t> ReplayRecords(rocksdb::Iterator& records, const std::string& prefix,
                                       uint64_t first, RowLayout layout,
                                       absl::FunctionRef<absl::Status(const Mutation&)> apply) {
  const auto key_of = [&](uint64_t number) { return prefix + MakeKey(0, {number}).substr(1); };
  uint64_t next = first;
  for (records.Seek(key_of(first)); records.Valid() && records.key().starts_with(prefix);
       records.Next(), ++next) {
    if (records.key() != key_of(next)) {
      return Error(absl::StatusCode::kDataLoss, "record {} is missing", next);
    }
    ASSIGN_OR_RETURN(const Mutation mutation,
                     DecodeMutation(records.value().ToStringView(), layout));
    RETURN_IF_ERROR(apply(mutation));
  }
  RETURN_IF_ERROR(ToStatus(records.status()));
  return next;
}

absl::StatusOr<std::set<uint64_t>> StoredIds(const Database& database) {
  std::set<uint64_t> ids;
  for (const auto& [family, prefix] :
       {std::pair(database.logs(), kLogPrefix), std::pair(database.bases(), kBasePrefix)}) {
    const std::unique_ptr<rocksdb::Iterator> records = database.NewIterator(family);
    for (records->Seek(MakeKey(prefix, {})); records->Valid() && records->key()[0] == prefix;) {
      const uint64_t id = KeyNumber(records->key().ToStringView(), 0);
      ids.insert(id);
      records->Seek(PastPrefix(MakeKey(prefix, {id})));
    }
    RETURN_IF_ERROR(ToStatus(records->status()));
  }
  return ids;
}

rocksdb::Status DeleteAllBut(const Database& database, uint64_t id,
                             const std::optional<Checkpoint>& keep) {
  const std::string bases = MakeKey(kBasePrefix, {id});
  const std::string log = MakeKey(kLogPrefix, {id});
  if (!keep) {
    const rocksdb::Status status = DeleteBases(database, bases, PastPrefix(bases));
    return status.ok() ? DeleteLog(database, log, PastPrefix(log)) : status;
  }
  const std::string kept = MakeKey(kBasePrefix, {id, keep->generation});
  rocksdb::Status status = DeleteBases(database, bases, kept);
  if (status.ok()) status = DeleteBases(database, PastPrefix(kept), PastPrefix(bases));
  if (status.ok()) status = DeleteLog(database, log, MakeKey(kLogPrefix, {id, keep->log_start}));
  return status;
}

}  // namespace tensorops::disk
