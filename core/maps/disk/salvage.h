#pragma once

#include <absl/status/statusor.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace tensorops {

struct SalvageReport {
  struct SavedMap {
    std::string name;
    // Chunks of its snapshot and writes of its log.
    size_t records = 0;
    // What of it is known to be missing, as sentences.
    std::vector<std::string> losses = {};
  };

  struct SavedPipeline {
    std::string name;
    size_t versions = 0;
    std::vector<int64_t> lost_versions = {};
  };

  // Whether nothing is missing, and nothing may be.
  bool whole() const;

  std::vector<SavedMap> maps;
  std::vector<SavedPipeline> pipelines;
  // Damage to files, which may have cost any map writes of which no trace is left.
  std::vector<std::string> damage;
};

// Copies what is readable in the data directory `from` into `to`, which must be missing or empty.
// `from` is never changed. Maps keep their names and ids, and published pipelines come along.
// Writes on both sides of a gap are kept, so a map with losses may have rows that are stale,
// missing or were erased. An ApplyChanges that has lost a part is left out of every map, unless a
// snapshot already has another part, and positions stop before the first loss. It holds the logs of
// `from` in memory, but not the snapshots.
absl::StatusOr<SalvageReport> Salvage(const std::string& from, const std::string& to);

}  // namespace tensorops
