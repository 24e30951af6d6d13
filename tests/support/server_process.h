#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tests/support/temp_dir.h"

namespace tensorops {

// Polls until `condition` holds. False if it still does not after `limit`.
bool Eventually(const std::function<bool()>& condition,
                std::chrono::seconds limit = std::chrono::seconds(60));

// The real server binary, on free loopback ports, with a memory store and no drain delay unless the
// flags say otherwise. It is killed with this object, or with the test's process.
class ServerProcess {
 public:
  // Returns once the server is ready, or has exited. `environment` holds NAME=VALUE strings.
  // `descriptors` is the hard limit of open files, unless it is zero.
  explicit ServerProcess(const std::vector<std::string>& flags = {},
                         const std::vector<std::string>& environment = {}, size_t descriptors = 0);
  ServerProcess(const ServerProcess&) = delete;
  ~ServerProcess();

  // Throws, with the log, if the server did not become ready.
  const std::string& address() const;
  const std::string& metrics_address() const { return metrics_address_; }
  pid_t pid() const { return pid_; }
  std::string log() const { return ReadFile(directory_ / "log"); }

  void Signal(int signal) const;
  bool running();
  // The exit status, or 128 plus the signal that ended it.
  int AwaitExit();

  std::string Scrape() const;
  // The value of one series, named as in the text format, labels included.
  std::optional<double> Metric(const std::string& series) const;
  // A line of /proc/PID/status in bytes, such as "VmRSS" or "VmHWM".
  size_t MemoryBytes(const std::string& name) const;

 private:
  TempDir directory_;
  pid_t pid_ = -1;
  std::optional<int> exit_status_;
  std::string address_;
  std::string metrics_address_;
};

}  // namespace tensorops
