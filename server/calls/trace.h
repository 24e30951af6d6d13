#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace tensorops::server {

// What a run of a pipeline tells of itself, for its caller's profile or the log of slow calls.
struct Trace {
  struct Timing {
    std::string name;
    double seconds;
  };

  // Empty and zero for a pipeline that came with the request.
  std::string pipeline = {};
  int64_t version = 0;
  std::optional<int64_t> rows = {};
  // From the request itself. They are the caller's text.
  std::string request_id = {};
  std::string traceparent = {};

  // From the call's arrival to its first step: receiving, queueing and decoding.
  double wait_seconds = 0;
  // In the pipeline's order. Those that ran side by side overlap.
  std::vector<Timing> steps = {};
  double encoding_seconds = 0;

  // The wait, the steps and the encoding.
  std::vector<Timing> Profile() const {
    std::vector<Timing> profile = {{"wait", wait_seconds}};
    profile.insert(profile.end(), steps.begin(), steps.end());
    profile.push_back({"encoding", encoding_seconds});
    return profile;
  }
};

}  // namespace tensorops::server
