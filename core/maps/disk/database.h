#pragma once

#include <absl/status/statusor.h>
#include <rocksdb/db.h>

#include <memory>
#include <string>

#include "core/maps/disk/write_ahead_log.h"

namespace tensorops::disk {

// The options of everything that this store asks RocksDB to read or write.
rocksdb::Options DatabaseOptions(rocksdb::Env* env);

// STORE_FULL for a full disk, DATA_LOSS for damage, else STORE_UNAVAILABLE.
absl::Status ToStatus(const rocksdb::Status& status);

// The database that holds the catalogue and the logs, as it would be with its torn end cut off.
// Opening it changes no file.
struct ReadOnlyDatabase {
  static absl::StatusOr<ReadOnlyDatabase> Open(const std::string& path, rocksdb::Env* env);

  std::unique_ptr<rocksdb::DB> database;
  TornEnd torn_end;
};

struct WriteMode {
  bool create = false;
  // About the most space that flushes and compactions may take at once.
  size_t working_bytes = 0;
  // Neither flushes nor compacts unless asked to, and so needs next to no space.
  bool cramped = false;
};

absl::StatusOr<std::unique_ptr<rocksdb::DB>> OpenForWriting(const std::string& path, WriteMode mode,
                                                            rocksdb::Env* env);

// Changes WriteMode::working_bytes, of a database that is open for writing and is not cramped.
absl::Status SetWorkingBytes(rocksdb::DB& database, size_t working_bytes);

}  // namespace tensorops::disk
