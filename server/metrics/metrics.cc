#include "server/metrics/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <map>
#include <vector>

#include "server/config/latency_buckets.h"
#include "server/pipelines/named_pipeline.h"

namespace tensorops::server {
namespace {

using prometheus::Counter;
using prometheus::Family;
using prometheus::Gauge;
using prometheus::Histogram;
using prometheus::MetricFamily;
using prometheus::MetricType;

struct CallFamilies {
  prometheus::Registry registry;

  template <typename Builder>
  auto Add(Builder builder, const std::string& name, const std::string& help)
      -> decltype(builder.Register(registry)) {
    return builder.Name("tensorops_" + name).Help(help).Register(registry);
  }

  Family<Counter>& calls =
      Add(prometheus::BuildCounter(), "calls_total", "Finished calls, by gRPC status.");
  Family<Counter>& failures =
      Add(prometheus::BuildCounter(), "failures_total", "Failed calls that have a reason.");
  Family<Gauge>& in_flight =
      Add(prometheus::BuildGauge(), "calls_in_flight", "Calls that have begun and not ended.");
  Family<Counter>& received =
      Add(prometheus::BuildCounter(), "received_bytes_total", "Bytes of request messages.");
  Family<Counter>& sent =
      Add(prometheus::BuildCounter(), "sent_bytes_total", "Bytes of reply messages.");
  Family<Histogram>& total = Add(prometheus::BuildHistogram(), "call_seconds",
                                 "Time from a call's arrival to its end, failures included.");
  Family<Histogram>& queue =
      Add(prometheus::BuildHistogram(), "queue_seconds", "Time that a call waited for a thread.");
  Family<Histogram>& compute = Add(prometheus::BuildHistogram(), "compute_seconds",
                                   "Time that a call spent in decoding, its op and encoding.");
};

// Looks up its series once, so that a successful call hashes no labels.
class MethodSeries final : public MethodMetrics {
 public:
  MethodSeries(CallFamilies& families, const std::string& method)
      : families_(families),
        method_(method),
        ok_(families.calls.Add({{"method", method}, {"status", "OK"}})),
        in_flight_(families.in_flight.Add({{"method", method}})),
        received_(families.received.Add({{"method", method}})),
        sent_(families.sent.Add({{"method", method}})),
        total_(families.total.Add({{"method", method}}, LatencyBuckets())),
        queue_(families.queue.Add({{"method", method}}, LatencyBuckets())),
        compute_(families.compute.Add({{"method", method}}, LatencyBuckets())) {}

  void Begin() override { in_flight_.Increment(); }

  void End(const CallRecord& record) override {
    received_.Increment(static_cast<double>(record.received_bytes));
    sent_.Increment(static_cast<double>(record.sent_bytes));
    total_.Observe(Seconds(record.total).count());
    queue_.Observe(Seconds(record.queue).count());
    compute_.Observe(Seconds(record.compute).count());
    if (record.status.ok()) {
      ok_.Increment();
    } else {
      CountFailure(record.status);
    }
    in_flight_.Decrement();
  }

 private:
  void CountFailure(const absl::Status& status) {
    families_.calls.Add({{"method", method_}, {"status", absl::StatusCodeToString(status.code())}})
        .Increment();
    const std::string reason(ReasonName(ReasonOf(status)));
    if (!reason.empty())
      families_.failures.Add({{"method", method_}, {"reason", reason}}).Increment();
  }

  CallFamilies& families_;
  const std::string method_;
  Counter& ok_;
  Gauge& in_flight_;
  Counter& received_;
  Counter& sent_;
  Histogram& total_;
  Histogram& queue_;
  Histogram& compute_;
};

MetricFamily NewFamily(const std::string& name, MetricType type, const std::string& help) {
  return {.name = "tensorops_" + name, .help = help, .type = type, .metric = {}};
}

template <typename Number>
void AddSample(MetricFamily& family, Number value,
               std::vector<prometheus::ClientMetric::Label> labels = {}) {
  prometheus::ClientMetric& sample = family.metric.emplace_back();
  sample.label = std::move(labels);
  sample.counter.value = sample.gauge.value = static_cast<double>(value);
}

size_t ResidentBytes() {
  size_t total_pages = 0;
  size_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> total_pages >> resident_pages;
  return resident_pages * static_cast<size_t>(getpagesize());
}

void CollectServer(const Backend& backend, std::vector<MetricFamily>& families) {
  const auto gauge = [&](const std::string& name, const std::string& help, auto value) {
    AddSample(families.emplace_back(NewFamily(name, MetricType::Gauge, help)), value);
  };
  const absl::StatusOr<MapStore*> store = backend.store();
  gauge("ready", "1 while health says SERVING.", backend.phase == Backend::Phase::kServing);
  gauge("resident_bytes", "The process's resident memory.", ResidentBytes());
  gauge("inflight_bytes", "Memory that calls in flight hold.", backend.inflight_bytes.used());
  gauge("inflight_limit_bytes", "--max-inflight-bytes.", backend.inflight_bytes.limit());
  gauge("store_bytes", "Memory of maps and imports.", store.ok() ? (*store)->bytes_in_use() : 0);
  gauge("store_limit_bytes", "--max-map-bytes.", backend.config.max_map_bytes);
  gauge("item_cache_bytes", "What the item cache has filled.", backend.item_cache.bytes());
  const auto counter = [&](const std::string& name, const std::string& help, size_t value) {
    AddSample(families.emplace_back(NewFamily(name, MetricType::Counter, help)), value);
  };
  counter("refused_connections_total", "Connections closed for lack of descriptors.",
          backend.refused_connections);
  counter("displaced_calls_total", "Slow clients' calls that were cancelled to admit others.",
          backend.slow_clients.cancelled());
  counter("item_cache_hits_total", "Rows that a model did not have to compute again.",
          backend.item_cache.hits);
  counter("item_cache_misses_total", "Rows that a model computed for the item cache.",
          backend.item_cache.misses);
  if (const auto disk = store.ok() ? (*store)->disk_health() : std::nullopt) {
    gauge("disk_wait_seconds", "The age of the oldest disk operation in progress.",
          disk->oldest_operation.count());
    gauge("disk_free_bytes", "Free bytes on the store's file system.", disk->free_bytes);
    gauge("disk_used_bytes", "The store's files.", disk->used_bytes);
    gauge("disk_needed_bytes", "The most that the present maps can take.", disk->needed_bytes);
  }
}

void CollectDevice(const offload::Offload& device, std::vector<MetricFamily>& families) {
  const offload::Counts counts = device.counts();
  MetricFamily calls = NewFamily("device_calls_total", MetricType::Counter,
                                 "Runs of Bucketize and StatelessShuffle, by where they ran.");
  AddSample(calls, counts.cpu_calls, {{"device", "cpu"}});
  AddSample(calls, counts.device_calls, {{"device", "cuda"}});
  MetricFamily bytes =
      NewFamily("device_bytes_total", MetricType::Counter, "Bytes copied to and from the GPU.");
  AddSample(bytes, counts.uploaded_bytes, {{"direction", "to_device"}});
  AddSample(bytes, counts.downloaded_bytes, {{"direction", "to_host"}});
  MetricFamily fallbacks = NewFamily("device_fallbacks_total", MetricType::Counter,
                                     "Ops that ran on the CPU because the GPU was full or failed.");
  AddSample(fallbacks, counts.fallbacks);
  MetricFamily usable = NewFamily("device_usable", MetricType::Gauge, "1 while a GPU is in use.");
  AddSample(usable, device.usable());
  families.insert(families.end(), {calls, bytes, fallbacks, usable});
}

void CollectMirrors(const Backend& backend, std::vector<MetricFamily>& families) {
  const absl::StatusOr<MapStore*> store = backend.store();
  constexpr std::array<const char*, MirrorHealth::kStates> kNames = {
      "serving", "loading", "too_large", "failed", "behind", "unmirrored"};
  const MirrorHealth health =
      (store.ok() ? (*store)->mirror_health() : std::nullopt).value_or(MirrorHealth());
  MetricFamily lag = NewFamily("mirror_lag_seconds", MetricType::Gauge,
                               "The most by which the mirrors may be behind Redis.");
  AddSample(lag, health.lag.count());
  MetricFamily maps =
      NewFamily("mirror_maps", MetricType::Gauge, "Maps that match --redis-mirror, by state.");
  for (size_t state = 0; state < health.maps.size(); ++state) {
    AddSample(maps, health.maps[state], {{"state", kNames[state]}});
  }
  MetricFamily fallbacks = NewFamily("mirror_fallbacks_total", MetricType::Counter,
                                     "Calls that read a mirrored map from Redis, by cause.");
  for (size_t cause = 1; cause < health.fallbacks.size(); ++cause) {
    AddSample(fallbacks, health.fallbacks[cause], {{"cause", kNames[cause]}});
  }
  MetricFamily reloads = NewFamily("mirror_reloads_total", MetricType::Counter,
                                   "Mirrors that were dropped, to be loaded again.");
  AddSample(reloads, health.reloads);
  families.insert(families.end(), {lag, maps, fallbacks, reloads});
}

// Reads the store at each scrape, so that a map's series come and go with it.
void CollectMaps(Backend& backend, const OpContext& context, std::vector<MetricFamily>& families) {
  const absl::StatusOr<MapStore*> store = backend.store();
  if (!store.ok()) return;
  const absl::StatusOr<std::vector<MapInfo>> maps = (*store)->List(context);
  if (!maps.ok()) return;
  // Any of the servers that share the store may have deleted a map.
  if ((*store)->remote()) backend.map_counters.Retain(*maps);
  MetricFamily rows = NewFamily("map_rows", MetricType::Gauge, "Entries in the map.");
  MetricFamily bytes = NewFamily("map_bytes", MetricType::Gauge, "Its memory, index included.");
  MetricFamily hits = NewFamily("map_hits_total", MetricType::Counter, "Keys that lookups found.");
  MetricFamily misses =
      NewFamily("map_misses_total", MetricType::Counter, "Keys that they did not.");
  MetricFamily refusals = NewFamily("map_refused_keys_total", MetricType::Counter,
                                    "Misses that failed their call. The others took a default.");
  for (const MapInfo& map : *maps) {
    const LookupCounts counts = backend.map_counters.Get(map.name);
    AddSample(rows, map.size, {{"map", map.name}});
    AddSample(bytes, map.bytes, {{"map", map.name}});
    AddSample(hits, counts.hits, {{"map", map.name}});
    AddSample(misses, counts.misses, {{"map", map.name}});
    AddSample(refusals, counts.refusals, {{"map", map.name}});
  }
  families.insert(families.end(), {rows, bytes, hits, misses, refusals});
}

void AddRuns(const RunMetrics& metrics, const std::vector<prometheus::ClientMetric::Label>& labels,
             MetricFamily& runs, MetricFamily& seconds) {
  for (size_t code = 0; code < RunMetrics::kStatusCodes; ++code) {
    const size_t count = metrics.runs_by_code[code];
    if (count == 0 && code != 0) continue;
    AddSample(runs, count, labels);
    runs.metric.back().label.push_back(
        {"status", absl::StatusCodeToString(static_cast<absl::StatusCode>(code))});
  }
  seconds.metric.emplace_back(metrics.seconds.Collect()).label = labels;
}

void CollectFiles(PipelineRegistry& pipelines, PipelineRecords& served,
                  std::vector<MetricFamily>& families) {
  const std::shared_ptr<const PipelineFiles> files = pipelines.files();
  MetricFamily loaded = NewFamily("pipelines_loaded", MetricType::Gauge, "Files of --pipelines.");
  MetricFamily reload_ok = NewFamily("pipeline_reload_ok", MetricType::Gauge,
                                     "0 if the last reload was refused for a bad file.");
  MetricFamily ready = NewFamily("pipeline_ready", MetricType::Gauge,
                                 "0 if a file's map is absent, or does not suit it.");
  MetricFamily skipped = NewFamily("pipeline_skipped", MetricType::Gauge,
                                   "1 if a file has the name of a published pipeline.");
  AddSample(loaded, files->records.size());
  AddSample(reload_ok, pipelines.last_load_ok());
  for (const auto& [name, record] : files->records) {
    AddSample(ready, !files->unready.contains(name), {{"pipeline", name}});
    AddSample(skipped, files->skipped.contains(name), {{"pipeline", name}});
    if (!files->skipped.contains(name)) served[name] = record;
  }
  families.insert(families.end(), {loaded, reload_ok, ready, skipped});
}

void CollectPublished(Backend& backend, const OpContext& context, PipelineRecords& served,
                      std::vector<MetricFamily>& families) {
  const absl::StatusOr<MapStore*> store = backend.store();
  if (!store.ok()) return;
  const auto records = (*store)->Pipelines(context);
  if (!records.ok()) return;
  MetricFamily active = NewFamily("pipeline_active_version", MetricType::Gauge,
                                  "The active version of a published pipeline, or 0.");
  MetricFamily versions = NewFamily("pipeline_versions", MetricType::Gauge, "How many it has.");
  for (const auto& [name, record] : **records) {
    if (record.versions.empty()) continue;
    AddSample(active, record.active, {{"pipeline", name}});
    AddSample(versions, record.versions.size(), {{"pipeline", name}});
    if (!served.contains(name)) served[name] = record;
  }
  families.insert(families.end(), {active, versions});
}

// Reads the pipelines at each scrape, so that a pipeline's series come and go with it.
void CollectPipelines(Backend& backend, const OpContext& context,
                      std::vector<MetricFamily>& families) {
  PipelineRecords served;
  CollectFiles(backend.pipelines, served, families);
  CollectPublished(backend, context, served, families);
  MetricFamily runs = NewFamily("pipeline_runs_total", MetricType::Counter,
                                "Runs of a named pipeline, by gRPC status.");
  MetricFamily seconds = NewFamily("pipeline_seconds", MetricType::Histogram,
                                   "Time that a run took, from decoding to encoding.");
  MetricFamily rows = NewFamily("pipeline_rows", MetricType::Histogram, "Rows of a run's outputs.");
  MetricFamily info = NewFamily("pipeline_version_info", MetricType::Gauge,
                                "1 for each version, by whether it is active.");
  MetricFamily version_runs = NewFamily("pipeline_version_runs_total", MetricType::Counter,
                                        "Runs of one version, by gRPC status.");
  MetricFamily version_seconds = NewFamily("pipeline_version_seconds", MetricType::Histogram,
                                           "Time that a run of one version took.");
  for (const auto& [name, record] : served) {
    const std::shared_ptr<PipelineMetrics> metrics = backend.pipelines.MetricsOf(name);
    AddRuns(metrics->all, {{"pipeline", name}}, runs, seconds);
    rows.metric.emplace_back(metrics->rows.Collect()).label = {{"pipeline", name}};
    for (const PipelineVersion& version : record.versions) {
      const std::string number = std::to_string(version.number);
      AddSample(info, 1,
                {{"pipeline", name},
                 {"version", number},
                 {"state", version.number == record.active ? "active" : "inactive"}});
      AddRuns(*metrics->OfVersion(version.number), {{"pipeline", name}, {"version", number}},
              version_runs, version_seconds);
    }
  }
  families.insert(families.end(), {runs, seconds, rows, info, version_runs, version_seconds});
}

}  // namespace

struct Metrics::State {
  CallFamilies families;
  std::map<std::string, MethodSeries> methods;
};

Metrics::Metrics(Backend& backend) : backend_(backend), state_(std::make_unique<State>()) {}

Metrics::~Metrics() = default;

MethodMetrics& Metrics::ForMethod(const std::string& name) {
  return state_->methods.try_emplace(name, state_->families, name).first->second;
}

std::string Metrics::Render() const {
  std::vector<MetricFamily> families = state_->families.registry.Collect();
  CollectServer(backend_, families);
  CollectDevice(*backend_.device, families);
  CollectMirrors(backend_, families);
  // The other series matter most just when a remote store does not answer.
  Cancellation timeout;
  timeout.set_deadline(Cancellation::Clock::now() + std::chrono::seconds(2));
  const OpContext context(nullptr, {}, &timeout);
  CollectPipelines(backend_, context, families);
  CollectMaps(backend_, context, families);
  return prometheus::TextSerializer().Serialize(families);
}

}  // namespace tensorops::server
