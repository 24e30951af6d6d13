#pragma once

#include <absl/status/status.h>

#include <atomic>
#include <chrono>
#include <filesystem>
#include <list>

#include "core/base/mutex.h"
#include "core/maps/disk/disk_journal.h"

namespace tensorops::disk {

// The file system under a data directory: who may use its last space, and whether it still answers.
// Thread-safe.
//
// The more space a write frees, the later it is refused. New rows stop at the reserve, erases at
// half of it and checkpoints at a quarter. Changes to the catalogue never do, and if something else
// has filled the disk they get the space of a ballast file.
class Volume {
 public:
  using Clock = std::chrono::steady_clock;

  // Counts as in progress while it lives.
  class Operation {
   public:
    explicit Operation(Volume& volume);
    Operation(const Operation&) = delete;
    ~Operation();

   private:
    Volume& volume_;
    std::list<Clock::time_point>::iterator start_;
  };

  explicit Volume(const DiskOptions& options);

  // What RocksDB may take for a while, beyond its records, to flush and compact them. It writes
  // faster with more, so while the disk is far from full this is more than the reserve covers.
  size_t WorkingBytes();

  size_t FreeBytes(WritePurpose purpose);
  // STORE_FULL unless there is space for `bytes`.
  absl::Status CheckSpace(WritePurpose purpose, size_t bytes);
  // Drops the ballast if the disk is full, and restores it if there is space again.
  void TrimBallast();

  // Takes the sizes that health() gives.
  void Measure();
  // Touches no disk. `needed_bytes` leaves out the maps.
  DiskHealth health() const;

 private:
  size_t FreeBytes();
  size_t KeptFrom(WritePurpose purpose) const;

  const std::filesystem::path path_;
  rocksdb::Env* const env_;
  const size_t reserve_bytes_;
  const size_t working_bytes_;
  const size_t ballast_bytes_;
  std::atomic<size_t> free_bytes_ = 0;
  std::atomic<size_t> used_bytes_ = 0;

  // Never held while the disk is used.
  mutable Mutex mutex_;
  // Oldest first.
  std::list<Clock::time_point> starts_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorops::disk
