// Preloaded into a server, it makes some of its files stall or fail. The file that FAULT_FILE names
// holds "stall PREFIX" or "fail PREFIX", for the paths that start with PREFIX.
#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <cstdlib>
#include <fstream>
#include <string>

namespace {

// Waits out a stall. False, with errno set, if the operation is to fail.
bool MayUse(int descriptor) {
  std::array<char, PATH_MAX> path{};
  const std::string link = "/proc/self/fd/" + std::to_string(descriptor);
  if (readlink(link.c_str(), path.data(), path.size() - 1) <= 0 || path[0] != '/') return true;
  for (;; usleep(20'000)) {
    std::string fault;
    std::string prefix;
    if (!(std::ifstream(std::getenv("FAULT_FILE")) >> fault >> prefix) ||
        !std::string(path.data()).starts_with(prefix)) {
      return true;
    }
    errno = EIO;
    if (fault == "fail") return false;
  }
}

template <typename Function, typename... Arguments>
auto Guarded(Function*, const char* name, int descriptor, Arguments... arguments) {
  auto* const real = reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
  return MayUse(descriptor) ? real(descriptor, arguments...) : -1;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
ssize_t write(int descriptor, const void* bytes, size_t size) {
  return Guarded(write, "write", descriptor, bytes, size);
}
ssize_t pwrite(int descriptor, const void* bytes, size_t size, off_t offset) {
  return Guarded(pwrite, "pwrite", descriptor, bytes, size, offset);
}
int fsync(int descriptor) { return Guarded(fsync, "fsync", descriptor); }
int fdatasync(int descriptor) { return Guarded(fdatasync, "fdatasync", descriptor); }
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
