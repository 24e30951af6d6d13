#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>
#include <rocksdb/db.h>

#include <optional>
#include <set>
#include <string>

#include "core/maps/local/journal.h"

// Reads and deletes the runs of records that belong to one map.
namespace tensorops::disk {

// Applies the records `prefix` + `start.next_write`, the next and so on, and tells where they end.
// A gap is DATA_LOSS.
absl::StatusOr<LogEnd> ReplayRecords(rocksdb::Iterator& records, const std::string& prefix,
                                     LogEnd start, RowLayout layout,
                                     absl::FunctionRef<absl::Status(const Mutation&)> apply);

// The maps that have a log.
absl::StatusOr<std::set<uint64_t>> LoggedIds(rocksdb::DB& db);

// Deletes a map's log, but for what `keep` needs. Records that share a file with others free their
// space only if `compact` is set, which takes some space first.
absl::Status TrimLog(rocksdb::DB& db, uint64_t map_id, const std::optional<Checkpoint>& keep,
                     bool compact);

}  // namespace tensorops::disk
