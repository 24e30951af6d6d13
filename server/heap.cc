// The process's allocation functions. A sanitizer needs them for itself.

#include "server/heap.h"

#ifdef TENSOROPS_SANITIZED
void tensorops::server::TrimHeap() {}
#else

#include <fmt/format.h>
#include <jemalloc/jemalloc.h>
#include <malloc.h>

#include <algorithm>
#include <cstdlib>
#include <new>

#include "core/onnx/run_memory.h"

using tensorops::onnx::MemoryMeter;

// glibc's malloc either faults in every large message afresh, or keeps tens of megabytes for each
// thread for good, so the server uses jemalloc.
//
// jemalloc reads this. Freed memory is reused until TrimHeap, whatever its size, and a large free
// run may be cut up for a socket's small buffers. With jemalloc's own gradual trimming, most of
// each large message is faulted in afresh, which takes nearly half of its call.
const char* malloc_conf = "dirty_decay_ms:-1,oversize_threshold:0,lg_extent_max_active_fit:20";

void tensorops::server::TrimHeap() {
  mallctl(fmt::format("arena.{}.purge", MALLCTL_ARENAS_ALL).c_str(), nullptr, nullptr, nullptr, 0);
}

// conda-forge's jemalloc does not replace this, but it does replace free.
extern "C" [[gnu::visibility("default")]] void* aligned_alloc(size_t alignment,
                                                              size_t size) noexcept {
  return memalign(alignment, size);
}

// As malloc_usable_size would give it, or `size` if that is too large to allocate.
static size_t AllocatedBytes(size_t size) {
  return std::max(size, nallocx(std::max<size_t>(size, 1), 0));
}

// These show the C++ heap to a model's MemoryMeter. ONNX Runtime keeps the text of strings there,
// outside its allocator, and one Tile of a long string could otherwise take all of the machine's
// memory.
void* operator new(size_t size) {
  if (MemoryMeter* const meter = MemoryMeter::current()) [[unlikely]] {
    meter->AdmitHeap(AllocatedBytes(size));
  }
  void* const data = std::malloc(size);
  if (data == nullptr) throw std::bad_alloc();
  return data;
}

void operator delete(void* data, size_t size) noexcept {
  if (data == nullptr) return;
  if (MemoryMeter* const meter = MemoryMeter::current()) [[unlikely]] {
    meter->Release(AllocatedBytes(size));
  }
  sdallocx(data, size, 0);
}

void operator delete(void* data) noexcept {
  if (MemoryMeter* const meter = MemoryMeter::current()) [[unlikely]] {
    meter->Release(malloc_usable_size(data));
  }
  std::free(data);
}

void* operator new[](size_t size) { return operator new(size); }
void operator delete[](void* data, size_t size) noexcept { operator delete(data, size); }
void operator delete[](void* data) noexcept { operator delete(data); }

#endif
