#pragma once

#include <absl/status/status.h>
#include <prometheus/histogram.h>

#include <array>
#include <atomic>
#include <map>
#include <memory>

#include "core/base/mutex.h"
#include "core/maps/pipeline_record.h"
#include "server/config/latency_buckets.h"

namespace tensorops::server {

// Thread-safe.
struct RunMetrics {
  static constexpr size_t kStatusCodes = 17;

  void Record(absl::StatusCode code, double its_seconds) {
    ++runs_by_code[static_cast<size_t>(code)];
    seconds.Observe(its_seconds);
  }

  std::array<std::atomic<size_t>, kStatusCodes> runs_by_code = {};
  prometheus::Histogram seconds{LatencyBuckets()};
};

// A pipeline's metrics stay with its name through reloads and new versions. Thread-safe.
class PipelineMetrics {
 public:
  void Record(int64_t version, absl::StatusCode code, double seconds) {
    all.Record(code, seconds);
    OfVersion(version)->Record(code, seconds);
  }

  std::shared_ptr<RunMetrics> OfVersion(int64_t version) {
    const Lock lock(mutex_);
    std::shared_ptr<RunMetrics>& metrics = by_version_[version];
    if (metrics == nullptr) metrics = std::make_shared<RunMetrics>();
    return metrics;
  }

  // Forgets the versions that have been deleted. One that is newer than `record` stays.
  void Retain(const PipelineRecord& record) {
    const Lock lock(mutex_);
    std::erase_if(by_version_, [&](const auto& entry) {
      return entry.first < record.versions.back().number && record.Find(entry.first) == nullptr;
    });
  }

  RunMetrics all;
  // Of the runs that succeeded.
  prometheus::Histogram rows{
      {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 16384, 65536}};

 private:
  Mutex mutex_;
  std::map<int64_t, std::shared_ptr<RunMetrics>> by_version_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorops::server
