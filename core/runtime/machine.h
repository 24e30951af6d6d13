#pragma once

#include <cstddef>
#include <optional>
#include <string>

namespace tensorops {

// What this process may use, which in a container is less than the host has. Both cgroup versions
// count, and so do the limits of ancestor groups. `root` is where /proc and /sys are found.

// In whole CPUs, rounded up.
std::optional<size_t> CpuQuota(const std::string& root = "/");

// The smaller of the CPU affinity and the CPU quota.
size_t UsableCpus(const std::string& root = "/");

// The smaller of the machine's memory and the memory limit.
size_t UsableMemoryBytes(const std::string& root = "/");

}  // namespace tensorops
