#include "server/shared_memory/region.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <mutex>
#include <system_error>
#include <utility>

#include "core/base/memory.h"
#include "core/base/status.h"

namespace tensorops::server {

// Tells the signal's handler of one mapping. A handler can take no lock, so guards form a list that
// only grows, and are used again rather than freed.
struct Region::Guard {
  static Guard* Watch(std::span<char> mapping) {
    static std::once_flag installed;
    std::call_once(installed, [] {
      struct sigaction action {};
      action.sa_sigaction = OnBusError;
      action.sa_flags = SA_SIGINFO;
      sigaction(SIGBUS, &action, &earlier_action);
    });
    Guard* guard = first;
    while (guard != nullptr && guard->taken.exchange(true)) guard = guard->next;
    if (guard == nullptr) {
      guard = new Guard{.next = first};
      while (!first.compare_exchange_weak(guard->next, guard)) {
      }
    }
    guard->broken = false;
    guard->size = mapping.size();
    guard->start = mapping.data();
    return guard;
  }

  void Release() {
    start = nullptr;
    taken = false;
  }

  static void OnBusError(int /*signal*/, siginfo_t* fault, void* /*context*/) {
    const auto address = reinterpret_cast<uintptr_t>(fault->si_addr);
    for (Guard* guard = first; guard != nullptr && fault->si_code > 0; guard = guard->next) {
      char* const begin = guard->start;
      const size_t length = guard->size;
      // Reading the start again shows that the size is not that of the guard's next mapping.
      if (begin == nullptr || address - reinterpret_cast<uintptr_t>(begin) >= length ||
          begin != guard->start) {
        continue;
      }
      guard->broken = true;
      constexpr int kFlags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
      if (mmap(begin, length, PROT_READ | PROT_WRITE, kFlags, -1, 0) != MAP_FAILED) return;
    }
    // The fault is in no region, so it ends the process as it would without this handler.
    sigaction(SIGBUS, &earlier_action, nullptr);
    static_cast<void>(raise(SIGBUS));
  }

  static inline std::atomic<Guard*> first = nullptr;
  static inline struct sigaction earlier_action {};

  Guard* next = nullptr;
  std::atomic<bool> taken = true;
  std::atomic<char*> start = nullptr;
  std::atomic<size_t> size = 0;
  std::atomic<bool> broken = false;
};

absl::StatusOr<std::shared_ptr<Region>> Region::Open(Description description) {
  // Opening a pipe of that name must not wait. shm_open itself refuses a link.
  const int descriptor = shm_open(description.key.c_str(), O_RDWR | O_NONBLOCK, 0);
  if (descriptor < 0) {
    const std::error_code error(errno, std::generic_category());
    return Error(absl::StatusCode::kFailedPrecondition,
                 "cannot open the shared memory {}: {}; the server must share /dev/shm with its "
                 "caller, and be allowed to read and write that file",
                 Quoted(description.key), error.message());
  }
  std::shared_ptr<Region> region(new Region(std::move(description), descriptor));
  RETURN_IF_ERROR(region->Map());
  return region;
}

absl::Status Region::Map() {
  const auto& [name, key, offset, size] = description_;
  struct stat file {};
  const uint64_t file_size = fstat(descriptor_, &file) == 0 && S_ISREG(file.st_mode)
                                 ? static_cast<uint64_t>(file.st_size)
                                 : 0;
  if (size == 0) return InvalidArgument("byte_size is 0, but a region needs some bytes");
  if (offset > file_size || size > file_size - offset) {
    return InvalidArgument("the shared memory {} has {} bytes, too few for {} at the offset {}",
                           Quoted(key), file_size, size, offset);
  }
  const size_t lead = offset % static_cast<size_t>(sysconf(_SC_PAGESIZE));
  void* const start = mmap(nullptr, lead + size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_,
                           static_cast<off_t>(offset - lead));
  if (start == MAP_FAILED) {
    const std::error_code error(errno, std::generic_category());
    return Error(absl::StatusCode::kResourceExhausted, "cannot map the shared memory {}: {}",
                 Quoted(key), error.message());
  }
  mapping_ = {static_cast<char*>(start), lead + size};
  bytes_ = mapping_.subspan(lead);
  guard_ = Guard::Watch(mapping_);
  inode_ = file.st_ino;
  was_locked_ = IsLocked();
  return absl::OkStatus();
}

Region::~Region() {
  if (guard_ != nullptr) {
    guard_->Release();
    munmap(mapping_.data(), mapping_.size());
  }
  close(descriptor_);
}

absl::StatusOr<std::span<char>> Region::Part(uint64_t offset, uint64_t size) const {
  if (offset <= bytes_.size() && size <= bytes_.size() - offset) {
    return bytes_.subspan(offset, size);
  }
  return InvalidArgument("the region {} has {} bytes, too few for {} at the offset {}",
                         Quoted(description_.name), bytes_.size(), size, offset);
}

absl::Status Region::CheckIntact() const {
  if (!guard_->broken) return absl::OkStatus();
  return Error(Reason::kRegionAbsent,
               "the region {} has shrunk, or /dev/shm has no capacity for it; register it again",
               Quoted(description_.name));
}

std::vector<size_t> Region::output_offsets() const {
  Lock lock(mutex_);
  return output_offsets_;
}

void Region::set_output_offsets(std::vector<size_t> places) {
  Lock lock(mutex_);
  output_offsets_ = std::move(places);
}

bool Region::IsLocked() const {
  if (flock(descriptor_, LOCK_EX | LOCK_NB) != 0) return errno == EWOULDBLOCK;
  flock(descriptor_, LOCK_UN);
  return false;
}

bool Region::IsAbandoned() const {
  if (was_locked_) return !IsLocked();
  struct stat file {};
  return fstat(descriptor_, &file) != 0 || file.st_nlink == 0;
}

absl::StatusOr<PrivateCopy> CopyFromRegion(std::span<const char> part, Budget& budget) {
  RETURN_IF_ERROR(budget.Charge("the input", part.size()));
  std::shared_ptr<char> buffer = AllocateBuffer(part.size());
  std::copy(part.begin(), part.end(), buffer.get());
  const std::string_view bytes(buffer.get(), part.size());
  return PrivateCopy{bytes, std::move(buffer)};
}

}  // namespace tensorops::server
