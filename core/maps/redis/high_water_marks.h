#pragma once

#include <absl/container/flat_hash_map.h>

#include <array>
#include <cstdint>
#include <string>

#include "core/base/mutex.h"
#include "core/maps/pipeline_record.h"
#include "core/maps/redis/options.h"
#include "core/redis/waiting.h"

namespace tensorops::redis {

// How far this server has seen the catalogue advance. A restart or a failover can set Redis back,
// and then only its clients know what it had. Thread-safe.
class HighWaterMarks {
 public:
  // Numbers that only grow while Redis loses nothing.
  enum class Counter { kRevision, kLogHead };

  // The options must outlive it.
  explicit HighWaterMarks(const RedisOptions& options) : options_(options) {}

  // Takes a value from the reply to a command that was sent at `sent`. Warns if a higher value was
  // known by then.
  void Observe(Counter counter, uint64_t value, Clock::time_point sent);

  void ObserveVersions(const PipelineRecords& pipelines);
  // Raises each pipeline's last version number to the highest that was observed, and adds records
  // for pipelines that are missing. Gives whether that changed anything.
  bool RestoreVersionNumbers(PipelineRecords& pipelines) const;

 private:
  struct Mark {
    uint64_t value = 0;
    Clock::time_point seen = {};
  };

  const RedisOptions& options_;
  mutable Mutex mutex_;
  std::array<Mark, 2> marks_ ABSL_GUARDED_BY(mutex_) = {};
  // By pipeline.
  absl::flat_hash_map<std::string, int64_t> last_numbers_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorops::redis
