#pragma once

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>

#include "client/load/measures/histogram.h"

namespace tensorops::load {

// How much CPU this process's threads have wanted since the object was made. Time spent waiting for
// a CPU counts, so a thread that a crowded machine or a quota starves shows as busy.
class ThreadDemand {
 public:
  // The busiest live thread's demand, from 0 to 1. Zero if the kernel does not report it.
  double BusiestShare() const {
    Duration most = {};
    for (const auto& [thread, demand] : Sample()) {
      const auto before = before_.find(thread);
      most = std::max(most, before == before_.end() ? demand : demand - before->second);
    }
    return std::min(1.0, ToSeconds(most) / ToSeconds(Clock::now() - start_));
  }

 private:
  static std::map<std::string, Duration> Sample() {
    std::map<std::string, Duration> demands;
    std::error_code ignored;
    for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task", ignored)) {
      int64_t running = 0;
      int64_t waiting = 0;
      if (std::ifstream(thread.path() / "schedstat") >> running >> waiting) {
        demands[thread.path().filename()] = Duration(running + waiting);
      }
    }
    return demands;
  }

  Clock::time_point start_ = Clock::now();
  std::map<std::string, Duration> before_ = Sample();
};

}  // namespace tensorops::load
