#include "core/maps/local/checkpoint_scheduler.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "core/base/bytes.h"
#include "core/base/status.h"

namespace tensorops {

void CheckpointScheduler::AwaitSpace(LocalMap* writer, size_t bytes) {
  while (true) {
    const uint64_t ended = [&] {
      Lock lock(mutex_);
      return checkpoints_ended_;
    }();
    if (!StartCheckpointForSpace(writer, bytes)) return;
    Lock lock(mutex_);
    while (checkpoints_ended_ == ended) checkpoint_ended_.Wait(mutex_);
  }
}

// Whether the write should wait for a checkpoint, which is then under way.
bool CheckpointScheduler::StartCheckpointForSpace(LocalMap* writer, size_t bytes) {
  if (writer != nullptr && writer->wasted_bytes() > MostWaste(writer->row_bytes()) &&
      Start(*writer)) {
    return true;
  }
  const size_t free_bytes = host_.journal.FreeBytes(WritePurpose::kNewRows);
  if (free_bytes >= bytes + host_.memory.used()) return false;

  // A map that is only read needs no space for a checkpoint.
  const Maps maps = host_.maps();
  size_t largest = 0;
  std::vector<std::pair<size_t, LocalMap*>> wasteful;
  for (const std::shared_ptr<LocalMap>& map : maps) {
    const size_t rows = map->row_bytes();
    const size_t waste = map->wasted_bytes();
    if (map.get() == writer || waste > LeastWaste(rows)) largest = std::max(largest, rows);
    if (waste > LeastWaste(rows)) wasteful.emplace_back(waste, map.get());
  }
  if (free_bytes >= bytes + largest - std::min<size_t>(largest, written_)) return false;
  {
    // A checkpoint under way has taken space that it will give back.
    Lock lock(mutex_);
    if (!running_.empty()) return true;
  }
  std::sort(wasteful.rbegin(), wasteful.rend());
  return std::any_of(wasteful.begin(), wasteful.end(),
                     [&](const auto& candidate) { return Start(*candidate.second); });
}

void CheckpointScheduler::CheckpointIfDue(LocalMap& map) {
  if (map.wasted_bytes() > MostWaste(map.row_bytes()) / 2) Start(map);
}

bool CheckpointScheduler::Start(LocalMap& map) {
  {
    Lock lock(mutex_);
    if (running_.contains(map.id())) return true;
  }
  if (!map.published || host_.journal.FreeBytes(WritePurpose::kCheckpoint) < map.row_bytes()) {
    return false;
  }
  Lock lock(mutex_);
  if (stopped_ || Clock::now() < next_attempt_) return false;
  if (running_.insert(map.id()).second) {
    thread_.Submit([this, id = map.id(), weak = map.weak_from_this()] { Run(id, weak); });
  }
  return true;
}

void CheckpointScheduler::Run(uint64_t map_id, const std::weak_ptr<LocalMap>& weak) {
  const std::shared_ptr<LocalMap> map = weak.lock();
  const absl::Status status = map ? host_.checkpoint(*map, written_) : absl::CancelledError();
  written_ = 0;
  const bool failed = !status.ok() && !absl::IsCancelled(status);
  {
    Lock lock(mutex_);
    if (failed) next_attempt_ = Clock::now() + std::chrono::seconds(1);
    running_.erase(map_id);
    ++checkpoints_ended_;
  }
  checkpoint_ended_.WakeAll();
  if (failed) {
    spdlog::warn("could not checkpoint the log of the map with id {}: {}", map_id,
                 MessageOf(status));
  }
  if (status.ok()) CheckpointIfDue(*map);
}

void CheckpointScheduler::Stop() {
  Lock lock(mutex_);
  stopped_ = true;
  while (!running_.empty()) checkpoint_ended_.Wait(mutex_);
}

size_t CheckpointScheduler::NeededBytes() const {
  // A journal may keep a little of a log that it has been told to discard.
  constexpr size_t kLeftOverBytes = kMiB;
  size_t total = 0;
  size_t largest = 0;
  for (const std::shared_ptr<LocalMap>& map : host_.maps()) {
    const size_t rows = map->row_bytes();
    total += rows + LeastWaste(rows) + kLeftOverBytes;
    largest = std::max(largest, rows);
  }
  return total + largest;
}

}  // namespace tensorops
