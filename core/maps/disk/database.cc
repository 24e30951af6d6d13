#include "core/maps/disk/database.h"

#include <rocksdb/listener.h>
#include <rocksdb/table.h>
#include <rocksdb/version.h>
#include <spdlog/spdlog.h>

#include <array>
#include <cstdarg>
#include <cstdio>

#include "core/base/bytes.h"
#include "core/base/status.h"

namespace tensorops::disk {
namespace {

// In place of RocksDB's LOG file, which even a failed open would rotate. Whatever fails an
// operation also comes back in its status, so these lines are only detail.
class WarningForwarder final : public rocksdb::Logger {
 public:
  WarningForwarder() : Logger(rocksdb::WARN_LEVEL) {}

  void LogHeader(const char*, va_list) override {}
  void Logv(const char*, va_list) override {}
  void Logv(rocksdb::InfoLogLevel level, const char* format, va_list arguments) override {
    if (level < rocksdb::WARN_LEVEL || level == rocksdb::HEADER_LEVEL) return;
    std::array<char, 512> line{};
    std::vsnprintf(line.data(), line.size(), format, arguments);
    spdlog::debug("rocksdb: {}", line.data());
  }
};

// After a failed write the journal reopens the database itself, and undoes that write first.
class NoAutomaticRecovery final : public rocksdb::EventListener {
 public:
  void OnErrorRecoveryBegin(rocksdb::BackgroundErrorReason, rocksdb::Status,
                            bool* recover) override {
    *recover = false;
  }
};

}  // namespace

rocksdb::Options DatabaseOptions(rocksdb::Env* env) {
  rocksdb::Options options;
  if (env != nullptr) options.env = env;
  options.info_log = std::make_shared<WarningForwarder>();
  options.listeners = {std::make_shared<NoAutomaticRecovery>()};
  options.max_bgerror_resume_count = 0;
  // The default opens a damaged log without complaint, and drops all that follows the damage.
  options.wal_recovery_mode = rocksdb::WALRecoveryMode::kTolerateCorruptedTailRecords;
  options.write_buffer_size = 16 * kMiB;
  options.max_manifest_file_size = 16 * kMiB;
  options.max_open_files = 256;
  options.allow_fallocate = false;
  // Writing back as we go keeps a large import from stalling other writers' syncs at its end.
  options.bytes_per_sync = 4 * kMiB;
  options.stats_dump_period_sec = 0;
  options.stats_persist_period_sec = 0;
  // Embeddings do not compress, and each block is read once, at start-up.
  options.compression = rocksdb::kNoCompression;
  rocksdb::BlockBasedTableOptions table;
  table.no_block_cache = true;
  table.block_size = 64 * kKiB;
  table.checksum = rocksdb::kXXH3;
  table.format_version = 5;
  options.table_factory.reset(rocksdb::NewBlockBasedTableFactory(table));
  return options;
}

absl::Status ToStatus(const rocksdb::Status& status) {
  if (status.ok()) return absl::OkStatus();
  if (status.IsNoSpace()) {
    return Error(Reason::kStoreFull, "the store's disk is full: {}", status.ToString());
  }
  if (status.IsCorruption() || status.IsPathNotFound() || status.IsNotFound() ||
      status.IsInvalidArgument()) {
    return absl::DataLossError(status.ToString());
  }
  return Error(Reason::kStoreUnavailable, "the store's disk failed: {}", status.ToString());
}

absl::StatusOr<std::unique_ptr<rocksdb::DB>> OpenDatabase(const std::string& path, OpenMode mode,
                                                          rocksdb::Env* env) {
  rocksdb::Options options = DatabaseOptions(env);
  // Flushes and compactions give way to lookups, as our own bulk work does.
  for (const auto pool : {rocksdb::Env::HIGH, rocksdb::Env::LOW}) {
    options.env->LowerThreadPoolCPUPriority(pool, rocksdb::CpuPriority::kLow);
  }
  options.create_if_missing = mode == OpenMode::kCreate;
  const auto open = [&](auto* db) {
    return ToStatus(mode == OpenMode::kReadOnly ? rocksdb::DB::OpenForReadOnly(options, path, db)
                                                : rocksdb::DB::Open(options, path, db));
  };
#if ROCKSDB_MAJOR >= 10
  std::unique_ptr<rocksdb::DB> db;
  RETURN_IF_ERROR(open(&db));
  return db;
#else
  rocksdb::DB* db = nullptr;
  RETURN_IF_ERROR(open(&db));
  return std::unique_ptr<rocksdb::DB>(db);
#endif
}

}  // namespace tensorops::disk
