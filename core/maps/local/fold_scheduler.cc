#include "core/maps/local/fold_scheduler.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "core/base/bytes.h"
#include "core/base/status.h"

namespace tensorops {

void FoldScheduler::MakeRoom(LocalMap* writer, size_t bytes) {
  while (true) {
    const uint64_t ended = [&] {
      Lock lock(mutex_);
      return folds_ended_;
    }();
    if (!StartFoldForRoom(writer, bytes)) return;
    Lock lock(mutex_);
    while (folds_ended_ == ended) fold_ended_.Wait(mutex_);
  }
}

// Whether the write should wait for a fold, which is then under way.
bool FoldScheduler::StartFoldForRoom(LocalMap* writer, size_t bytes) {
  if (writer != nullptr && writer->wasted_bytes() > MostWaste(writer->row_bytes()) &&
      Start(*writer)) {
    return true;
  }
  const size_t room = host_.journal.Room(RoomFor::kNewRows);
  if (room >= bytes + host_.memory.used()) return false;

  // A map that is only read needs no room to be folded in.
  const Maps maps = host_.maps();
  size_t largest = 0;
  std::vector<std::pair<size_t, LocalMap*>> wasteful;
  for (const std::shared_ptr<LocalMap>& map : maps) {
    const size_t rows = map->row_bytes();
    const size_t waste = map->wasted_bytes();
    if (map.get() == writer || waste > LeastWaste(rows)) largest = std::max(largest, rows);
    if (waste > LeastWaste(rows)) wasteful.emplace_back(waste, map.get());
  }
  if (room >= bytes + largest - std::min<size_t>(largest, written_)) return false;
  {
    // A fold under way has taken room that it will give back.
    Lock lock(mutex_);
    if (!folding_.empty()) return true;
  }
  std::sort(wasteful.rbegin(), wasteful.rend());
  return std::any_of(wasteful.begin(), wasteful.end(),
                     [&](const auto& candidate) { return Start(*candidate.second); });
}

void FoldScheduler::FoldIfDue(LocalMap& map) {
  if (map.wasted_bytes() > MostWaste(map.row_bytes()) / 2) Start(map);
}

bool FoldScheduler::Start(LocalMap& map) {
  {
    Lock lock(mutex_);
    if (folding_.contains(map.id())) return true;
  }
  if (!map.published || host_.journal.Room(RoomFor::kFold) < map.row_bytes()) {
    return false;
  }
  Lock lock(mutex_);
  if (stopped_ || Clock::now() < next_attempt_) return false;
  if (folding_.insert(map.id()).second) {
    thread_.Submit([this, id = map.id(), weak = map.weak_from_this()] { Run(id, weak); });
  }
  return true;
}

void FoldScheduler::Run(uint64_t map_id, const std::weak_ptr<LocalMap>& weak) {
  const std::shared_ptr<LocalMap> map = weak.lock();
  const absl::Status status = map ? host_.fold(*map, written_) : absl::CancelledError();
  written_ = 0;
  const bool failed = !status.ok() && !absl::IsCancelled(status);
  {
    Lock lock(mutex_);
    if (failed) next_attempt_ = Clock::now() + std::chrono::seconds(1);
    folding_.erase(map_id);
    ++folds_ended_;
  }
  fold_ended_.WakeAll();
  if (failed) {
    spdlog::warn("could not fold the log of the map with id {}: {}", map_id, MessageOf(status));
  }
  if (status.ok()) FoldIfDue(*map);
}

void FoldScheduler::Stop() {
  Lock lock(mutex_);
  stopped_ = true;
  while (!folding_.empty()) fold_ended_.Wait(mutex_);
}

size_t FoldScheduler::NeededBytes() const {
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
