#pragma once

#include <absl/container/inlined_vector.h>

#include <atomic>
#include <memory>
#include <optional>

#include "core/maps/local/local_map.h"
#include "core/maps/reader.h"

namespace tensorops {

// A reading of maps in memory.
//
// Unless TryLock has succeeded, the first try takes no lock: it notes the maps' epochs, reads, and
// looks at them again. If a write's window came between, it reads once more under locks that hold
// windows off. So lookups run at most twice, and a write waits only for short or second tries.
class LocalReading : public MapReading {
 public:
  ~LocalReading() override { Unlock(); }

  bool in_memory() const override { return true; }
  bool TryLock() override;
  absl::Status ReadWhole(const OpContext& context, absl::FunctionRef<absl::Status()> read) override;

 protected:
  // `renamings` must rise before a name can be seen to stand for another map.
  explicit LocalReading(const std::atomic<uint64_t>& renamings)
      : renamings_(renamings), naming_(renamings) {}

  // A subclass adds its maps when it is made, and again in Reopen. Null is for an unused name.
  void Add(std::shared_ptr<LocalMap> map);
  void Replace(size_t index, std::shared_ptr<LocalMap> map);
  void Clear();
  std::span<LocalMap* const> local_maps() const { return local_maps_; }

 private:
  // Brings the maps up to date after a renaming. A failure ends ReadWhole.
  virtual absl::Status Reopen() { return absl::OkStatus(); }

  absl::Status Refresh();
  std::optional<uint64_t> SumOfEpochs() const;
  void LockAll();
  void Unlock();
  void NotePositions();

  const std::atomic<uint64_t>& renamings_;
  // What `renamings_` was before the maps were last opened.
  uint64_t naming_;
  // The same as `maps`.
  absl::InlinedVector<LocalMap*, 32> local_maps_;
  absl::InlinedVector<Visibility*, 32> locked_;
};

}  // namespace tensorops
