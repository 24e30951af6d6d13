#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "core/maps/health.h"
#include "core/maps/reader.h"
#include "core/maps/writer.h"
#include "core/runtime/quota.h"

namespace tensorops {

// All that a store holds, at one moment.
struct StoreSnapshot {
  // By name. Each cursor's info has the position that goes with its rows.
  std::map<std::string, std::unique_ptr<MapCursor>> maps = {};
  std::shared_ptr<const PipelineRecords> pipelines = {};
  std::shared_ptr<const TableRecords> tables = {};
};

// Keeps maps and published pipelines. Thread-safe. It must outlive the maps, readings, cursors and
// imports that it hands out. maps.proto and errors.proto give the rules and failures of each call.
//
// A write that fails with STORE_UNAVAILABLE may have happened. Any other failure changes nothing.
// A call that waits on the network gives up once its `context` is unwanted, and fails as that does;
// such a write too may have happened.
class MapStore : public MapReader, public MapWriter {
 public:
  // Whether reads wait on the network, and so must stay off the RPC and compute threads.
  virtual bool remote() const { return false; }

  // For a backup. May wait for writes to end.
  virtual absl::StatusOr<StoreSnapshot> ScanAll(const OpContext& context) = 0;
  // Drops the staged maps whose time is up, unless the store does so by itself. It never waits.
  virtual void ExpireStaged() {}

  // What counts against the store's limit: maps, imports, and what exports keep alive.
  virtual size_t bytes_in_use() const = 0;
  // Where those bytes are reserved, for what else is to count against the limit, such as models.
  virtual Quota& memory() = 0;
  // None for a store without a disk. It never waits for the disk.
  virtual std::optional<DiskHealth> disk_health() const { return std::nullopt; }
  // None for a store without mirrors. It never waits.
  virtual std::optional<MirrorHealth> mirror_health() const { return std::nullopt; }

  // Ends background work and makes every write durable, which may wait for the disk. Reads go on
  // afterwards, but writes may fail. Destruction does the same, but can only log a failure.
  virtual absl::Status Close() { return absl::OkStatus(); }
};

}  // namespace tensorops
