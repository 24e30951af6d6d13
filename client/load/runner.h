#pragma once

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include <optional>
#include <string>
#include <vector>

#include "client/load/measures/step.h"
#include "client/load/workload/maps.h"
#include "client/load/workload/scenario.h"
#include "tensorops/client.h"

// A whole load test: connect, provide the maps, run the steps, remove the maps, and check the
// thresholds.
namespace tensorops::load {

struct Thresholds {
  std::optional<Duration> max_p99 = {};
  double max_error_percent = 0;
  // In successful replies a second. Only the best step must reach it.
  double min_throughput = 0;
};

struct Plan {
  Scenario scenario;
  // One step for each load. If empty, the test searches for the highest rate within the thresholds.
  std::vector<Load> loads = {};
  Timing timing = {};
  // The number of connections to each server.
  int connections = 2;
  Thresholds thresholds = {};
  // If not empty, the calls go there by HTTP, and must all be of named pipelines.
  std::string http_address = {};

  bool searches() const { return loads.empty(); }
};

struct CheckedStep : Step {
  // The thresholds that the step exceeded, each as a phrase.
  std::vector<std::string> breaches = {};
};

struct Report {
  Plan plan;
  std::vector<std::string> addresses = {};
  // The server at the first address.
  ServerInfo server = {};
  absl::Time start_time = {};
  // Closed loops and then open ones, each from light to heavy.
  std::vector<CheckedStep> steps = {};
  // The index of the heaviest load found by a search, or else of the highest throughput, among the
  // steps without a breach.
  std::optional<size_t> best = {};
  // Each is a sentence. The test has passed if there are no problems.
  std::vector<std::string> problems = {};
  std::vector<std::string> warnings = {};
};

// Fails only if the test cannot begin. The maps that it made are removed in any case.
absl::StatusOr<Report> RunLoadTest(const ClientOptions& options, const Plan& plan,
                                   const Controls& controls);

}  // namespace tensorops::load
