#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

#include <atomic>
#include <cstdint>
#include <deque>
#include <span>

#include "core/base/mutex.h"
#include "core/maps/store.h"

// Lets readers of maps in memory see each write whole or not at all.
//
// A change is stored and prepared first, and then made visible in a short window. A reader takes no
// lock: it notes its maps' epochs, reads, and looks at them again. If a window came between, it
// reads once more under locks that hold windows off. So a reader runs at most twice, a change waits
// only for those second runs, and a change that waits holds up no first run.
namespace tensorops {

// What readers need to know of the changes to one map.
struct Visibility {
  // Held exclusively through a window. Several are taken in the order of their addresses.
  SharedMutex mutex;
  // Rises as a window opens and as it closes, so it is odd in between.
  std::atomic<uint64_t> epoch = 0;
  std::atomic<uint64_t> position = 0;
};

// Open for as long as it lasts.
class ChangeWindow {
 public:
  // They must be in the order of their addresses, and outlive the window.
  explicit ChangeWindow(std::span<Visibility* const> maps);
  ~ChangeWindow();

 private:
  const std::span<Visibility* const> maps_;
  std::deque<Lock<SharedMutex>> locks_;
};

// As MapStore::ReadWhole. Before each try, `open` sets `reading.maps` to LocalMaps or nulls, or
// leaves them so. `renamings` must rise before a name can be seen to stand for another map.
absl::Status ReadLocalMaps(const OpContext& context, MapReading& reading,
                           absl::FunctionRef<absl::Status()> read,
                           absl::FunctionRef<absl::Status()> open,
                           const std::atomic<uint64_t>& renamings);

}  // namespace tensorops
