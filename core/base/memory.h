#pragma once

#include <cstddef>
#include <memory>

#include "core/base/bytes.h"

namespace tensorops {

constexpr size_t kHugePageBytes = 2 * kMiB;

// Zeroed memory for long-lived data. A large block is backed by huge pages where the system allows
// it, and goes straight back to the system when it is freed.
class Pages {
 public:
  Pages() = default;
  explicit Pages(size_t size);

  char* data() const { return data_.get(); }
  size_t size() const { return data_.get_deleter().size; }
  // For memory that is filled at random, where the first few writes would fault in all huge pages.
  void UseSmallPages() const;
  // Takes the page faults of a range now, if the system can. Other threads may be using it.
  void Populate(size_t offset, size_t bytes) const;

 private:
  struct Release {
    size_t size;
    void operator()(char* data) const;
  };
  std::unique_ptr<char, Release> data_{nullptr, Release{0}};
};

// The most that freed buffers hold while they wait to be reused. One that is larger waits alone.
constexpr size_t kBufferCacheBytes = 256 * kMiB;

// Uninitialised memory, aligned for any element. Large buffers are recycled,
// because faulting in fresh pages costs more than most kernels do. Thread-safe.
std::shared_ptr<char> AllocateBuffer(size_t size);

// Gives the buffers that wait for reuse back to the system.
void ReleaseCachedBuffers();

}  // namespace tensorops
