#include "client/load/report/report.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "client/io/text.h"
#include "client/load/measures/step.h"

namespace tensorops::load {
namespace {

using Row = std::vector<std::string>;

constexpr Percentile kPercentiles[] = {kP50, {"p90", 0.9}, kP99, kP999, {"max", 1}};

Row TallyHeader(std::string first, std::string second, std::string last) {
  Row header = {std::move(first), std::move(second)};
  for (const Percentile& percentile : kPercentiles) header.emplace_back(percentile.name);
  header.insert(header.end(), {"Errors", "Checked", std::move(last)});
  return header;
}

Row TallyRow(std::string first, std::string second, const Tally& tally, std::string last) {
  Row row = {std::move(first), std::move(second)};
  for (const Percentile& percentile : kPercentiles) {
    row.push_back(tally.latency.count() == 0
                      ? "-"
                      : DurationText(tally.latency.Quantile(percentile.fraction)));
  }
  row.insert(row.end(), {CountText(tally.errors), CountText(tally.checked), std::move(last)});
  return row;
}

std::string RequestText(const CallPlan& call) {
  const std::string size = CountText(call.size);
  if (call.op == Op::kPipeline) return call.pipeline;
  if (!call.maps.empty()) {
    std::string keys = call.combiner ? fmt::format("{} {}bags of {}", size,
                                                   call.weighted ? "weighted " : "", call.bag_size)
                                     : size;
    keys += call.zipf == 0 ? " uniform keys" : fmt::format(" keys, Zipf {}", call.zipf);
    if (call.op != Op::kDlrm) return keys;
    return fmt::format("{} columns, {} x {}", call.columns, call.maps.size(), keys);
  }
  if (call.op != Op::kBucketize) return size + " values";
  return fmt::format("{} values, {} boundaries", size, CountText(call.boundaries));
}

std::string TableText(Table table) {
  table.rows.insert(table.rows.begin(), table.header);
  std::vector<size_t> widths(table.header.size());
  for (Row& row : table.rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      row[i] = cli::Printable(row[i]);
      widths[i] = std::max(widths[i], row[i].size());
    }
  }
  std::string text = "\n";
  for (const Row& row : table.rows) {
    text += fmt::format("{:<{}}", row.front(), widths.front());
    for (size_t i = 1; i + 1 < row.size(); ++i) text += fmt::format("  {:>{}}", row[i], widths[i]);
    text += (row.back().empty() ? "" : "  ") + row.back() + "\n";
  }
  return text;
}

}  // namespace

std::vector<std::string> SetupLines(const Report& report) {
  const Plan& plan = report.plan;
  const ServerInfo& server = report.server;
  std::string method = fmt::format(
      "{}; each step {} after {}",
      cli::Counted(static_cast<size_t>(plan.connections), "connection", "connections"),
      DurationText(plan.timing.duration),
      plan.timing.warmup == Duration::zero() ? "no warm-up"
                                             : DurationText(plan.timing.warmup) + " of warm-up");
  if (report.steps.back().load.is_open()) {
    method += plan.timing.arrivals == Arrivals::kFixed ? "; fixed arrivals" : "; Poisson arrivals";
  }
  return {fmt::format("Scenario {} on {} (tensorops {}, {}, {})", plan.scenario.name,
                      fmt::join(report.addresses, ", "), server.version, server.device,
                      cli::Counted(static_cast<size_t>(server.threads), "thread", "threads")),
          method};
}

std::string Headline(const Report& report) {
  if (!report.best) return "";
  const Step& best = report.steps[*report.best];
  const std::string p99 = DurationText(best.total.latency.Quantile(0.99));
  if (report.plan.searches()) {
    return fmt::format("The highest rate within the thresholds was {}, with a p99 of {}.",
                       LoadText(best.load), p99);
  }
  return fmt::format("At {}: {} replies/s, with a p99 of {}.", LoadText(best.load),
                     NumberText(best.throughput()), p99);
}

const CheckedStep& FeaturedStep(const Report& report) {
  return report.steps[report.best.value_or(0)];
}

std::string StepNotes(const Report& report, const CheckedStep& step) {
  std::vector<std::string_view> notes;
  if (report.plan.searches() && !step.load.is_open()) {
    notes.emplace_back("probe");
  } else if (!step.breaches.empty()) {
    notes.emplace_back("failed");
  } else if (report.steps.size() > 1 && &step == &FeaturedStep(report)) {
    notes.emplace_back("best");
  }
  if (step.generator_saturated()) {
    notes.emplace_back("tester busy");
  } else if (step.generator_late()) {
    notes.emplace_back("tester late");
  }
  return fmt::format("{}", fmt::join(notes, ", "));
}

Table StepsTable(const Report& report) {
  Table table{TallyHeader("Load", "Replies/s", "")};
  for (const CheckedStep& step : report.steps) {
    table.rows.push_back(TallyRow(LoadText(step.load), NumberText(step.throughput()), step.total,
                                  StepNotes(report, step)));
  }
  return table;
}

Table CallsTable(const Scenario& scenario, const Step& step) {
  Table table{TallyHeader("At " + LoadText(step.load), "Calls", "Request")};
  for (size_t i = 0; i < scenario.calls.size(); ++i) {
    table.rows.push_back(TallyRow(scenario.calls[i].name, CountText(step.kinds[i].calls),
                                  step.kinds[i], RequestText(scenario.calls[i])));
  }
  return table;
}

Table ErrorsTable(const Report& report) {
  std::map<std::string, Failures> all;
  for (const Step& step : report.steps) {
    for (const auto& [status, failures] : step.failures) {
      const auto [entry, is_first] = all.emplace(status, failures);
      if (!is_first) entry->second.count += failures.count;
    }
  }
  Table table{{"Error", "Calls", "Example"}};
  for (const auto& [status, failures] : all) {
    table.rows.push_back({status, CountText(failures.count), failures.first_message});
  }
  return table;
}

std::string SummaryText(const Report& report) {
  std::string text;
  const auto add_line = [&](const std::string& line) { text += cli::Printable(line) + "\n"; };
  for (const std::string& line : SetupLines(report)) add_line(line);
  text += TableText(StepsTable(report));
  if (report.plan.scenario.calls.size() > 1) {
    text += TableText(CallsTable(report.plan.scenario, FeaturedStep(report)));
  }
  if (const Table errors = ErrorsTable(report); !errors.rows.empty()) text += TableText(errors);
  text += "\n";
  if (report.best) add_line(Headline(report));
  for (const std::string& warning : report.warnings) add_line("Warning: " + warning);
  for (const std::string& problem : report.problems) add_line("Failed: " + problem);
  return text;
}

}  // namespace tensorops::load
