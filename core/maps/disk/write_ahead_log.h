#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

// Reads RocksDB's write-ahead log files. RocksDB itself does not say where one goes bad, and passes
// over a page of zeros without a word.
namespace tensorops::disk {

struct LoggedBatch {
  size_t offset = 0;
  // As rocksdb::WriteBatch takes it.
  std::string bytes;

  uint64_t first_sequence() const;
  uint64_t next_sequence() const;
};

struct LogContents {
  // Every whole batch, on either side of any damage.
  std::vector<LoggedBatch> batches;
  // Where the first bytes lie that belong to no whole batch.
  std::optional<size_t> bad_offset;
};

LogContents ParseLog(std::string_view bytes);
absl::StatusOr<LogContents> ReadLog(const std::filesystem::path& path);

// All that follows the first bad or missing batch in a database's logs.
struct TornEnd {
  struct Part {
    std::filesystem::path log;
    size_t offset;
  };

  // Oldest first. None if the logs are sound.
  std::vector<Part> parts;
  // Whole batches in those parts.
  size_t stranded_batches = 0;
  // The sequence number after the last batch that is kept; zero if none is.
  uint64_t next_sequence = 0;
};

// Looks at the logs numbered `first_log` and up.
absl::StatusOr<TornEnd> FindTornEnd(const std::filesystem::path& database, uint64_t first_log = 0);
// Copies each part, durably, to `directory`/LOG.OFFSET.
absl::Status KeepAside(const TornEnd& end, const std::filesystem::path& directory);
// Removes the parts, and makes what is left of all logs durable.
absl::Status CutOff(const TornEnd& end, const std::filesystem::path& database);

}  // namespace tensorops::disk
