#include "core/maps/redis/high_water_marks.h"

#include <algorithm>
#include <utility>

#include "core/base/status.h"

namespace tensorops::redis {

void HighWaterMarks::Observe(Counter counter, uint64_t value, Clock::time_point sent) {
  uint64_t before = 0;
  {
    Lock lock(mutex_);
    Mark& mark = marks_[static_cast<size_t>(counter)];
    // The reply to an earlier command may arrive after that to a later one.
    if (value == mark.value || (value < mark.value && sent <= mark.seen)) return;
    before = std::exchange(mark, Mark{value, Clock::now()}).value;
  }
  if (value > before) return;
  const bool is_log = counter == Counter::kLogHead;
  options_.warn(fmt::format(
      "the catalogue in Redis went backwards, from {} {} to {}, as after a restart, a failover or "
      "a flush; acknowledged {} are lost",
      is_log ? "log entry" : "revision", before, value,
      is_log ? "writes" : "changes to maps or pipelines"));
}

void HighWaterMarks::ObserveVersions(const PipelineRecords& pipelines) {
  Lock lock(mutex_);
  for (const auto& [name, record] : pipelines) {
    int64_t& last = last_numbers_[name];
    last = std::max(last, record.last_number);
  }
}

bool HighWaterMarks::RestoreVersionNumbers(PipelineRecords& pipelines) const {
  Lock lock(mutex_);
  // Counting first spares a search of `pipelines` for each name.
  size_t current = 0;
  for (const auto& [name, record] : std::as_const(pipelines)) {
    const auto last = last_numbers_.find(name);
    if (last != last_numbers_.end() && record.last_number >= last->second) ++current;
  }
  if (current == last_numbers_.size()) return false;
  for (const auto& [name, last] : last_numbers_) {
    const PipelineRecord* const stored = pipelines.Find(name);
    if (stored == nullptr || stored->last_number < last) pipelines[name].last_number = last;
  }
  return true;
}

}  // namespace tensorops::redis
