#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <filesystem>
#include <memory>

#include "core/base/mutex.h"

namespace tensorops::disk {

// A data directory that this process has to itself, in a format that it can read.
class Directory {
 public:
  // Creates it if it is missing or empty, and makes all that is in it private to its owner.
  // FAILED_PRECONDITION, with nothing changed, if another process has it, if its format is newer,
  // or if it holds something else.
  static absl::StatusOr<std::unique_ptr<Directory>> Open(const std::filesystem::path& path);
  // For reading what is left of one. It changes nothing, and lets a damaged FORMAT pass.
  static absl::StatusOr<std::unique_ptr<Directory>> OpenDamaged(const std::filesystem::path& path);
  ~Directory();

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path database() const { return path_ / "db"; }
  // The folder's name is part of the stored format.
  std::filesystem::path snapshots() const { return path_ / "bases"; }
  // For the torn ends of logs.
  std::filesystem::path cut() const { return path_ / "cut"; }

  // Adds what to do to a DATA_LOSS. Any other status stays as it is.
  absl::Status Damaged(const absl::Status& cause) const;

  // Whether a database was ever completed here. Until one is, a failed start can begin afresh.
  bool initialised() const { return initialised_; }
  absl::Status MarkInitialised();
  // Makes servers that do not read `version` refuse the directory from now on. Thread-safe.
  absl::Status RaiseFormatTo(int version);

  // Waits until all that any process has written to this file system is on the disk.
  absl::Status SyncEverything() const;

  // RocksDB takes a log that has lost its end for one that was cut off by a crash. So the sequence
  // number of the last synced write is also kept outside it. That copy can fall behind but never
  // run ahead, and a database that ends before it has lost acknowledged writes: DATA_LOSS.
  absl::Status CheckReachesSynced(uint64_t last_sequence) const;
  // Thread-safe, both. A power cut takes back what was recorded since the last call of the second.
  void RecordSyncedSequence(uint64_t sequence);
  void PersistSyncedSequence();

 private:
  Directory(std::filesystem::path path, int descriptor)
      : path_(std::move(path)), descriptor_(descriptor) {}

  static absl::StatusOr<std::unique_ptr<Directory>> Take(const std::filesystem::path& path);
  absl::Status LockFile(int open_flags, int operation);
  // Reads the format, or makes sure that the directory is new. Writes nothing.
  absl::Status Identify();
  absl::Status ReadFormat();
  absl::Status WritePendingFormat(int version) const;
  absl::Status AdoptPendingFormat() const;

  const std::filesystem::path path_;
  const int descriptor_;
  int lock_file_ = -1;
  bool initialised_ = false;
  // Once the directory is open, this guards the version.
  Mutex format_mutex_;
  int version_ = 1;

  Mutex mutex_;
  int synced_file_ ABSL_GUARDED_BY(mutex_) = -1;
  uint64_t synced_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t persisted_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace tensorops::disk
