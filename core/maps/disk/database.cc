#include "core/maps/disk/database.h"

#include <rocksdb/listener.h>
#include <rocksdb/sst_partitioner.h>
#include <rocksdb/table.h>
#include <rocksdb/wal_filter.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>
#include <cstdarg>
#include <cstdio>
#include <map>
#include <utility>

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

// Finds the torn end among the logs that RocksDB still needs, and hides it.
class TornEndFilter final : public rocksdb::WalFilter {
 public:
  explicit TornEndFilter(std::string path) : path_(std::move(path)) {}
  const char* Name() const override { return "TornEndFilter"; }
  const absl::StatusOr<TornEnd>& end() const { return end_; }

  void ColumnFamilyLogNumberMap(const std::map<uint32_t, uint64_t>& first_logs,
                                const std::map<std::string, uint32_t>&) override {
    end_ = FindTornEnd(path_, first_logs.begin()->second);
  }

  // NOLINTNEXTLINE(google-runtime-int): RocksDB's signature.
  WalProcessingOption LogRecordFound(unsigned long long, const std::string&,
                                     const rocksdb::WriteBatch& batch, rocksdb::WriteBatch*,
                                     bool*) override {
    return end_.ok() && LoadUnaligned<uint64_t>(batch.Data().data()) < end_->next_sequence
               ? WalProcessingOption::kContinueProcessing
               : WalProcessingOption::kIgnoreCurrentRecord;
  }

 private:
  const std::string path_;
  absl::StatusOr<TornEnd> end_ = TornEnd();
};

// A flush has the newest records of every map, so as one file it would overlap all older files, and
// be merged with them at each level. Cut by map, its parts move down without being rewritten. Small
// parts stay with their neighbours, or many quiet maps would make countless files.
class CutByMap final : public rocksdb::SstPartitioner {
 public:
  class Factory final : public rocksdb::SstPartitionerFactory {
   public:
    const char* Name() const override { return "CutByMap"; }
    std::unique_ptr<SstPartitioner> CreatePartitioner(const Context&) const override {
      return std::make_unique<CutByMap>();
    }
  };

  const char* Name() const override { return "CutByMap"; }
  rocksdb::PartitionerResult ShouldPartition(const rocksdb::PartitionerRequest& next) override {
    const bool cuts = next.current_output_file_size >= 64 * kKiB &&
                      !OfOneMap(*next.prev_user_key, *next.current_user_key);
    return cuts ? rocksdb::kRequired : rocksdb::kNotRequired;
  }
  bool CanDoTrivialMove(const rocksdb::Slice& first, const rocksdb::Slice& last) override {
    return first == last || OfOneMap(first, last);
  }

 private:
  // A key starts with a letter and an id.
  static bool OfOneMap(const rocksdb::Slice& left, const rocksdb::Slice& right) {
    return left.difference_offset(right) >= 1 + sizeof(uint64_t);
  }
};

// A compaction needs space for a copy of its inputs, so those are kept few and small.
size_t FileBytes(size_t working_bytes) { return std::max(working_bytes / 16, 64 * kKiB); }

}  // namespace

rocksdb::Options DatabaseOptions(rocksdb::Env* env) {
  rocksdb::Options options;
  if (env != nullptr) options.env = env;
  options.info_log = std::make_shared<WarningForwarder>();
  options.listeners = {std::make_shared<NoAutomaticRecovery>()};
  options.max_bgerror_resume_count = 0;
  // The default opens a damaged log without complaint, and drops all that follows the damage.
  options.wal_recovery_mode = rocksdb::WALRecoveryMode::kTolerateCorruptedTailRecords;
  options.max_manifest_file_size = kMiB;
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
  // A write that was waiting for a compaction learns only the text of that one's failure.
  const bool waited_for_space =
      status.IsIncomplete() && status.ToString().find("No space left") != std::string::npos;
  if (status.IsNoSpace() || waited_for_space) {
    return Error(Reason::kStoreFull, "the store's disk is full: {}", status.ToString());
  }
  if (status.IsCorruption() || status.IsPathNotFound() || status.IsNotFound() ||
      status.IsInvalidArgument()) {
    return absl::DataLossError(status.ToString());
  }
  return Error(Reason::kStoreUnavailable, "the store's disk failed: {}", status.ToString());
}

absl::StatusOr<ReadOnlyDatabase> ReadOnlyDatabase::Open(const std::string& path,
                                                        rocksdb::Env* env) {
  rocksdb::Options options = DatabaseOptions(env);
  TornEndFilter filter(path);  // RocksDB uses it only while it opens.
  ASSIGN_OR_RETURN(const TornEnd in_any_log, FindTornEnd(path));
  if (!in_any_log.parts.empty()) {
    options.wal_recovery_mode = rocksdb::WALRecoveryMode::kSkipAnyCorruptedRecords;
    options.wal_filter = &filter;
  }
  std::unique_ptr<rocksdb::DB> database;
  RETURN_IF_ERROR(ToStatus(rocksdb::DB::OpenForReadOnly(options, path, &database)));
  RETURN_IF_ERROR(filter.end().status());
  return ReadOnlyDatabase{std::move(database), *filter.end()};
}

absl::StatusOr<std::unique_ptr<rocksdb::DB>> OpenForWriting(const std::string& path, WriteMode mode,
                                                            rocksdb::Env* env) {
  rocksdb::Options options = DatabaseOptions(env);
  // Flushes and compactions give way to lookups, as our own bulk work does.
  for (const auto pool : {rocksdb::Env::HIGH, rocksdb::Env::LOW}) {
    options.env->LowerThreadPoolCPUPriority(pool, rocksdb::CpuPriority::kLow);
  }
  options.create_if_missing = mode.create;
  const size_t file_bytes = FileBytes(mode.working_bytes);
  options.write_buffer_size = file_bytes;
  options.target_file_size_base = file_bytes;
  options.level0_file_num_compaction_trigger = 2;
  options.level0_slowdown_writes_trigger = 4;
  options.level0_stop_writes_trigger = 4;
  options.level_compaction_dynamic_level_bytes = false;
  options.max_bytes_for_level_base = file_bytes;
  options.max_compaction_bytes = 4 * file_bytes;
  options.sst_partitioner_factory = std::make_shared<CutByMap::Factory>();
  if (mode.cramped) {
    options.avoid_flush_during_recovery = true;
    options.disable_auto_compactions = true;
    options.write_buffer_size = 4096 * kMiB;
  }
  std::unique_ptr<rocksdb::DB> database;
  RETURN_IF_ERROR(ToStatus(rocksdb::DB::Open(options, path, &database)));
  return database;
}

absl::Status SetWorkingBytes(rocksdb::DB& database, size_t working_bytes) {
  const size_t file_bytes = FileBytes(working_bytes);
  const size_t before = database.GetOptions().write_buffer_size;
  if (file_bytes == before) return absl::OkStatus();
  const std::string size = std::to_string(file_bytes);
  RETURN_IF_ERROR(
      ToStatus(database.SetOptions({{"write_buffer_size", size},
                                    {"target_file_size_base", size},
                                    {"max_bytes_for_level_base", size},
                                    {"max_compaction_bytes", std::to_string(4 * file_bytes)}})));
  if (file_bytes > before) return absl::OkStatus();
  rocksdb::FlushOptions soon;
  soon.wait = false;
  soon.allow_write_stall = true;
  return ToStatus(database.Flush(soon));
}

}  // namespace tensorops::disk
