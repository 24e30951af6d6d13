#pragma once

#include <absl/status/statusor.h>
#include <atomic>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>
#include "client/load/workload/scenario.h"
#include "tensorops/client.h"

namespace tensorops::load {

// How the caller follows a load test, and ends it early.
struct Controls {
  // May be set from a signal handler. No more calls are sent, and those in flight are waited for.
  std::atomic<bool> stop = false;
  // Called often with a line of progress, on the thread that runs the test.
  std::function<void(const std::string&)> show_progress = [](const std::string&) {};
};

// A map on the servers, as calls see it.
struct TargetMap {
  std::string name;
  // How many keys there are to draw from.
  uint64_t rows = 0;
  // About how much memory a key and its value take.
  size_t row_bytes = 0;
  // Set if the map holds synthetic rows, and so has known answers.
  std::optional<int64_t> synthetic_width = {};
  RowEncoding encoding = RowEncoding::kNone;
  // Makes a batch of the keys of these rows. Thread-safe.
  std::function<Tensor(std::span<const uint64_t>)> keys_of = {};
};

// Reads keys from the start of an export of the map.
absl::StatusOr<TargetMap> SampleExisting(const Client& server, const MapPlan& plan,
                                         const Controls& controls);

// Provides a scenario's maps, and remembers which of them it made.
class Maps {
 public:
  // One client for each server, since servers need not share maps.
  explicit Maps(std::vector<Client> servers) : servers_(std::move(servers)) {}

  // Imports a synthetic map into every server under a random name, or reads keys of an existing one
  // from the first. Call RemoveMade afterwards, even if this fails.
  absl::StatusOr<TargetMap> Provide(const MapPlan& plan, const Controls& controls);

  // Deletes what Provide made. Returns a sentence about each map that may be left.
  std::vector<std::string> RemoveMade();

 private:
  struct Made {
    const Client* server;
    std::string name;
    // Zero if it is not known that the import was committed.
    uint64_t id = 0;
  };

  absl::Status Import(const Client& server, const std::string& name, const MapPlan& plan,
                      int64_t first_row, const Controls& controls);

  const std::vector<Client> servers_;
  std::vector<Made> made_;
  int64_t rows_made_ = 0;
};

}  // namespace tensorops::load
