#pragma once

#include <absl/status/statusor.h>
#include <rocksdb/db.h>

#include <memory>
#include <string>

namespace tensorops::disk {

// The options of everything that this store asks RocksDB to read or write.
rocksdb::Options DatabaseOptions(rocksdb::Env* env);

// STORE_FULL for a full disk, DATA_LOSS for damage, else STORE_UNAVAILABLE.
absl::Status ToStatus(const rocksdb::Status& status);

enum class OpenMode {
  // Changes no file.
  kReadOnly,
  kReadWrite,
  kCreate,
};

// The database that holds the catalogue and the logs.
absl::StatusOr<std::unique_ptr<rocksdb::DB>> OpenDatabase(const std::string& path, OpenMode mode,
                                                          rocksdb::Env* env);

}  // namespace tensorops::disk
