#include "client/load/runner.h"

#include <absl/time/clock.h>

#include <algorithm>
#include <tuple>

#include "client/load/generator.h"
#include "client/load/http_calls.h"
#include "client/load/measures/step.h"
#include "client/load/rate_search.h"
#include "client/load/workload/maps.h"
#include "core/base/status.h"

namespace tensorops::load {
namespace {

// A search begins at half the throughput of this closed loop.
constexpr Load kProbe = {.concurrency = 32};
// Fewer calls than this have no p99.
constexpr double kMinCallsInSearchStep = 100;

absl::StatusOr<std::vector<Client>> ConnectToEachServer(const ClientOptions& options) {
  std::vector<Client> servers;
  for (const std::string& address : options.addresses) {
    ClientOptions one = options;
    one.addresses = {address};
    ASSIGN_OR_RETURN(Client server, Client::Create(one));
    servers.push_back(std::move(server));
  }
  return servers;
}

absl::StatusOr<std::vector<Client>> OpenConnections(ClientOptions options, int count) {
  // A retry would hide a refusal, and add load that nobody asked for.
  options.max_attempts = 1;
  options.throttle = false;
  // Each server has its own copy of the maps, and inserts write the values that are there already.
  options.allow_unshared_writes = true;
  std::vector<Client> connections;
  for (int i = 0; i < count; ++i) {
    ASSIGN_OR_RETURN(Client connection, Client::Create(options));
    // The health check opens the connection, so that no step's latency includes that.
    RETURN_IF_ERROR(connection.IsServing().status());
    connections.push_back(std::move(connection));
  }
  return connections;
}

std::vector<std::string> Breaches(const Step& step, const Plan& plan) {
  const Tally& total = step.total;
  if (total.calls == 0) return {"no call was due while it was measured"};
  std::vector<std::string> breaches;
  if (const auto wrong = step.failures.find(kWrongAnswer); wrong != step.failures.end()) {
    breaches.push_back(fmt::format("{} of {} checked answers were wrong",
                                   CountText(wrong->second.count), CountText(total.checked)));
  }
  const auto calls = static_cast<double>(total.calls);
  const Thresholds& limits = plan.thresholds;
  if (const double percent = 100 * static_cast<double>(total.errors) / calls;
      percent > limits.max_error_percent) {
    breaches.push_back(fmt::format("{:.3g}% of the calls failed, over the limit of {:g}%", percent,
                                   limits.max_error_percent));
  }
  if (const Duration p99 = total.latency.Quantile(0.99); limits.max_p99 && p99 > *limits.max_p99) {
    breaches.push_back(fmt::format("p99 was {}, over the limit of {}", DurationText(p99),
                                   DurationText(*limits.max_p99)));
  }
  // A short step can end before a growing backlog has broken a generous limit.
  if (plan.searches() && step.load.is_open() &&
      static_cast<double>(step.replies + total.errors) < 0.95 * calls) {
    breaches.emplace_back("the replies fell behind the calls");
  }
  return breaches;
}

class Runner {
 public:
  Runner(const Workload& workload, std::span<const Client> connections, const Controls& controls,
         Report& report)
      : workload_(workload), connections_(connections), controls_(controls), report_(report) {}

  void Run() {
    if (report_.plan.searches()) Search();
    for (const Load load : report_.plan.loads) AddStep(load);
  }

 private:
  // Null if the test has been stopped.
  const CheckedStep* AddStep(Load load) {
    if (controls_.stop) return nullptr;
    std::optional<Step> step =
        RunStep(workload_, connections_, load, report_.plan.timing, controls_);
    if (!step) return nullptr;
    return &report_.steps.emplace_back(CheckedStep{*step, Breaches(*step, report_.plan)});
  }

  void Search() {
    const CheckedStep* step = AddStep(kProbe);
    if (step == nullptr) return;
    RateSearch search(step->throughput() / 2,
                      kMinCallsInSearchStep / ToSeconds(report_.plan.timing.duration));
    while (search.next() && (step = AddStep({.rate = *search.next()})) != nullptr) {
      search.Report(step->breaches.empty());
    }
  }

  const Workload& workload_;
  const std::span<const Client> connections_;
  const Controls& controls_;
  Report& report_;
};

absl::Status Measure(Maps& maps, std::span<const Client> servers,
                     std::span<const Client> connections, const RunNamed& run,
                     const Controls& controls, Report& report) {
  std::vector<TargetMap> targets;
  for (const MapPlan& plan : report.plan.scenario.maps) {
    ASSIGN_OR_RETURN(targets.emplace_back(), maps.Provide(plan, controls));
  }
  ASSIGN_OR_RETURN(const Workload workload,
                   Workload::Create(report.plan.scenario, targets, servers, run, controls));
  Runner(workload, connections, controls, report).Run();
  return report.steps.empty() ? absl::CancelledError("interrupted") : absl::OkStatus();
}

std::optional<size_t> FindBest(const Report& report) {
  std::optional<size_t> best;
  for (size_t i = 0; i < report.steps.size(); ++i) {
    const CheckedStep& step = report.steps[i];
    if (step.breaches.empty() &&
        (report.plan.searches() ? step.load.is_open()
                                : !best || step.throughput() > report.steps[*best].throughput())) {
      best = i;
    }
  }
  return best;
}

void FindProblems(Report& report) {
  for (const CheckedStep& step : report.steps) {
    // A search goes past the thresholds on purpose, but no load excuses a wrong answer.
    if (report.plan.searches() && !step.failures.contains(kWrongAnswer)) continue;
    for (const std::string& breach : step.breaches) {
      report.problems.push_back(fmt::format("At {}, {}.", LoadText(step.load), breach));
    }
  }
  const double needed = report.plan.thresholds.min_throughput;
  if (report.best && report.steps[*report.best].throughput() < needed) {
    report.problems.push_back(
        fmt::format("The best throughput was {} replies/s, under the {} needed.",
                    NumberText(report.steps[*report.best].throughput()), NumberText(needed)));
  }
  if (report.plan.searches() && !report.best) {
    report.problems.emplace_back("No rate that was tried stayed within the thresholds.");
  }
}

void WarnOfGeneratorLimits(Report& report) {
  std::string loads;
  for (const Step& step : report.steps) {
    if (step.generator_limited()) loads += (loads.empty() ? "" : "; ") + LoadText(step.load);
  }
  if (loads.empty()) return;
  report.warnings.push_back(fmt::format(
      "The load tester itself was a limit at {}, so the server may do better than those steps "
      "show. Give it cores of its own, and more --connections if some are idle.",
      loads));
}

void SetVerdict(Report& report) {
  std::stable_sort(report.steps.begin(), report.steps.end(), [](const Step& a, const Step& b) {
    return std::tie(a.load.rate, a.load.concurrency) < std::tie(b.load.rate, b.load.concurrency);
  });
  report.best = FindBest(report);
  FindProblems(report);
  WarnOfGeneratorLimits(report);
}

}  // namespace

absl::StatusOr<Report> RunLoadTest(const ClientOptions& options, const Plan& plan,
                                   const Controls& controls) {
  Report report{.plan = plan, .addresses = options.addresses, .start_time = absl::Now()};
  RunNamed run = RunByGrpc;
  if (!plan.http_address.empty()) {
    const auto is_named = [](const CallPlan& call) { return call.op == Op::kPipeline; };
    if (!std::ranges::all_of(plan.scenario.calls, is_named) || !options.shared_memory.empty()) {
      return InvalidArgument(
          "--http runs only the server's own pipelines, and without --shared-memory; give "
          "--pipeline");
    }
    ASSIGN_OR_RETURN(run, RunByHttp(plan.http_address, options));
    report.addresses = {(options.tls ? "https://" : "http://") + plan.http_address};
  }
  ASSIGN_OR_RETURN(const std::vector<Client> connections,
                   OpenConnections(options, plan.connections));
  ASSIGN_OR_RETURN(const std::vector<Client> servers, ConnectToEachServer(options));
  // The client would skip a server that is down, which would change the test, so check each one.
  for (auto server = servers.rbegin(); server != servers.rend(); ++server) {
    ASSIGN_OR_RETURN(report.server, server->GetServerInfo());
  }

  Maps maps(servers);
  absl::Status status = Measure(maps, servers, connections, run, controls, report);
  const bool stopped = controls.stop;
  report.problems = maps.RemoveMade();
  if (!status.ok()) {
    std::string message(MessageOf(status));
    for (const std::string& leftover : report.problems) message += ". " + leftover;
    return MakeStatus(status.code(), ReasonOf(status), message);
  }
  if (stopped) report.problems.emplace_back("The test was interrupted.");
  SetVerdict(report);
  return report;
}

}  // namespace tensorops::load
