#pragma once

#include <string>
#include <string_view>
#include <vector>
#include "client/load/runner.h"

// A report's figures in words and tables, which the terminal and the HTML page both show. Only
// SummaryText is escaped: the rest may hold any bytes from a file or a server.
namespace tensorops::load {

struct Percentile {
  std::string_view name;
  double fraction;
};
constexpr Percentile kP50 = {"p50", 0.5};
constexpr Percentile kP99 = {"p99", 0.99};
constexpr Percentile kP999 = {"p99.9", 0.999};

// Its first and last columns hold text, and the others numbers.
struct Table {
  std::vector<std::string> header;
  std::vector<std::vector<std::string>> rows = {};
};

// What was tested, and how.
std::vector<std::string> SetupLines(const Report& report);
// The result in a sentence. Empty if no step was within the thresholds.
std::string Headline(const Report& report);
// The step to show in detail: the best, or else the lightest.
const CheckedStep& FeaturedStep(const Report& report);
// Such as "best" or "failed, tester busy".
std::string StepNotes(const Report& report, const CheckedStep& step);

Table StepsTable(const Report& report);
Table CallsTable(const Scenario& scenario, const Step& step);
// The failures of all steps. The table has no rows if nothing failed.
Table ErrorsTable(const Report& report);

std::string SummaryText(const Report& report);

// A page that has no scripts and fetches nothing, so it shows as a CI artifact or an attachment.
std::string HtmlReport(const Report& report);

// Scripts rely on its fields, which docs/cli.md lists.
std::string JsonReport(const Report& report);

}  // namespace tensorops::load
