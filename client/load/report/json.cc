#include "client/load/report/report.h"

#include <nlohmann/json.hpp>

namespace tensorops::load {
namespace {

using Json = nlohmann::ordered_json;

Json LatencyJson(const Histogram& latency) {
  if (latency.count() == 0) return nullptr;
  const auto at = [&](double fraction) { return ToMilliseconds(latency.Quantile(fraction)); };
  return {
      {"p50", at(0.5)}, {"p90", at(0.9)}, {"p99", at(0.99)}, {"p999", at(0.999)}, {"max", at(1)}};
}

Json TallyJson(const Tally& tally) {
  return {{"calls", tally.calls},
          {"errors", tally.errors},
          {"checked", tally.checked},
          {"latency_ms", LatencyJson(tally.latency)}};
}

Json StepJson(const Scenario& scenario, const CheckedStep& step) {
  Json json = {{"concurrency", step.load.is_open() ? Json() : Json(step.load.concurrency)},
               {"rate", step.load.is_open() ? Json(step.load.rate) : Json()},
               {"duration_s", ToSeconds(step.duration)},
               {"passed", step.breaches.empty()},
               {"tester_limited", step.generator_limited()},
               {"throughput", step.throughput()}};
  json.update(TallyJson(step.total));
  json["errors_by_status"] = Json::object();
  for (const auto& [status, failures] : step.failures) {
    json["errors_by_status"][status] = failures.count;
  }
  for (size_t i = 0; i < scenario.calls.size(); ++i) {
    json["by_call"][scenario.calls[i].name] = TallyJson(step.kinds[i]);
  }
  for (const Interval& interval : step.timeline) {
    json["timeline"].push_back({{"start_s", ToSeconds(interval.start)},
                                {"replies", interval.replies},
                                {"errors", interval.errors},
                                {"latency_ms", LatencyJson(interval.latency)}});
  }
  return json;
}

}  // namespace

std::string JsonReport(const Report& report) {
  Json json = {{"scenario", report.plan.scenario.name},
               {"addresses", report.addresses},
               {"server_version", report.server.version},
               {"start_time", absl::FormatTime("%FT%TZ", report.start_time, absl::UTCTimeZone())},
               {"passed", report.problems.empty()},
               {"problems", report.problems},
               {"warnings", report.warnings},
               {"best_step", report.best ? Json(*report.best) : Json()}};
  for (const CheckedStep& step : report.steps) {
    json["steps"].push_back(StepJson(report.plan.scenario, step));
  }
  // A path or a server's message need not be UTF-8.
  return json.dump(/*indent=*/2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

}  // namespace tensorops::load
