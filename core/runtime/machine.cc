#include "core/runtime/machine.h"

#include <absl/algorithm/container.h>
#include <absl/strings/str_split.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <thread>
#include <vector>

#include "core/base/bytes.h"

namespace tensorops {
namespace {

using Path = std::filesystem::path;

// The directories that can limit this process's use of `controller`. Without a cgroup namespace, a
// container's own group is mounted at the top, and the deeper directories simply do not exist.
std::vector<Path> CgroupDirectories(const Path& root, const std::string& controller) {
  std::vector<Path> directories;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const std::vector<std::string> controllers = absl::StrSplit(fields[1], ',');
    const bool unified = fields[1].empty();
    if (!unified && !absl::c_linear_search(controllers, controller)) continue;
    Path directory = root / "sys/fs/cgroup" / (unified ? "" : controller);
    directories.push_back(directory);
    for (const Path& part : Path(fields[2]).relative_path()) {
      directories.push_back(directory /= part);
    }
  }
  return directories;
}

// The numbers that a file starts with: none if it is missing, or says "max" or -1.
std::vector<size_t> ReadLimits(const Path& path) {
  std::vector<size_t> limits;
  std::ifstream file(path);
  for (int64_t limit = 0; file >> limit && limit > 0;) limits.push_back(static_cast<size_t>(limit));
  return limits;
}

size_t AffinityCpus() {
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof cpus, &cpus) != 0) return std::thread::hardware_concurrency();
  return static_cast<size_t>(CPU_COUNT(&cpus));
}

}  // namespace

std::optional<size_t> CpuQuota(const std::string& root) {
  std::optional<size_t> cpus;
  for (const Path& directory : CgroupDirectories(root, "cpu")) {
    std::vector<size_t> quota_and_period;
    for (const char* file : {"cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"}) {
      absl::c_copy(ReadLimits(directory / file), std::back_inserter(quota_and_period));
    }
    if (quota_and_period.size() != 2) continue;
    cpus = std::min(cpus.value_or(SIZE_MAX),
                    DivideRoundingUp(quota_and_period[0], quota_and_period[1]));
  }
  return cpus;
}

size_t UsableCpus(const std::string& root) {
  return std::clamp<size_t>(AffinityCpus(), 1, CpuQuota(root).value_or(SIZE_MAX));
}

size_t UsableMemoryBytes(const std::string& root) {
  auto bytes = static_cast<size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGE_SIZE));
  for (const Path& directory : CgroupDirectories(root, "memory")) {
    for (const char* file : {"memory.max", "memory.limit_in_bytes"}) {
      for (const size_t limit : ReadLimits(directory / file)) bytes = std::min(bytes, limit);
    }
  }
  return bytes;
}

}  // namespace tensorops
