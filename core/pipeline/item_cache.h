#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

#include "core/base/memory.h"
#include "core/base/mutex.h"
#include "core/runtime/thread_pool.h"

namespace tensorops {

// Rows that were computed lately, each under a digest of all that it was computed from. So a row is
// never stale, only unwanted, and nothing has to be invalidated. Rows lie in a ring, where the
// newest overwrite the oldest. Thread-safe.
class ItemCache {
 public:
  using Digest = std::array<uint64_t, 2>;

  // One matrix of those whose rows go together. A digest always goes with the same widths.
  template <typename Byte>
  struct Part {
    Byte* rows;
    size_t width;
  };

  static constexpr size_t kMostBytes = size_t{256} << 30;

  // Takes at most `bytes` of memory, as it fills.
  explicit ItemCache(size_t bytes);

  // Whether rows of this many bytes are kept at all.
  bool Takes(size_t width) const;
  // Copies the row of each digest that is there. The others' rows are left untouched.
  void Find(std::span<const Digest> digests, std::span<const Part<char>> parts, bool* found) const;
  void Insert(std::span<const Digest> digests, std::span<const Part<const char>> parts);

  // What the ring has filled.
  size_t bytes() const { return filled_lines_ * kCacheLineBytes; }

  // The rows that runs took from here, and those that they computed to put here.
  std::atomic<size_t> hits = 0;
  std::atomic<size_t> misses = 0;

 private:
  // Points to where a row was put, which another may since have overwritten.
  struct Slot {
    // Of the digest, and never zero in a slot that has been used.
    uint32_t tag;
    uint32_t line;
  };
  using Bucket = std::array<Slot, kCacheLineBytes / sizeof(Slot)>;

  Bucket& BucketOf(const Digest& digest) const;
  // Null unless the bucket has the digest's tag.
  const char* EntryOf(const Digest& digest) const;
  void PopulateAhead() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const size_t buckets_;
  const size_t lines_;
  mutable SharedMutex mutex_;
  const Pages index_;
  // An entry is a digest, the row, and zeros to the end of a line. Writing moves forward, so an
  // entry whose digest is intact is whole.
  const Pages ring_;
  size_t next_line_ ABSL_GUARDED_BY(mutex_) = 0;
  std::atomic<size_t> filled_lines_ = 0;
  size_t populated_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  // Last, so that it stops before the ring goes.
  ThreadPool populator_{"item-cache", 1, ThreadPool::Priority::kBackground};
};

}  // namespace tensorops
