#pragma once

#include <absl/status/statusor.h>

#include <chrono>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/base/mutex.h"
#include "server/config/config.h"
#include "server/shared_memory/region.h"

namespace tensorops::server {

// The regions of shared memory that callers have registered. Thread-safe. A region that is removed
// stays mapped until the calls that use it have ended.
class Regions {
 public:
  // A region that no call has used for this long is freed when a new one needs its capacity.
  static constexpr std::chrono::minutes kEvictableAfter{10};

  // The regions of one credential, which are all that its callers can see. Each credential has its
  // own names.
  class Owned {
   public:
    // ALREADY_EXISTS if the name is in use, PERMISSION_DENIED if the key lacks the prefix or its
    // object is another credential's, and RESOURCE_EXHAUSTED past a limit.
    absl::Status Register(Region::Description description) const;
    // All of them if `name` is empty. One that is not there is no error.
    void Unregister(std::string_view name) const;
    // REGION_ABSENT if there is none. It counts as a use.
    absl::StatusOr<std::shared_ptr<Region>> Find(std::string_view name) const;
    std::vector<Region::Description> List() const;

   private:
    friend class Regions;
    Owned(Regions& regions, std::string credential)
        : regions_(&regions), credential_(std::move(credential)) {}

    Regions* regions_;
    std::string credential_;
  };

  explicit Regions(const Config& config) : config_(config) {}

  // `peer` is the caller's address as gRPC gives it, and `credential` any bytes that tell it from
  // other callers. UNIMPLEMENTED if shared memory is off, and PERMISSION_DENIED for a remote peer.
  absl::StatusOr<Owned> For(std::string_view peer, std::string credential);

  // Frees those that are abandoned or broken.
  void Sweep();
  // Removes the files of clients that died between making a region and registering it.
  void RemoveOrphans();

 private:
  using Key = std::pair<std::string, std::string>;

  template <typename Predicate>
  void RemoveIf(Predicate predicate);

  // Takes out as many idle regions as a new one of `size` bytes needs, the longest idle first, and
  // gives them. RESOURCE_EXHAUSTED, with none taken out, if all of them would not be enough.
  absl::StatusOr<std::vector<std::shared_ptr<Region>>> EvictFor(size_t size)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Config& config_;
  // Held while a region is opened or swept, since a test of its flock takes that for a moment.
  Mutex probe_mutex_;
  SharedMutex mutex_;
  // By credential, then name.
  std::map<Key, std::shared_ptr<Region>> regions_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tensorops::server
