// Load tests against the real server. Each holds however slow the machine is, within reason.

#include <sys/wait.h>

#include <csignal>
#include <set>
#include <thread>

#include "client/io/literal.h"
#include "client/io/text.h"
#include "client/load/runner.h"
#include "client/load/workload/synthetic_rows.h"
#include "tests/load/scenario_text.h"
#include "tests/support/server_process.h"

namespace tensorops::load {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Key;

constexpr char kSmallLookups[] =
    R"({"maps": {"m": {"rows": 1, "width": 2}}, "calls": [{"op": "lookup", "map": "m"}]})";

Client ClientOf(const ServerProcess& server) {
  return Must(Client::Create({.addresses = {server.address()}}));
}

double Served(const ServerProcess& server, std::string_view method) {
  return server.Metric(fmt::format(R"(tensorops_calls_total{{method="{}",status="OK"}})", method))
      .value_or(0);
}

class RunTest : public testing::Test {
 protected:
  absl::StatusOr<Report> TryRun() const { return RunLoadTest(options_, plan_, controls_); }
  Report Run() const { return Must(TryRun()); }

  // Runs `action` once, early in the first step's measurement.
  void WhenMeasuring(std::function<void()> action) {
    controls_.show_progress = [action = std::move(action)](const std::string& text) mutable {
      if (action && text.find("replies/s") != text.npos) std::exchange(action, nullptr)();
    };
  }

  // However slow the machine, the run then goes on until each op is sure to have been sampled.
  void RunUntilServed(const std::string& method, double calls) {
    plan_.timing.duration = 100s;
    controls_.show_progress = [this, method, calls](const std::string&) {
      controls_.stop = Served(server_, method) > calls;
    };
  }

  void Pause(Duration duration) const {
    server_.Signal(SIGSTOP);
    std::this_thread::sleep_for(duration);
    server_.Signal(SIGCONT);
  }

  ServerProcess server_;
  const Client client_ = ClientOf(server_);
  ClientOptions options_ = {.addresses = {server_.address()}};
  Plan plan_ = {.scenario = Must(FindScenario("bucketize")),
                .loads = {{.concurrency = 4}},
                .timing = {.warmup = 0s, .duration = 1s}};
  Controls controls_;
};

TEST_F(RunTest, MixesEveryOpByWeightAndChecksItsAnswers) {
  plan_.scenario = Must(ScenarioOf(R"({"maps": {"m": {"rows": 5000, "width": 100}}, "calls": [
      {"op": "bucketize", "weight": 5}, {"op": "shuffle"}, {"op": "merge_dedup", "size": 3},
      {"op": "split_dedup", "size": 101}, {"op": "lookup", "map": "m", "size": 4, "zipf": 0.9},
      {"op": "insert", "map": "m", "size": 4, "zipf": 0.9}]})"));
  RunUntilServed("Bucketize", 2000);
  const Step step = Run().steps.at(0);
  EXPECT_THAT(step.failures, IsEmpty());
  for (size_t kind = 0; kind < step.kinds.size(); ++kind) {
    const double share =
        static_cast<double>(step.kinds[kind].calls) / static_cast<double>(step.total.calls);
    EXPECT_NEAR(share, kind == 0 ? 0.5 : 0.1, 0.05);
    EXPECT_EQ(step.kinds[kind].checked > 0, plan_.scenario.calls[kind].op != Op::kInsert);
  }
}

TEST_F(RunTest, ChecksPooledLookupsAndDlrmPipelines) {
  plan_.scenario = Must(ScenarioOf(R"({
      "maps": {"a": {"rows": 500, "width": 19}, "b": {"rows": 50, "width": 3}}, "calls": [
      {"op": "lookup", "map": "a", "size": 5, "combiner": "sum", "bag_size": 40},
      {"op": "lookup", "name": "mean", "map": "b", "size": 2, "combiner": "mean", "bag_size": 7},
      {"op": "dlrm", "maps": ["a", "b"], "size": 3, "columns": 2, "bag_size": 30, "zipf": 1}]})"));
  RunUntilServed("RunPipeline", 400);
  const Step step = Run().steps.at(0);
  EXPECT_THAT(step.failures, IsEmpty());
  for (const Tally& kind : step.kinds) EXPECT_GT(kind.checked, 0);
  EXPECT_THAT(Must(client_.ListMaps()), IsEmpty());
}

TEST_F(RunTest, ChecksEveryEncodingCombinerAndPreprocessingOp) {
  plan_.scenario = Must(ScenarioOf(R"({"maps": {
      "a": {"rows": 90, "width": 19, "encoding": "half"},
      "b": {"rows": 90, "width": 3, "encoding": "bfloat16"},
      "c": {"rows": 90, "width": 35, "encoding": "int8"},
      "d": {"rows": 90, "width": 18, "encoding": "int4"},
      "e": {"rows": 90, "width": 1, "encoding": "int8"}, "f": {"rows": 90, "width": 2}}, "calls": [
      {"op": "dlrm", "name": "1", "maps": ["a", "b", "c", "d", "e", "f"], "size": 3,
       "weighted": true, "arithmetic": "pytorch"},
      {"op": "dlrm", "name": "2", "maps": ["a", "c", "d", "f"], "size": 3, "combiner": "max"},
      {"op": "lookup", "name": "3", "map": "f", "size": 3, "combiner": "sqrtn", "weighted": true},
      {"op": "lookup", "name": "4", "map": "c", "size": 3, "combiner": "mean", "weighted": true},
      {"op": "lookup", "map": "d"}, {"op": "insert", "map": "d", "size": 2},
      {"op": "hash"}, {"op": "cross"}, {"op": "normalize"}, {"op": "rescale"}, {"op": "encode"},
      {"op": "concat"}, {"op": "cast"}]})"));
  RunUntilServed("Hash", 350);
  const Step step = Run().steps.at(0);
  EXPECT_THAT(step.failures, IsEmpty());
  for (size_t kind = 0; kind < step.kinds.size(); ++kind) {
    EXPECT_EQ(step.kinds[kind].checked > 0, plan_.scenario.calls[kind].op != Op::kInsert);
  }
}

TEST_F(RunTest, ChecksAPublishedPipelineThroughRollbacksAndSeesAChangedRow) {
  const PipelineSpec pipeline = Must(PipelineSpec::Parse(R"(
      inputs { key: "id" value { dtype: DT_INT64 shape: [-1] } }
      steps { name: "row" bind { key: "keys" value: "id" } batch_lookup { map_name: "m" } }
      outputs { key: "y" value { reference: "row.values" } }
      external_names { key: "id" value: "user id" })",
                                                         PipelineSpec::Format::kText));
  const Tensor key = Vec<int64_t>({7});
  for (const std::string name : {"one", "second"}) {
    const MapInfo map =
        Must(client_.EmptyTensorMap(name, MapSpec{{DType::kInt64}, {DType::kUint64}}));
    ASSERT_OK(client_.BatchInsert(name, key, Vec<uint64_t>({name.size()})));
    ASSERT_OK(client_.PublishPipeline("p", pipeline, {.maps = {{"m", map.map_id}}}));
  }
  plan_.scenario = PipelineScenario("p");
  plan_.timing.duration = 100s;
  const auto run_while = [&](const std::function<absl::Status(int64_t)>& change) {
    controls_.stop = false;
    controls_.show_progress = [&, turn = int64_t{0}, since = 0.0](const std::string& text) mutable {
      if (text.find("replies/s") == text.npos) return;
      if (turn < 3) since = Served(server_, "RunPipeline");
      EXPECT_OK(change(++turn));
      controls_.stop = Served(server_, "RunPipeline") > since + 500;
    };
    return Run().steps.at(0);
  };

  const Step rolled =
      run_while([&](int64_t turn) { return client_.ActivatePipeline("p", 1 + turn % 2); });
  EXPECT_THAT(rolled.failures, IsEmpty());
  EXPECT_GT(rolled.total.checked, 0);
  plan_.scenario.calls[0].version = 1;
  const Step written =
      run_while([&](int64_t) { return client_.BatchInsert("one", key, Vec<uint64_t>({0})); });
  EXPECT_THAT(written.failures, ElementsAre(Key(kWrongAnswer)));
}

TEST_F(RunTest, AWrongPooledRowIsAWrongAnswer) {
  plan_.scenario = Must(ScenarioOf(R"({"maps": {"m": {"rows": 1, "width": 1}}, "calls": [
      {"op": "lookup", "map": "m", "size": 1, "combiner": "sum"},
      {"op": "dlrm", "maps": ["m"], "size": 1}]})"));
  plan_.timing.duration = 100s;
  controls_.show_progress = [&, since = std::optional<double>()](const std::string& text) mutable {
    if (text.find("replies/s") == text.npos) return;
    if (!since) {
      EXPECT_OK(client_.BatchInsert(Must(client_.ListMaps()).at(0).name,
                                    Tensor::Vector({SyntheticKey(0)}),
                                    Shaped<float>({1, 1}, {0.5})));
      since = Served(server_, "RunPipeline");
    }
    controls_.stop = Served(server_, "RunPipeline") > *since + 400;
  };
  const Step step = Run().steps.at(0);
  EXPECT_THAT(step.failures, ElementsAre(Key(kWrongAnswer)));
  for (const Tally& kind : step.kinds) EXPECT_GT(kind.errors, 0);
}

TEST_F(RunTest, ReplicasThatShareAStoreGetOneCopyOfAMap) {
  options_.addresses = {server_.address(), server_.address()};
  plan_.scenario = Must(ScenarioOf(kSmallLookups));
  RunUntilServed("BatchLookup", 10);
  EXPECT_THAT(Run().steps.at(0).failures, IsEmpty());
  EXPECT_EQ(Served(server_, "ImportMap"), 1);
  EXPECT_THAT(Must(client_.ListMaps()), IsEmpty());
}

TEST_F(RunTest, RunsAServersOwnPipeline) {
  const TempDir directory;
  // The second lookup succeeds only for the bucket of the prices that the scenario asks for.
  WriteFile(directory / "p.txtpb", R"(
      inputs { key: "words" value { dtype: DT_STRING shape: [-1, -1] } }
      inputs { key: "price" value { dtype: DT_DOUBLE shape: [-1] } }
      inputs { key: "seed" value { dtype: DT_INT64 shape: [2] } }
      steps { name: "pool" bind { key: "keys" value: "words" }
              batch_lookup { map_name: "words" combiner: COMBINER_SUM } }
      steps { name: "bin" bind { key: "input" value: "price" } bucketize { boundaries: [10, 20] } }
      steps { name: "row" bind { key: "keys" value: "bin.output" } batch_lookup { map_name: "bins" } }
      steps { name: "mix" bind { key: "value" value: "pool.values" } bind { key: "seed" value: "seed" }
              stateless_shuffle {} }
      outputs { key: "mixed" value { reference: "mix.output" spec { dtype: DT_FLOAT shape: [5] } } }
      outputs { key: "found" value { reference: "pool.found" spec { dtype: DT_BOOL shape: [5, 3] } } }
      outputs { key: "rows" value { reference: "row.values" } })");
  const ServerProcess server({"--pipelines", directory.path()});
  const Client client = ClientOf(server);
  ASSERT_OK(client.EmptyTensorMap("words", MapSpec{{DType::kString}, {DType::kFloat}}));
  ASSERT_OK(client.BatchInsert("words", Vec<std::string_view>({"a", "b"}), Vec<float>({1, 2})));
  ASSERT_OK(client.EmptyTensorMap("bins", MapSpec{{DType::kInt32}, {DType::kFloat}}));
  ASSERT_OK(client.BatchInsert("bins", Vec<int32_t>({1}), Vec<float>({1})));
  options_.addresses = {server.address()};
  plan_.loads = {{.rate = 100}};
  plan_.timing = {.warmup = 0s, .duration = 200ms, .arrivals = Arrivals::kFixed};
  const auto run_with = [&](const std::string& inputs) {
    WriteFile(directory / "scenario", R"({"calls": [{"op": "pipeline", "pipeline": "p", "size": 5,
                                          "bag_size": 3, "inputs": {)" +
                                          inputs + "}}]}");
    plan_.scenario = Must(FindScenario(directory / "scenario"));
    return TryRun();
  };

  WriteFile(directory / "prices.csv", "price\n11\n19.5\n");
  for (const char* inputs : {R"("seed": {"value": [1, 2]}, "price": {"range": [10, 19]})",
                             R"("seed": {"range": [0, 9]}, "price": {"file": "prices.csv"},
                                "words": {"map": "words", "rows": 1})"}) {
    const Report report = Must(run_with(inputs));
    EXPECT_THAT(report.problems, IsEmpty());
    EXPECT_EQ(report.steps.at(0).total.calls, 20);
  }
  EXPECT_THAT(run_with(""), IsInvalid(R"(input "seed": it is int64[2], so a scenario needs)"));
  EXPECT_THAT(run_with(R"("sed": {})"), IsInvalid(R"(no input "sed")"));
  EXPECT_THAT(run_with(R"("seed": {"range": [2, 1]})"), IsInvalid("the least, then the greatest"));
  EXPECT_THAT(run_with(R"("seed": {"value": [1, 2]})"), Fails(Reason::kKeyAbsent, "pipeline"));
  EXPECT_EQ(Must(client.ListMaps()).size(), 2);
}

TEST_F(RunTest, AFixedRateSendsEveryCallAndMeasuresThoseAfterTheWarmUp) {
  plan_.loads = {{.rate = 200}};
  plan_.timing = {.warmup = 250ms, .duration = 500ms, .arrivals = Arrivals::kFixed};
  plan_.connections = 3;
  const Step step = Run().steps.at(0);
  EXPECT_EQ(step.total.calls, 100);
  for (const Interval& interval : step.timeline) EXPECT_EQ(interval.latency.count(), 20);
  EXPECT_TRUE(Eventually([&] { return Served(server_, "Bucketize") == 150; }));
}

TEST_F(RunTest, APoissonRateIsRightOnAverageAndUneven) {
  plan_.loads = {{.rate = 500}};
  const Step step = Run().steps.at(0);
  EXPECT_NEAR(step.total.calls, 500, 6 * std::sqrt(500));
  EXPECT_TRUE(std::any_of(step.timeline.begin(), step.timeline.end(),
                          [](const Interval& each) { return each.latency.count() != 50; }));
}

// gatling#2077: a tester that waits for a paused server records one slow call for each caller,
// where real users would have gone on arriving.
TEST_F(RunTest, ThePercentilesShowAServerPause) {
  plan_.loads = {{.rate = 200}};
  plan_.timing = {.warmup = 0s, .duration = 4s, .arrivals = Arrivals::kFixed};
  plan_.thresholds.max_p99 = 1s;
  WhenMeasuring([&] { Pause(2s); });
  const Report report = Run();
  const Step& step = report.steps.at(0);
  EXPECT_EQ(step.total.calls, 800);
  EXPECT_EQ(step.total.errors, 0);
  // Half of the calls fall in the pause, and wait for what is left of it.
  EXPECT_GT(step.total.latency.Quantile(0.75), 900ms);
  EXPECT_GT(step.total.latency.Quantile(0.99), 1800ms);
  EXPECT_FALSE(step.generator_limited());
  EXPECT_THAT(report.problems, ElementsAre(HasSubstr("over the limit of 1 s")));
}

TEST_F(RunTest, CountsTimeoutsByStatus) {
  options_.timeout = absl::Milliseconds(500);
  plan_.loads = {{.rate = 100}};
  plan_.timing.duration = 1500ms;
  WhenMeasuring([&] { Pause(1s); });
  const Report report = Run();
  EXPECT_THAT(report.steps.at(0).failures, ElementsAre(Key("DEADLINE_EXCEEDED")));
  EXPECT_GE(report.steps.at(0).total.latency.max(), 490ms);
  EXPECT_THAT(report.problems, ElementsAre(HasSubstr("% of the calls failed")));
}

TEST_F(RunTest, SaysWhenItCannotSendAtTheRate) {
  // The requests are slow to build, so it is not the server that holds them back.
  plan_.scenario = Must(ScenarioOf(R"({"maps": {"m": {"rows": 1000, "width": 1}},
      "calls": [{"op": "lookup", "map": "m", "size": 100000, "zipf": 0.5}]})"));
  plan_.loads = {{.rate = 100'000}};
  plan_.timing.duration = 300ms;
  plan_.connections = 1;
  const Report report = Run();
  const Step& step = report.steps.at(0);
  EXPECT_NEAR(step.total.calls, 30'000, 500);
  EXPECT_GT(step.failures.at(kNotSent).count, 20'000);
  EXPECT_THAT(report.warnings, ElementsAre(HasSubstr("tester itself was a limit at 100,000")));
}

TEST_F(RunTest, AWrongAnswerFailsWhateverErrorsAreAllowed) {
  plan_.scenario = Must(ScenarioOf(kSmallLookups));
  plan_.thresholds.max_error_percent = 100;
  WhenMeasuring([&] {
    EXPECT_OK(client_.BatchInsert(Must(client_.ListMaps()).at(0).name,
                                  Tensor::Vector({SyntheticKey(0)}),
                                  Shaped<float>({1, 2}, {0.5, 0.5})));
  });
  EXPECT_THAT(Run().problems, ElementsAre(HasSubstr("checked answers were wrong")));
}

TEST_F(RunTest, ReadsAnExistingMapAndRemovesOnlyItsOwn) {
  ASSERT_OK(client_.EmptyTensorMap("words", MapSpec{{DType::kString}, {DType::kInt32}}));
  plan_.scenario = Must(ScenarioOf(R"({"maps": {"m": {"rows": 10}, "words": {"existing": true}},
      "calls": [{"op": "lookup", "map": "words"}, {"op": "insert", "map": "m"}]})"));
  EXPECT_THAT(TryRun(), IsInvalid("\"words\" is empty"));
  EXPECT_EQ(Must(client_.ListMaps()).size(), 1);

  // A map of the user's may even have the name that the scenario gives to one of its own.
  ASSERT_OK(client_.EmptyTensorMap("m"));
  const Tensor words = Tensor::Vector<std::string_view>({"apple", "", "pear"});
  ASSERT_OK(client_.BatchInsert("words", words, Tensor::Vector({1, 2, 3})));
  const Report report = Run();
  EXPECT_THAT(report.problems, IsEmpty());
  EXPECT_GT(report.steps.at(0).kinds[0].calls, 0);
  EXPECT_EQ(Must(client_.ListMaps()).size(), 2);
  EXPECT_EQ(Must(client_.TensorMapSize("m")), 0);
  EXPECT_EQ(Must(client_.BatchLookup("words", words)).values, Tensor::Vector({1, 2, 3}));
}

TEST_F(RunTest, GivesEachServerTheMaps) {
  const ServerProcess second;
  options_.addresses.push_back(second.address());
  plan_.scenario = Must(ScenarioOf(kSmallLookups));
  WhenMeasuring([&] { EXPECT_EQ(Must(ClientOf(second).ListMaps()).size(), 1); });
  EXPECT_THAT(Run().problems, IsEmpty());
  EXPECT_GT(Served(second, "BatchLookup"), 0);
  EXPECT_GT(Served(server_, "BatchLookup"), 0);
  EXPECT_THAT(Must(ClientOf(second).ListMaps()), IsEmpty());
}

TEST_F(RunTest, InsertsIntoServersThatShareNoStore) {
  const ServerProcess second;
  options_.addresses.push_back(second.address());
  plan_.scenario = Must(ScenarioOf(
      R"({"maps": {"m": {"rows": 100, "width": 2}}, "calls": [{"op": "insert", "map": "m"}]})"));
  EXPECT_THAT(Run().problems, IsEmpty());
  EXPECT_GT(Served(second, "BatchInsert"), 0);
  EXPECT_GT(Served(server_, "BatchInsert"), 0);
}

TEST_F(RunTest, ReportsADeadServerAndTheMapThatItMayHaveKept) {
  plan_.scenario = Must(ScenarioOf(kSmallLookups));
  plan_.loads = {{.rate = 100}};
  WhenMeasuring([&] { server_.Signal(SIGKILL); });
  const Report report = Run();
  EXPECT_THAT(report.steps.at(0).failures, Contains(Key("UNAVAILABLE")));
  EXPECT_THAT(report.problems, Contains(HasSubstr("tensorops map delete tensorops-load-")));
}

TEST_F(RunTest, ASearchEndsBetweenARateThatHeldAndOneThatDidNot) {
  plan_.loads = {};
  plan_.timing = {.warmup = 100ms, .duration = 400ms};
  plan_.thresholds.max_p99 = 100ms;
  const Report report = Run();
  ASSERT_TRUE(report.best);
  const CheckedStep& held = report.steps.at(*report.best);
  const CheckedStep& failed = report.steps.at(*report.best + 1);
  EXPECT_LE(held.total.latency.Quantile(0.99), 100ms);
  EXPECT_THAT(failed.breaches, testing::Not(IsEmpty()));
  EXPECT_LE(failed.load.rate, held.load.rate * 1.05);
  EXPECT_THAT(report.problems, IsEmpty());
}

class CommandTest : public RunTest {
 protected:
  // The exit status of `tensorops load ARGUMENTS`, which `meanwhile` can reach as $!.
  int Load(const std::string& arguments, const std::string& meanwhile = "true") const {
    const int status = std::system(
        fmt::format("cd '{0}'; tensorops() {{ env -i '{1}' --address {2} \"$@\"; }}; "
                    "env -i '{1}' --address {2} load {3} >out 2>&1 & {4}; wait $!",
                    directory_.path(), TENSOROPS_COMMAND, server_.address(), arguments, meanwhile)
            .c_str());
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
  }

  std::string output() const { return ReadFile(directory_ / "out"); }

  const TempDir directory_;
};

// The path of every value, with the items of a list as one.
void CollectFields(const cli::Literal& value, const std::string& path, std::set<std::string>& out) {
  if (value.items.empty() || value.name == "latency_ms") return void(out.insert(path));
  for (const cli::Literal& item : value.items) {
    CollectFields(item, item.name.empty() ? path : path + "." + item.name, out);
  }
}

TEST_F(CommandTest, WritesTheDocumentedJson) {
  ASSERT_EQ(Load("shuffle -c 1,2 -d 400ms --warmup 0s --json - --html page.html"), 0) << output();
  cli::Input input = cli::Input::FromBytes("", output());
  std::set<std::string> fields;
  CollectFields(Must(cli::ParseJson(input)), "", fields);
  EXPECT_THAT(fields, testing::UnorderedElementsAreArray(cli::SplitList(R"(
      .scenario, .addresses, .server_version, .start_time, .passed, .problems, .warnings,
      .best_step, .steps.concurrency, .steps.rate, .steps.duration_s, .steps.passed,
      .steps.tester_limited, .steps.throughput, .steps.calls, .steps.errors, .steps.checked,
      .steps.latency_ms, .steps.errors_by_status, .steps.by_call.shuffle.calls,
      .steps.by_call.shuffle.errors, .steps.by_call.shuffle.checked,
      .steps.by_call.shuffle.latency_ms, .steps.timeline.start_s, .steps.timeline.replies,
      .steps.timeline.errors, .steps.timeline.latency_ms)")));
  EXPECT_THAT(ReadFile(directory_ / "page.html"),
              AllOf(HasSubstr("Latency against throughput"), HasSubstr("Latency by percentile"),
                    HasSubstr("Throughput over time")));
}

TEST_F(CommandTest, ExitsWithOnePastAThreshold) {
  EXPECT_EQ(Load("dedup -c 1 -d 300ms --warmup 0s --max-p99 1us"), 1);
  EXPECT_THAT(output(), AllOf(HasSubstr("p99.9"), HasSubstr("Failed: At 1 caller, p99 was")));
  EXPECT_EQ(Load("dedup -r 100 -d 300ms --warmup 0s --min-throughput 1000"), 1);
  EXPECT_THAT(output(), HasSubstr("under the 1,000 needed"));
}

TEST_F(CommandTest, ASignalEndsItWithAReportAndNoMaps) {
  EXPECT_EQ(Load("-r 100 -d 1m --warmup 0s --json report.json",
                 "for i in $(seq 300); do tensorops map list | grep -q tensorops-load && break; "
                 "sleep 0.1; done; sleep 1; kill -INT $!"),
            1);
  EXPECT_THAT(ReadFile(directory_ / "report.json"), HasSubstr("The test was interrupted."));
  EXPECT_THAT(Must(client_.ListMaps()), IsEmpty());
}

TEST_F(CommandTest, RefusesBadOptionsBeforeItSendsAnything) {
  const std::pair<const char*, const char*> mistakes[] = {
      {"-c 1 -r 1", "only one of"},          {"--find-rate", "needs the latency to hold"},
      {"-c 4,0", "--concurrency has \"0\""}, {"-r nan", "--rate has \"nan\""},
      {"-d 10", "needs a time with a unit"}, {"--max-errors 0.01", "needs a percentage"},
      {"--arrivals fixed", "needs --rate"},  {"--html missing/page.html", "missing/page.html"},
      {"dlrm --pipeline p", "not both"},     {"--pipeline p", "there is no pipeline \"p\""}};
  for (const auto& [arguments, message] : mistakes) {
    EXPECT_EQ(Load(arguments), 1);
    EXPECT_THAT(output(), HasSubstr(message));
  }
  EXPECT_EQ(Served(server_, "ImportMap"), 0);
}

}  // namespace
}  // namespace tensorops::load
