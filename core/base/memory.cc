#include "core/base/memory.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstdlib>
#include <list>
#include <new>

#include "core/base/mutex.h"

namespace tensorops {
namespace {

// Below this, malloc recycles well and a mapping of its own would be wasteful.
constexpr size_t kSmallestMapping = 128 * kKiB;

size_t MappedBytes(size_t size) { return RoundUp(size, static_cast<size_t>(getpagesize())); }

char* MapAnonymous(size_t size) {
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  return static_cast<char*>(data);
}

// Only aligned ranges can become huge pages, so map extra and trim both ends.
char* MapHugePages(size_t size) {
  char* const mapping = MapAnonymous(size + kHugePageBytes);
  const auto address = reinterpret_cast<uintptr_t>(mapping);
  const size_t lead = RoundUp(address, kHugePageBytes) - address;
  if (lead != 0) munmap(mapping, lead);
  munmap(mapping + lead + size, kHugePageBytes - lead);
  madvise(mapping + lead, size, MADV_HUGEPAGE);
  return mapping + lead;
}

// Eight sizes for each doubling, so that similar calls share buffers and at most an eighth is lost.
size_t SizeClass(size_t size) {
  const size_t rounded = RoundUp(size, std::bit_floor(size) / 8);
  return rounded > kHugePageBytes / 2 ? RoundUp(rounded, kHugePageBytes) : rounded;
}

class BufferCache {
 public:
  BufferCache();

  Pages Take(size_t size) {
    {
      Lock lock(mutex_);
      const auto match = std::find_if(idle_.begin(), idle_.end(),
                                      [&](const Pages& pages) { return pages.size() == size; });
      if (match != idle_.end()) {
        Pages pages = std::move(*match);
        idle_.erase(match);
        idle_bytes_ -= size;
        return pages;
      }
    }
    return Pages(size);
  }

  void Return(Pages pages) {
    const size_t limit = std::max(kBufferCacheBytes, pages.size());
    {
      Lock lock(mutex_);
      idle_bytes_ += pages.size();
      idle_.push_front(std::move(pages));
    }
    TrimTo(limit);
  }

  void TrimTo(size_t limit) {
    std::list<Pages> evicted;  // Unmapped after the lock is released.
    Lock lock(mutex_);
    while (idle_bytes_ > limit) {
      idle_bytes_ -= idle_.back().size();
      evicted.splice(evicted.end(), idle_, std::prev(idle_.end()));
    }
  }

 private:
  Mutex mutex_;
  // Most recently used first: those are the likeliest to be in the CPU's cache.
  std::list<Pages> idle_ ABSL_GUARDED_BY(mutex_);
  size_t idle_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

// Never destroyed, since a static tensor may outlive any other static.
BufferCache& Cache() {
  static auto* const cache = new BufferCache;
  return *cache;
}

// A forked child frees and allocates too, so it must not inherit a lock that another thread held.
BufferCache::BufferCache() {
  constexpr auto kLock = []() ABSL_NO_THREAD_SAFETY_ANALYSIS { Cache().mutex_.lock(); };
  constexpr auto kUnlock = []() ABSL_NO_THREAD_SAFETY_ANALYSIS { Cache().mutex_.unlock(); };
  pthread_atfork(kLock, kUnlock, kUnlock);
}

struct CachedBuffer {
  explicit CachedBuffer(size_t size) : pages(Cache().Take(size)) {}
  ~CachedBuffer() { Cache().Return(std::move(pages)); }
  Pages pages;
};

}  // namespace

Pages::Pages(size_t size) : data_(nullptr, Release{size}) {
  if (size >= kHugePageBytes) {
    data_.reset(MapHugePages(MappedBytes(size)));
  } else if (size >= kSmallestMapping) {
    data_.reset(MapAnonymous(MappedBytes(size)));
  } else {
    data_.reset(new char[size]());
  }
}

void Pages::UseSmallPages() const {
  if (size() >= kHugePageBytes) madvise(data(), MappedBytes(size()), MADV_NOHUGEPAGE);
}

void Pages::Populate(size_t offset, size_t bytes) const {
  // MADV_POPULATE_WRITE, which older headers lack and kernels before 5.14 refuse.
  constexpr int kPopulateForWriting = 23;
  if (size() < kSmallestMapping) return;
  const size_t first = offset - offset % static_cast<size_t>(getpagesize());
  madvise(data() + first, std::min(size(), offset + bytes) - first, kPopulateForWriting);
}

void Pages::Release::operator()(char* data) const {
  if (size >= kSmallestMapping) {
    munmap(data, MappedBytes(size));
  } else {
    delete[] data;
  }
}

std::shared_ptr<char> AllocateBuffer(size_t size) {
  if (size < kSmallestMapping) return {new char[size], std::default_delete<char[]>()};
  const auto buffer = std::make_shared<CachedBuffer>(SizeClass(size));
  return {buffer, buffer->pages.data()};
}

void ReleaseCachedBuffers() { Cache().TrimTo(0); }

}  // namespace tensorops
