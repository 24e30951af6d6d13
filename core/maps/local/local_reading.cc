#include "core/maps/local/local_reading.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "core/base/status.h"

namespace tensorops {

void LocalReading::Add(std::shared_ptr<LocalMap> map) {
  local_maps_.push_back(map.get());
  maps.push_back(std::move(map));
}

void LocalReading::Replace(size_t index, std::shared_ptr<LocalMap> map) {
  local_maps_[index] = map.get();
  maps[index] = std::move(map);
}

void LocalReading::Clear() {
  local_maps_.clear();
  maps.clear();
}

absl::Status LocalReading::Refresh() {
  const uint64_t naming = renamings_;
  return std::exchange(naming_, naming) == naming ? absl::OkStatus() : Reopen();
}

// Epochs only rise, so their sum is unchanged only if each of them is. None during a window.
std::optional<uint64_t> LocalReading::SumOfEpochs() const {
  uint64_t sum = 0;
  for (LocalMap* const map : local_maps_) {
    const uint64_t epoch = map == nullptr ? 0 : map->visibility().epoch.load();
    if (epoch % 2 != 0) return std::nullopt;
    sum += epoch;
  }
  return sum;
}

void LocalReading::NotePositions() {
  positions.resize(local_maps_.size());
  std::transform(local_maps_.begin(), local_maps_.end(), positions.begin(), [](LocalMap* map) {
    return map == nullptr ? 0 : map->visibility().position.load();
  });
}

// Since it never waits, it needs no order, and a map may come twice.
bool LocalReading::TryLock() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  for (LocalMap* const map : local_maps_) {
    if (map == nullptr) continue;
    if (!map->visibility().mutex.try_lock_shared()) {
      Unlock();
      return false;
    }
    locked_.push_back(&map->visibility());
  }
  if (renamings_ == naming_) return true;
  Unlock();
  return false;
}

void LocalReading::LockAll() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  for (LocalMap* const map : local_maps_) {
    if (map != nullptr) locked_.push_back(&map->visibility());
  }
  std::sort(locked_.begin(), locked_.end(), std::less());
  locked_.erase(std::unique(locked_.begin(), locked_.end()), locked_.end());
  for (Visibility* const map : locked_) map->mutex.lock_shared();
}

void LocalReading::Unlock() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  for (Visibility* const map : locked_) map->mutex.unlock();
  locked_.clear();
}

// The names must still hold once the epochs are noted, or the locks taken. Otherwise a map that has
// been swapped out could be read beside one that has since been changed along with its successor.
absl::Status LocalReading::ReadWhole(const OpContext& context,
                                     absl::FunctionRef<absl::Status()> read) {
  if (locked_.empty()) {
    std::optional<uint64_t> epochs;
    do {
      RETURN_IF_ERROR(Refresh());
      epochs = SumOfEpochs();
    } while (renamings_ != naming_);
    if (epochs) {
      NotePositions();
      absl::Status status = read();
      if (SumOfEpochs() == epochs) return status;
    }
    do {
      Unlock();
      RETURN_IF_ERROR(context.CheckWanted());
      RETURN_IF_ERROR(Refresh());
      LockAll();
    } while (renamings_ != naming_);
  }
  NotePositions();
  absl::Status status = read();
  Unlock();
  return status;
}

}  // namespace tensorops
