#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <compare>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/maps/health.h"
#include "core/maps/map.h"
#include "core/maps/pipeline_record.h"
#include "core/maps/table_record.h"
#include "tensorops/map_types.h"

namespace tensorops {

// A stored map is a snapshot of chunks, written once, and then a log of numbered writes.
struct Checkpoint {
  uint64_t generation = 0;
  uint64_t chunks = 0;
  // The first write that the snapshot does not contain.
  uint64_t log_start = 0;
  // The map's position as of the snapshot.
  uint64_t position = 0;
};

// Where one write lies among the logs.
struct WriteAddress {
  uint64_t map_id = 0;
  uint64_t number = 0;

  friend auto operator<=>(const WriteAddress&, const WriteAddress&) = default;
};

// One map's part of an ApplyChanges, which is one write in its log.
struct LoggedChange {
  WriteAddress address;
  const Column& erases;
  const Rows& inserts;
};

// How far a map's log goes.
struct LogEnd {
  uint64_t next_write = 0;
  uint64_t position = 0;
};

struct StoredMap {
  std::string name;
  MapRecord record;
  Checkpoint checkpoint;
};

struct StoredCatalog {
  std::vector<StoredMap> maps = {};
  PipelineRecords pipelines = {};
  TableRecords tables = {};
};

// Writes one snapshot. Dropping it unfinished leaves nothing. Not thread-safe.
class SnapshotWriter {
 public:
  virtual ~SnapshotWriter() = default;
  virtual absl::Status Add(const Rows& rows) = 0;
  // Makes the snapshot durable, and gives its number of chunks. It counts once a catalogue names
  // it.
  virtual absl::StatusOr<uint64_t> Finish() = 0;
};

// What a write is for, which decides how near to a full disk it may go.
enum class WritePurpose { kNewRows, kErase, kCheckpoint };

// A logged write is for a while both in a write-ahead log and in a table file.
constexpr size_t kCopiesOfALoggedWrite = 2;

// Makes a LocalStore's changes outlast the process. Thread-safe. A write that fails is undone
// before any later one is accepted, so what is stored never departs from what is served.
class Journal {
 public:
  virtual ~Journal() = default;

  // Start-up takes these three steps in order, and only the last one changes anything. Damage is
  // DATA_LOSS.
  virtual absl::StatusOr<StoredCatalog> LoadCatalog() = 0;
  virtual absl::StatusOr<LogEnd> Replay(const StoredMap& map,
                                        absl::FunctionRef<absl::Status(const Mutation&)> apply) = 0;
  virtual absl::Status StartWriting() = 0;

  virtual absl::StatusOr<std::unique_ptr<SnapshotWriter>> NewSnapshot(uint64_t map_id,
                                                                      uint64_t generation) = 0;
  // Logs the writes, numbered from `first_number`, all or none.
  virtual absl::Status Append(uint64_t map_id, uint64_t first_number,
                              std::span<const Mutation* const> mutations) = 0;
  // Logs the parts, all or none. A `position` of zero leaves the maps' own.
  virtual absl::Status AppendChanges(std::span<const LoggedChange> parts, uint64_t position) = 0;
  // Replaces the whole catalogue in one step. One call at a time.
  virtual absl::Status SaveCatalog(const StoredCatalog& catalog) = 0;
  // Frees what is stored for the map, but for what `keep` needs; if that fails, does it later.
  virtual void Discard(uint64_t map_id, std::optional<Checkpoint> keep) = 0;
  // As MapStore::Close.
  virtual absl::Status Close() { return absl::OkStatus(); }

  // How many bytes may be stored now.
  virtual size_t FreeBytes(WritePurpose /*purpose*/) { return SIZE_MAX; }
  // As MapStore::disk_health, but `needed_bytes` leaves out the maps.
  virtual std::optional<DiskHealth> health() const { return std::nullopt; }
};

// Stores nothing: the maps end with the process.
std::unique_ptr<Journal> NoJournal();

}  // namespace tensorops
