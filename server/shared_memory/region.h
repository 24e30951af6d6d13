#pragma once

#include <absl/status/statusor.h>
#include <sys/types.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/mutex.h"
#include "core/runtime/budget.h"

namespace tensorops::server {

// Part of a POSIX shared memory object, mapped into the server. Thread-safe.
//
// Its owner can rewrite or shrink it at any moment. So whatever is read from it must be copied
// before it is checked, and nothing that is written to it may be trusted again. Touching a part
// that has gone raises SIGBUS, whose handler puts private memory in the mapping's place. The work
// then runs to its end, and CheckIntact reports the loss.
class Region {
 public:
  using Clock = std::chrono::steady_clock;

  struct Description {
    std::string name;
    // For shm_open.
    std::string key;
    uint64_t offset = 0;
    uint64_t size = 0;
  };

  static absl::StatusOr<std::shared_ptr<Region>> Open(Description description);
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region();

  const Description& description() const { return description_; }
  std::span<char> bytes() const { return bytes_; }
  // INVALID_ARGUMENT unless all of it is inside.
  absl::StatusOr<std::span<char>> Part(uint64_t offset, uint64_t size) const;
  // REGION_ABSENT if anything that was read or written so far may have missed the object.
  absl::Status CheckIntact() const;

  bool IsSameObject(const Region& other) const { return inode_ == other.inode_; }
  // Whether its owner has let go. One who held a flock at the opening does so by losing that, as
  // the kernel sees to if it dies. Any other does so by unlinking the object.
  bool IsAbandoned() const;

  // What OutputArea keeps from one call for the next.
  std::vector<size_t> output_offsets() const;
  void set_output_offsets(std::vector<size_t> places);

  std::atomic<Clock::time_point> last_use = Clock::now();

 private:
  struct Guard;

  Region(Description description, int descriptor)
      : description_(std::move(description)), descriptor_(descriptor) {}
  absl::Status Map();
  bool IsLocked() const;

  const Description description_;
  const int descriptor_;
  ino_t inode_ = 0;
  bool was_locked_ = false;
  // From the start of a page.
  std::span<char> mapping_;
  std::span<char> bytes_;
  Guard* guard_ = nullptr;

  mutable Mutex mutex_;
  std::vector<size_t> output_offsets_ ABSL_GUARDED_BY(mutex_);
};

// Bytes from a region that can no longer change, aligned for any dtype.
struct PrivateCopy {
  std::string_view bytes;
  std::shared_ptr<const void> owner;
};

absl::StatusOr<PrivateCopy> CopyFromRegion(std::span<const char> part, Budget& budget);

}  // namespace tensorops::server
