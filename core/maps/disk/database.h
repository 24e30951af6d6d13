#pragma once

#include <absl/status/statusor.h>
#include <rocksdb/db.h>

#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace tensorops::disk {

// The options of everything that this store asks RocksDB to read or write.
rocksdb::Options DatabaseOptions(rocksdb::Env* env);

// STORE_FULL for a full disk, DATA_LOSS for damage, else STORE_UNAVAILABLE.
absl::Status ToStatus(const rocksdb::Status& status);

// An open RocksDB with our two column families. The default one holds the catalogue and the logs.
// Bases have their own, which only ever gains and loses whole files, and is never compacted.
class Database {
 public:
  enum class Mode {
    // Changes no file.
    kReadOnly,
    kReadWrite,
    kCreate,
  };

  static absl::StatusOr<std::unique_ptr<Database>> Open(const std::string& path, Mode mode,
                                                        rocksdb::Env* env);
  ~Database();

  rocksdb::DB& db() const { return *db_; }
  rocksdb::ColumnFamilyHandle* logs() const { return families_[0]; }
  rocksdb::ColumnFamilyHandle* bases() const { return families_[1]; }

  // For one pass over many bytes. Verifies every checksum.
  std::unique_ptr<rocksdb::Iterator> NewIterator(rocksdb::ColumnFamilyHandle* family) const;

 private:
  Database() = default;

  std::unique_ptr<rocksdb::DB> db_;
  std::vector<rocksdb::ColumnFamilyHandle*> families_;
};

}  // namespace tensorops::disk
