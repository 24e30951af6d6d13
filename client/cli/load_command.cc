#include <absl/strings/numbers.h>

#include <cmath>
#include <csignal>

#include "client/cli/commands.h"
#include "client/cli/outputs.h"
#include "client/io/file.h"
#include "client/io/text.h"
#include "client/load/report/report.h"
#include "client/load/runner.h"
#include "core/base/status.h"

namespace tensorops::load {
namespace {

using cli::Parameter;
using cli::StatusLine;

constexpr cli::Help kHelp = {
    "Measure a server's latency and throughput under load",
    "tensorops load\n"
    "tensorops load lookup --concurrency 16 --duration 30s\n"
    "tensorops load bucketize --rate 1000,2000,4000 --html report.html\n"
    "tensorops load dlrm --concurrency 1,4\n"
    "tensorops load --pipeline ranker --rate 500\n"
    "tensorops load --find-rate --max-p99 5ms\n"
    "tensorops load scenario.json --rate 2000 --max-p99 10ms --max-errors 0.1% --json -"};

struct Range {
  double least;
  double most;
  bool whole = false;
};

absl::StatusOr<double> ParseNumber(const Parameter& option, const std::string& text, Range range) {
  double number = 0;
  if (absl::SimpleAtod(text, &number) && number >= range.least && number <= range.most &&
      (!range.whole || number == std::floor(number))) {
    return number;
  }
  return InvalidArgument("{} has {}, but needs a {}number from {} to {}", option.name, Quoted(text),
                         range.whole ? "whole " : "", range.least, range.most);
}

// Leaves `target` alone if the option was not given.
absl::Status ParseDuration(const Parameter& option, absl::Duration least, Duration& target) {
  if (!option.given) return absl::OkStatus();
  constexpr absl::Duration kMost = absl::Hours(1000);
  absl::Duration duration;
  if (!absl::ParseDuration(option.text, &duration) || duration < least || duration > kMost) {
    return InvalidArgument("{} is {}, but needs a time with a unit, from {} to {}", option.name,
                           Quoted(option.text), absl::FormatDuration(least),
                           absl::FormatDuration(kMost));
  }
  target = absl::ToChronoNanoseconds(duration);
  return absl::OkStatus();
}

struct LoadOptions {
  cli::Command command;
  const Parameter& concurrency =
      command.Option("-c,--concurrency N,...",
                     "Closed loop: callers that wait for replies; a step each [1,4,16,64]");
  const Parameter& rate =
      command.Option("-r,--rate N,...", "Open loop: calls a second, on schedule; a step each");
  const Parameter& find_rate =
      command.Flag("--find-rate", "Search for the highest rate that holds --max-p99");
  const Parameter& arrivals =
      command.Option("--arrivals KIND", "Of an open loop: poisson or fixed [poisson]");
  const Parameter& duration = command.Option("-d,--duration TIME", "Of each step [5s]");
  const Parameter& warmup = command.Option("--warmup TIME", "Before each step, not measured [1s]");
  const Parameter& connections = command.Option("--connections N", "To each server [2]");

  absl::Status Fill(Plan& plan) const {
    if (concurrency.given + rate.given + find_rate.given > 1) {
      return InvalidArgument("give only one of --concurrency, --rate and --find-rate");
    }
    if (!find_rate.given) RETURN_IF_ERROR(FillLoads(plan.loads));
    if (connections.given) {
      ASSIGN_OR_RETURN(const double count,
                       ParseNumber(connections, connections.text, {1, 256, true}));
      plan.connections = static_cast<int>(count);
    }
    return FillTiming(plan.timing);
  }

  absl::Status FillLoads(std::vector<Load>& loads) const {
    if (rate.given) {
      for (const std::string& text : cli::SplitList(rate.text)) {
        ASSIGN_OR_RETURN(loads.emplace_back().rate, ParseNumber(rate, text, {0.01, 1e7}));
      }
      return absl::OkStatus();
    }
    for (const auto& text : cli::SplitList(concurrency.given ? concurrency.text : "1,4,16,64")) {
      ASSIGN_OR_RETURN(const double callers, ParseNumber(concurrency, text, {1, 10'000, true}));
      loads.push_back({.concurrency = static_cast<int>(callers)});
    }
    return absl::OkStatus();
  }

  absl::Status FillTiming(Timing& timing) const {
    if (arrivals.given && !rate.given && !find_rate.given) {
      return InvalidArgument("--arrivals needs --rate or --find-rate");
    }
    if (arrivals.given && arrivals.text != "poisson" && arrivals.text != "fixed") {
      return InvalidArgument("--arrivals is {}, but needs poisson or fixed", Quoted(arrivals.text));
    }
    if (arrivals.text == "fixed") timing.arrivals = Arrivals::kFixed;
    RETURN_IF_ERROR(ParseDuration(warmup, absl::ZeroDuration(), timing.warmup));
    return ParseDuration(duration, absl::Milliseconds(100), timing.duration);
  }
};

struct ThresholdOptions {
  cli::Command command;
  const Parameter& max_p99 = command.Option("--max-p99 TIME", "Of each step");
  const Parameter& max_errors = command.Option("--max-errors N%", "Of each step's calls [0%]");
  const Parameter& min_throughput =
      command.Option("--min-throughput N", "Good replies a second, in the best step");

  absl::Status Fill(Thresholds& thresholds) const {
    if (max_p99.given) {
      RETURN_IF_ERROR(ParseDuration(max_p99, absl::Microseconds(1), thresholds.max_p99.emplace()));
    }
    if (max_errors.given && max_errors.text != "0") {
      // A bare 0.01 could be a fraction, a percentage or a count.
      if (!max_errors.text.ends_with('%')) {
        return InvalidArgument("--max-errors is {}, but needs a percentage, such as 0.1%",
                               Quoted(max_errors.text));
      }
      const std::string number = max_errors.text.substr(0, max_errors.text.size() - 1);
      ASSIGN_OR_RETURN(thresholds.max_error_percent, ParseNumber(max_errors, number, {0, 100}));
    }
    if (min_throughput.given) {
      ASSIGN_OR_RETURN(thresholds.min_throughput,
                       ParseNumber(min_throughput, min_throughput.text, {0, 1e9}));
    }
    return absl::OkStatus();
  }
};

// The files are opened before the test, so that a bad path does not cost a run.
class ReportFiles {
 public:
  using Render = std::string (*)(const Report&);

  absl::Status Open(const Parameter& path, Render render) {
    if (!path.given) return absl::OkStatus();
    ASSIGN_OR_RETURN(auto output, cli::Output::Open(path.text));
    files_.emplace_back(std::move(output), render);
    return absl::OkStatus();
  }

  // Writes every report even if one fails, and returns the first failure.
  absl::Status Write(const Report& report) const {
    absl::Status first_failure;
    for (const auto& [output, render] : files_) {
      const absl::Status written = output->Write(render(report));
      first_failure.Update(written.ok() ? output->Commit() : written);
    }
    return first_failure;
  }

 private:
  std::vector<std::pair<std::unique_ptr<cli::Output>, Render>> files_;
};

// The first signal ends the test in good order, with its maps removed. A second signal kills it.
absl::StatusOr<Report> RunUntilSignal(const ClientOptions& options, const Plan& plan) {
  static Controls controls;
  struct sigaction action = {};
  action.sa_handler = [](int) { controls.stop = true; };
  action.sa_flags = SA_RESTART | SA_RESETHAND;
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    // Under nohup a hangup is meant to go unnoticed.
    if (signal == SIGHUP && std::signal(SIGHUP, SIG_IGN) == SIG_IGN) continue;
    sigaction(signal, &action, nullptr);
  }
  std::signal(SIGPIPE, SIG_IGN);
  StatusLine status_line;
  controls.show_progress = [&](const std::string& text) { status_line.Show(text); };
  return RunLoadTest(options, plan, controls);
}

struct LoadCommand {
  cli::Command command;
  const cli::ConnectionOptions& connection;
  const Parameter& scenario = command.OptionalArgument(
      "SCENARIO", "A JSON file, or one of: " + BuiltInScenarioNames() + " [ranking]");
  const Parameter& pipeline =
      command.Option("--pipeline NAME", "In its place, one of the server's, with generated inputs");
  const Parameter& shared_memory =
      command.Option("--shared-memory PREFIX",
                     "The server's --shared-memory-prefix, for the tensors of pipelines");
  const Parameter& http =
      command.Option("--http ADDRESS", "Send the pipelines' calls to its --http-listen, as JSON");
  LoadOptions load{command.Section("Load")};
  ThresholdOptions thresholds{command.Section("Thresholds, past which it exits with 1")};
  cli::Command reports = command.Section("Reports");
  const Parameter& json = reports.Option("--json FILE", "Or - in place of the summary");
  const Parameter& html = reports.Option("--html FILE", "One page with charts");

  absl::StatusOr<Plan> MakePlan() const {
    Plan plan;
    plan.http_address = http.text;
    RETURN_IF_ERROR(load.Fill(plan));
    RETURN_IF_ERROR(thresholds.Fill(plan.thresholds));
    if (plan.searches() && !plan.thresholds.max_p99) {
      return InvalidArgument("--find-rate needs the latency to hold, such as --max-p99 5ms");
    }
    if (scenario.given && pipeline.given) {
      return InvalidArgument("give a SCENARIO or --pipeline, not both");
    }
    ASSIGN_OR_RETURN(plan.scenario, pipeline.given
                                        ? PipelineScenario(pipeline.text)
                                        : FindScenario(scenario.given ? scenario.text : "ranking"));
    return plan;
  }

  absl::Status Run(const Client&) const {
    ASSIGN_OR_RETURN(const Plan plan, MakePlan());
    ASSIGN_OR_RETURN(ClientOptions options, connection.Resolve());
    options.shared_memory = shared_memory.text;
    if (json.given && html.given && json.text == html.text) {
      return InvalidArgument("--json and --html cannot both go to {}", Quoted(json.text));
    }
    ReportFiles files;
    RETURN_IF_ERROR(files.Open(json, JsonReport));
    RETURN_IF_ERROR(files.Open(html, HtmlReport));

    ASSIGN_OR_RETURN(const Report report, RunUntilSignal(options, plan));
    absl::Status status = files.Write(report);
    if (json.text != "-" && html.text != "-") status.Update(cli::Print(SummaryText(report)));
    if (!report.problems.empty()) status.Update(absl::AbortedError("the load test failed"));
    return status;
  }
};

}  // namespace
}  // namespace tensorops::load

namespace tensorops::cli {

void AddLoadCommand(const Command& root, const ConnectionOptions& connection) {
  root.Add<load::LoadCommand>("load", load::kHelp, connection);
}

}  // namespace tensorops::cli
