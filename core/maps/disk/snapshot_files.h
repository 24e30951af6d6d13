#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <set>

#include "core/maps/disk/volume.h"
#include "core/maps/local/journal.h"

namespace rocksdb {
class Env;
}

namespace tensorops::disk {

// Map id -> what to keep of it.
using Discards = std::map<uint64_t, std::optional<Checkpoint>>;

// The snapshots, each one RocksDB table file. So a snapshot is written just once, passes through
// neither a log nor a memtable, and its failure harms nothing else. Thread-safe.
//
// They are not ingested into the database: if the sync that ends an ingestion fails, RocksDB
// deletes the file although its manifest may name it, and the database never opens again.
class SnapshotFiles {
 public:
  SnapshotFiles(std::filesystem::path directory, rocksdb::Env* env)
      : directory_(std::move(directory)), env_(env) {}

  std::filesystem::path PathOf(uint64_t map_id, uint64_t generation) const;

  // `volume` must outlive the writer.
  std::unique_ptr<SnapshotWriter> NewWriter(uint64_t map_id, uint64_t generation,
                                            Volume& volume) const;

  // DATA_LOSS unless every chunk is there and sound.
  absl::Status Replay(const StoredMap& map,
                      absl::FunctionRef<absl::Status(const Mutation&)> apply) const;

  // The maps that have a snapshot here.
  std::set<uint64_t> Ids() const;
  // What cannot be deleted now is tried again at the next start.
  void Discard(const Discards& discards) const;

 private:
  const std::filesystem::path directory_;
  rocksdb::Env* const env_;
};

}  // namespace tensorops::disk
