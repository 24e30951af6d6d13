#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <map>
#include <string>
#include <vector>
#include "client/load/measures/histogram.h"

// One level of load, held for a while, and what was measured.
namespace tensorops::load {

enum class Arrivals { kPoisson, kFixed };

// Exactly one of these is above zero.
struct Load {
  // A closed loop: this many callers, each of which sends when its last call has ended.
  int concurrency = 0;
  // An open loop: this many calls a second, whatever the server does.
  double rate = 0;

  bool is_open() const { return rate > 0; }
};

struct Timing {
  Duration warmup = std::chrono::seconds(1);
  Duration duration = std::chrono::seconds(5);
  Arrivals arrivals = Arrivals::kPoisson;
};

// Covers the calls that were scheduled after the warm-up, whenever they ended.
struct Tally {
  int64_t calls = 0;
  int64_t errors = 0;
  int64_t checked = 0;
  // Measured from each call's scheduled time. Failed calls count; unsent calls have no latency.
  Histogram latency;
};

// Failures that the load tester detects itself. The others go by their gRPC code and Reason.
constexpr char kWrongAnswer[] = "WRONG_ANSWER";
constexpr char kNotSent[] = "NOT_SENT";

struct Failures {
  int64_t count = 0;
  std::string first_message;
};

struct Interval {
  Duration start = {};
  Duration length = {};
  // Counts the calls that ended in this interval.
  int64_t replies = 0;
  int64_t errors = 0;
  // Covers the calls that were scheduled in this interval.
  Histogram latency = {};

  double PerSecond(int64_t count) const { return static_cast<double>(count) / ToSeconds(length); }
};

// The load tester's measurements of itself.
struct GeneratorStats {
  // The share of the time in which its busiest thread was running or waiting for a CPU.
  double busiest_thread = 0;
  // How late the calls of an open loop were sent, unless the server's backlog held them back.
  Histogram send_delay;
};

struct Step {
  Load load;
  // Shorter than planned if the test was stopped.
  Duration duration = {};
  // The successful replies that came within `duration`.
  int64_t replies = 0;
  Tally total = {};
  // For each of the scenario's calls.
  std::vector<Tally> kinds = {};
  std::map<std::string, Failures> failures = {};
  std::vector<Interval> timeline = {};
  GeneratorStats generator = {};

  double throughput() const { return static_cast<double>(replies) / ToSeconds(duration); }

  bool generator_saturated() const { return generator.busiest_thread >= 0.9; }
  // Whether late sends could account for half of the p99.
  bool generator_late() const {
    const Duration delay = generator.send_delay.Quantile(0.99);
    return delay >= std::chrono::milliseconds(1) && 2 * delay >= total.latency.Quantile(0.99);
  }
  bool generator_limited() const { return generator_saturated() || generator_late(); }
};

// Quantities as people read them.

// To three digits: "152 us", "1.5 ms", "2.01 s".
inline std::string DurationText(Duration duration) {
  const double seconds = ToSeconds(duration);
  if (seconds < 0.9995e-3) return fmt::format("{:.3g} us", seconds * 1e6);
  if (seconds < 0.9995) return fmt::format("{:.3g} ms", seconds * 1e3);
  return seconds < 100 ? fmt::format("{:.3g} s", seconds) : fmt::format("{:.0f} s", seconds);
}

// "0.25", "12,345".
inline std::string NumberText(double number) {
  if (number < 100) return fmt::format("{:.3g}", number);
  std::string text = fmt::format("{:.0f}", number);
  for (size_t end = text.size(); end > 3; end -= 3) text.insert(end - 3, ",");
  return text;
}

inline std::string CountText(int64_t count) { return NumberText(static_cast<double>(count)); }

inline std::string LoadText(Load load) {
  if (load.is_open()) return NumberText(load.rate) + " calls/s";
  return CountText(load.concurrency) + (load.concurrency == 1 ? " caller" : " callers");
}

}  // namespace tensorops::load
