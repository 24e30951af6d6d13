#pragma once

#include <absl/status/statusor.h>

#include <atomic>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "core/base/mutex.h"

namespace tensorops::server {

struct NamedPipeline;

// The pipelines of --pipelines, one for each file. Thread-safe, but for Load.
class PipelineDirectory {
 public:
  using Set = std::map<std::string, std::shared_ptr<const NamedPipeline>, std::less<>>;

  static constexpr size_t kMostPipelines = 1024;

  // Reads every file of `path`, and replaces the whole set in one step. If any file is bad, the
  // error names it and the running set stays. Each file and its prepared form get `limit` bytes.
  absl::Status Load(const std::string& path, size_t limit);
  bool last_load_ok() const { return last_load_ok_; }

  // A pipeline stays usable through later loads.
  std::shared_ptr<const Set> All() const;
  // NOT_FOUND if there is none.
  absl::StatusOr<std::shared_ptr<const NamedPipeline>> Find(std::string_view name) const;

 private:
  mutable SharedMutex mutex_;
  std::shared_ptr<const Set> set_ ABSL_GUARDED_BY(mutex_) = std::make_shared<Set>();
  std::atomic<bool> last_load_ok_ = true;
};

}  // namespace tensorops::server
