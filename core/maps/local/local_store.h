#pragma once

#include <absl/status/statusor.h>

#include <chrono>
#include <limits>
#include <memory>

#include "core/base/bytes.h"
#include "core/maps/local/journal.h"
#include "core/maps/store.h"
#include "core/runtime/cancellation.h"

namespace tensorops {

struct LocalStoreOptions {
  // All maps and imports together. What is already stored loads even if it is more.
  size_t max_bytes = std::numeric_limits<size_t>::max();
  // Of named maps that no version owns.
  size_t max_maps = 1024;
  // How long a staged map waits to be named.
  std::chrono::milliseconds staged_timeout = std::chrono::minutes(15);
  // A journal may hold this much more than twice a map's rows before the map's writers wait for a
  // checkpoint. Unset for a journal that stores nothing.
  std::optional<size_t> checkpoint_slack_bytes = {};
};

// A store that serves from this process's memory, with what `journal` holds already loaded.
// `cancellation` can cut the loading short.
absl::StatusOr<std::unique_ptr<MapStore>> OpenLocalStore(
    const LocalStoreOptions& options, std::unique_ptr<Journal> journal = NoJournal(),
    const Cancellation& cancellation = Cancellation());

}  // namespace tensorops
