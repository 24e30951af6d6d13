#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <map>
#include <numeric>

#include "tests/bench/wire/measure.h"

// Measures two ways of doing the same work in turns, and prints them as TSV.
namespace tensorops::bench {

constexpr size_t kCallerCounts[] = {1, 2, 4, 16};

struct Rounds {
  int count;
  load::Duration duration;
};

// A server, and its samples at each of kCallerCounts.
class Side {
 public:
  Side(std::string name, pid_t server, const std::function<std::unique_ptr<Caller>()>& connect)
      : name_(std::move(name)), server_(server) {
    std::generate_n(std::back_inserter(callers_), std::end(kCallerCounts)[-1], connect);
  }

  const std::string& name() const { return name_; }

  void Run(size_t callers, load::Duration duration) {
    samples_[callers].push_back(Measure(std::span(callers_).first(callers), server_, duration));
  }

  // Over the rounds, ascending.
  std::vector<double> Sorted(size_t callers, double Sample::*figure) const {
    std::vector<double> values;
    for (const Sample& sample : samples_.at(callers)) values.push_back(sample.*figure);
    std::sort(values.begin(), values.end());
    return values;
  }

  double Median(size_t callers, double Sample::*figure) const {
    const std::vector<double> values = Sorted(callers, figure);
    return std::midpoint(values[(values.size() - 1) / 2], values[values.size() / 2]);
  }

  // A figure at the number of callers that suits this server best.
  double Best(double Sample::*figure) const {
    std::vector<double> medians;
    for (const size_t callers : kCallerCounts) medians.push_back(Median(callers, figure));
    const auto [least, most] = std::minmax_element(medians.begin(), medians.end());
    return figure == &Sample::calls_per_second ? *most : *least;
  }

 private:
  std::string name_;
  pid_t server_;
  std::vector<std::unique_ptr<Caller>> callers_;
  std::map<size_t, std::vector<Sample>> samples_;
};

inline void PrintHeader() {
  fmt::print("work\tserver\tcallers\tcalls/s\tleast\tmost\tp50_us\tp99_us\tserver_us\tclient_us\n");
}

inline void PrintRow(std::string_view work, const Side& side, size_t callers) {
  const std::vector<double> rates = side.Sorted(callers, &Sample::calls_per_second);
  const auto median = [&](double Sample::*figure) { return side.Median(callers, figure); };
  fmt::print("{}\t{}\t{}\t{:.0f}\t{:.0f}\t{:.0f}\t{:.1f}\t{:.1f}\t{:.1f}\t{:.1f}\n", work,
             side.name(), callers, median(&Sample::calls_per_second), rates.front(), rates.back(),
             median(&Sample::p50_us), median(&Sample::p99_us),
             median(&Sample::server_cpu_us_per_call), median(&Sample::client_cpu_us_per_call));
}

inline void Alternate(std::string_view work, Side& ours, Side& peer, Rounds rounds) {
  // The sides alternate, and swap places each round, so that drift in the machine favours neither.
  for (int round = 0; round < rounds.count; ++round) {
    for (const size_t callers : kCallerCounts) {
      (round % 2 == 0 ? ours : peer).Run(callers, rounds.duration);
      (round % 2 == 0 ? peer : ours).Run(callers, rounds.duration);
    }
  }
  for (const Side* const side : {&ours, &peer}) {
    for (const size_t callers : kCallerCounts) PrintRow(work, *side, callers);
  }
}

}  // namespace tensorops::bench
