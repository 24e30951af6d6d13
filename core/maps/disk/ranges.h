#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <optional>
#include <set>
#include <string>

#include "core/maps/disk/database.h"
#include "core/maps/journal.h"

// Reads and deletes the runs of records that belong to one map.
namespace tensorops::disk {

// Applies the records `prefix` + `first`, `first` + 1 and so on, and gives the number after the
// last. A gap is DATA_LOSS.
absl::StatusOr<uint64_t> ReplayRecords(rocksdb::Iterator& records, const std::string& prefix,
                                       uint64_t first, RowLayout layout,
                                       absl::FunctionRef<absl::Status(const Mutation&)> apply);

// The ids of all maps of which anything is stored.
absl::StatusOr<std::set<uint64_t>> StoredIds(const Database& database);

// As Journal::Discard.
rocksdb::Status DeleteAllBut(const Database& database, uint64_t id,
                             const std::optional<Checkpoint>& keep);

}  // namespace tensorops::disk
