#pragma once

#include <absl/status/statusor.h>

#include <chrono>
#include <memory>
#include <optional>
#include <string>

#include "core/maps/local/journal.h"

namespace rocksdb {
class Env;
}

namespace tensorops {

struct DiskOptions {
  std::string path;
  // Whether a write to a map waits for the disk, and so survives power loss. It survives the end of
  // the process either way. Changes to the list of maps always wait.
  bool sync_writes = true;
  // New rows are refused once the disk has less than this free, since freeing space takes a little
  // of its own. By default 64 MiB, or an eighth of a small disk.
  std::optional<size_t> reserve_bytes = {};
  // Whether a file holds a sixteenth as much again, for deleting a map when others fill the disk.
  bool keep_ballast = true;
  // After a disk fault, how long writes fail at once before the database is opened again.
  std::chrono::milliseconds repair_interval = std::chrono::seconds(1);
  // RocksDB's way to the file system; null for the real one.
  rocksdb::Env* env = nullptr;
};

// A journal in RocksDB, in the directory `options.path`. It takes the directory for this process
// and checks its format; neither that nor loading changes a directory that is then refused.
absl::StatusOr<std::unique_ptr<Journal>> OpenDiskJournal(const DiskOptions& options);

}  // namespace tensorops
