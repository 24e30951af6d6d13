#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/maps/map.h"
#include "core/maps/pipeline_record.h"

namespace tensorops {

// The maps that one call looks keys up in. Not thread-safe.
class MapReading {
 public:
  virtual ~MapReading() = default;

  // Whether the maps are in this process. Then all but `positions` is set from the start, and
  // lookups need no network.
  virtual bool in_memory() const = 0;
  // Sets `version`, if the reading is of one. It fails as FindVersion does.
  virtual absl::Status AwaitVersion(const OpContext&) { return absl::OkStatus(); }
  // Holds off writes until ReadWhole ends or the reading is destroyed, which must be soon and on
  // this thread. ReadWhole then does not repeat. False, with nothing held, if that would need a
  // wait.
  virtual bool TryLock() { return false; }
  // Calls `read`, which looks keys up in `maps`, until one try has seen each write whole or not at
  // all, and gives that try's status. So each try must first undo what the last one did, and none
  // may write. A remote store may give up with UNAVAILABLE. It waits for no disk.
  virtual absl::Status ReadWhole(const OpContext& context,
                                 absl::FunctionRef<absl::Status()> read) = 0;

  // Null for a reading of names, unless its user sets it.
  std::shared_ptr<const PipelineVersion> version;
  // One for each name or binding, or null for a name that is unused. Each try may replace them.
  std::vector<std::shared_ptr<Map>> maps;
  // Once ReadWhole has succeeded: one for each map, as of what was read.
  std::vector<uint64_t> positions;
};

// What lookups and pipelines need of a store. Neither method waits. Thread-safe.
class MapReader {
 public:
  virtual ~MapReader() = default;

  // Whatever the names stand for at the moment that is read. They must outlive the reading.
  virtual std::unique_ptr<MapReading> ReadNames(std::span<const std::string> names) const = 0;
  // A published version and its maps; a `number` of zero is the active one. It fails as FindVersion
  // does, here or in AwaitVersion.
  virtual absl::StatusOr<std::unique_ptr<MapReading>> ReadVersion(std::string_view name,
                                                                  int64_t number) const = 0;
};

}  // namespace tensorops
