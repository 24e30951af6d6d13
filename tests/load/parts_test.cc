// The parts of the load tester that need no server and no clock.

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "client/load/measures/step.h"
#include "client/load/rate_search.h"
#include "client/load/recorder.h"
#include "client/load/report/report.h"
#include "client/load/workload/known_answers.h"
#include "tests/load/scenario_text.h"

namespace tensorops::load {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

TEST(HistogramTest, AgreesWithSortingToOnePartIn128) {
  Random random(1);
  Histogram histogram;
  std::vector<Duration> samples;
  for (int i = 0; i < 10'000; ++i) {
    samples.emplace_back(random() >> (1 + random() % 63));
    histogram.Record(samples.back());
  }
  std::sort(samples.begin(), samples.end());
  for (size_t rank = 1; rank <= samples.size(); rank += 33) {
    const Duration exact = samples[rank - 1];
    const Duration found = histogram.Quantile(static_cast<double>(rank) / 10'000);
    ASSERT_GE(found, exact);
    ASSERT_LE(found - exact, exact / 128);
  }
  EXPECT_EQ(histogram.Quantile(1), samples.back());
}

TEST(ZipfTest, DrawsEachRankAsOftenAsItShould) {
  constexpr int kDraws = 100'000;
  for (const double exponent : {0.0, 0.5, 0.99, 1.0, 1.5, 4.0}) {
    for (const size_t count : {1, 2, 20}) {
      Random random(1);
      const Zipf zipf(count, exponent);
      std::vector<int> drawn(count);
      for (int i = 0; i < kDraws; ++i) ++drawn.at(zipf.Draw(random));
      std::vector<double> weights;
      for (size_t rank = 1; rank <= count; ++rank) weights.push_back(std::pow(rank, -exponent));
      for (size_t rank = 0; rank < count; ++rank) {
        const double mean = kDraws * weights[rank] / std::reduce(weights.begin(), weights.end());
        EXPECT_NEAR(drawn[rank], mean, 4 * std::sqrt(mean) + 2) << exponent << " " << rank;
      }
    }
  }
}

// The highest rate that the search sees hold, on a server of this capacity.
double Search(double first_rate, double capacity) {
  RateSearch search(first_rate, /*least_rate=*/10);
  double highest = 0;
  for (int steps = 0; search.next(); ++steps) {
    if (steps > 20) throw std::runtime_error("the search does not end");
    const bool held = *search.next() <= capacity;
    if (held) highest = std::max(highest, *search.next());
    search.Report(held);
  }
  return highest;
}

TEST(RateSearchTest, EndsWithinFivePercentFromAnyStart) {
  for (const double first_rate : {0, 700, 100'000}) {
    for (const double capacity : {10, 13, 999, 54'321}) {
      EXPECT_GE(Search(first_rate, capacity), capacity / 1.05) << first_rate;
    }
    EXPECT_EQ(Search(first_rate, 9), 0);
  }
}

constexpr Clock::time_point kStart(1h);

TEST(RecorderTest, CountsLatencyWhereACallWasDueAndThroughputWhereItEnded) {
  Recorder recorder({.rate = 1}, /*kinds=*/2, kStart, 1s);
  recorder.Record({0, kStart - 1ms}, {kStart + 50ms});
  recorder.Record({0, kStart}, {kStart + 250ms, absl::OkStatus(), Answer::kRight});
  recorder.Record({1, kStart + 999ms}, {kStart + 3999ms});
  recorder.Record({1, kStart + 500ms}, {kStart + 501ms, MakeStatus(Reason::kOverloaded, "busy")});
  recorder.RecordUnsent(5);
  const Step step = recorder.Finish(1s);

  EXPECT_EQ(step.throughput(), 2);
  EXPECT_EQ(step.total.calls, 8);
  EXPECT_EQ(step.total.errors, 6);
  EXPECT_EQ(step.total.checked, 1);
  EXPECT_EQ(step.total.latency.count(), 3);
  EXPECT_EQ(step.kinds[0].latency.max(), 250ms);
  EXPECT_EQ(step.kinds[1].latency.max(), 3s);
  EXPECT_EQ(step.timeline[0].latency.max(), 250ms);
  EXPECT_EQ(step.timeline[2].replies, 1);
  EXPECT_EQ(step.timeline[5].errors, 1);
  EXPECT_EQ(step.failures.at("UNAVAILABLE/OVERLOADED").first_message, "busy");
  EXPECT_EQ(step.failures.at(kNotSent).count, 5);
}

TEST(RecorderTest, BlamesTheGeneratorOnlyIfItsDelayExplainsTheLatency) {
  const auto is_blamed = [](Duration send_delay, Duration latency) {
    Recorder recorder({.rate = 1}, /*kinds=*/1, kStart, 1s);
    recorder.Record({0, kStart, send_delay}, {kStart + latency});
    return recorder.Finish(1s).generator_limited();
  };
  EXPECT_TRUE(is_blamed(8ms, 10ms));
  EXPECT_FALSE(is_blamed(8ms, 100ms));
  EXPECT_FALSE(is_blamed(80us, 100us));
}

TEST(ScenarioTest, ReadsEveryKey) {
  const Scenario scenario = Must(ScenarioOf(R"({
      "calls": [{"op": "bucketize", "name": "ages", "weight": 0.5, "size": 7, "boundaries": 3},
                {"op": "lookup", "map": "b", "zipf": 1.1},  // a comment
                {"op": "insert", "map": "a"},
                {"op": "lookup", "name": "bags", "map": "b", "combiner": "mean", "bag_size": 5},
                {"op": "dlrm", "maps": ["a", "a"], "columns": 3, "boundaries": 4, "bag_size": 2,
                 "zipf": 0.5}],
      "maps": {"a": {"rows": 1e3, "width": 2}, "b": {"existing": true}}})"));
  EXPECT_THAT(scenario.maps,
              testing::ElementsAre(testing::FieldsAre("a", 1000, 2, false, RowEncoding::kNone),
                                   testing::FieldsAre("b", 100'000, 64, true, RowEncoding::kNone)));
  const auto keys_of = [&](size_t index) {
    const CallPlan& call = scenario.calls.at(index);
    return fmt::format("{} {} {} {} [{}] {} {} {} {}", call.name, call.weight, call.size,
                       call.boundaries, fmt::join(call.maps, " "), call.zipf,
                       call.combiner ? static_cast<int>(*call.combiner) : 0, call.bag_size,
                       call.columns);
  };
  EXPECT_EQ(keys_of(0), "ages 0.5 7 3 [] 0 0 8 13");
  EXPECT_EQ(keys_of(1), "lookup 1 64 10 [1] 1.1 0 8 13");
  EXPECT_EQ(keys_of(2), "insert 1 64 10 [0] 0 0 8 13");
  EXPECT_EQ(keys_of(3), "bags 1 64 10 [1] 0 2 5 13");
  EXPECT_EQ(keys_of(4), "dlrm 1 64 4 [0 0] 0.5 1 2 3");
}

TEST(ScenarioTest, TheBuiltInDlrmHasTheDocumentedShape) {
  const Scenario scenario = Must(FindScenario("dlrm"));
  EXPECT_THAT(scenario.maps,
              AllOf(testing::SizeIs(26), testing::Each(testing::FieldsAre(
                                             testing::_, 100'000, 64, false, RowEncoding::kNone))));
  const CallPlan& call = scenario.calls.at(0);
  EXPECT_EQ(std::tuple(call.size, call.columns, call.maps.size(), call.bag_size, call.combiner),
            std::tuple(256, 13, 26U, 8, Combiner::kSum));
  EXPECT_OK(FindScenario("pooled"));
}

TEST(ScenarioTest, NamesTheMistake) {
  const std::pair<const char*, const char*> mistakes[] = {
      {"{\n\"calls\": [}", "line 2"},
      {"[]", "the scenario is a list, but needs an object"},
      {R"({"calls": []})", "needs \"calls\""},
      {R"({"call": []})", "\"call\" is not a key here; the keys are maps, calls"},
      {R"({"calls": [{}]})", "calls[0]: op is missing"},
      {R"({"calls": [{"op": "sort"}]})", "needs one of bucketize, shuffle"},
      {R"({"calls": [{"op": "shuffle", "zipf": 1}]})", "\"zipf\" is not a key here"},
      {R"({"calls": [{"op": "shuffle", "size": 1, "size": 2}]})", "\"size\" twice"},
      {R"({"calls": [{"op": "shuffle", "size": 1.5}]})", "size is 1.5, but needs a whole number"},
      {R"({"calls": [{"op": "shuffle", "size": "8"}]})", "size is \"8\""},
      {R"({"calls": [{"op": "shuffle", "weight": 0}]})", "weight is 0"},
      {R"({"calls": [{"op": "shuffle", "weight": "NaN"}]})", "weight is NaN"},
      {R"({"calls": [{"op": "shuffle"}, {"op": "shuffle"}]})", "calls[1]: an earlier call"},
      {R"({"calls": [{"op": "lookup"}]})", "needs a \"map\""},
      {R"({"calls": [{"op": "lookup", "map": "m"}]})", "no \"m\" under \"maps\""},
      {R"({"maps": {"m": {}}, "calls": [{"op": "shuffle"}]})", "no call uses the map \"m\""},
      {R"({"maps": {"m": {"existing": 1}}})", "existing is 1, but needs true or false"},
      {R"({"maps": {"m": {}}, "calls": [{"op": "lookup", "map": "m", "size": 1e6}]})", "the limit"},
      {R"({"maps": {"m": {"existing": true}}, "calls": [{"op": "insert", "map": "m"}]})",
       "only read"},
      {R"({"maps": {"m": {}}, "calls": [{"op": "lookup", "map": "m", "combiner": "min"}]})",
       "sum, mean, sqrtn or max"},
      {R"({"maps": {"m": {"encoding": "int4", "width": 3}}})", "int4 needs an even one"},
      {R"({"maps": {"m": {}}, "calls": [{"op": "lookup", "map": "m", "weighted": true}]})",
       "needs a \"combiner\""},
      {R"({"calls": [{"op": "dlrm", "combiner": "max", "weighted": true}]})", "takes no weights"},
      {R"({"calls": [{"op": "dlrm", "combiner": "sqrtn", "arithmetic": "pytorch"}]})", "no sqrtn"},
      {R"({"calls": [{"op": "encode", "size": 1e4, "num_tokens": 1e4}]})", "the limit"},
      {R"({"maps": {"m": {}}, "calls": [{"op": "lookup", "map": "m", "bag_size": 2}]})",
       "needs a \"combiner\""},
      {R"({"maps": {"m": {}}, "calls": [{"op": "dlrm", "maps": ["m"], "size": 1e4, "bag_size": 1e4}]})",
       "the limit"},
      {R"({"calls": [{"op": "dlrm", "maps": []}]})", "needs \"maps\""},
      {R"({"maps": {"m": {"existing": true}}, "calls": [{"op": "dlrm", "maps": ["m"]}]})",
       "existing map"},
      {R"({"calls": [{"op": "pipeline"}]})", "needs a \"pipeline\""},
      {R"({"calls": [{"op": "pipeline", "pipeline": "p", "inputs": {"x": {"value": 1, "map": "m"}}}]})",
       R"(inputs["x"]: "map" is not a key here)"}};
  for (const auto& [json, message] : mistakes) EXPECT_THAT(ScenarioOf(json), IsInvalid(message));
  EXPECT_THAT(FindScenario("no/such.json"), IsInvalid("the built-in scenarios are ranking, "));
}

VersionedResult ReplyOf(float output, int64_t version, uint64_t map_id) {
  return {{{{"y", Tensor::Scalar(output)}}, {{"m", map_id}}}, version};
}

TEST(KnownAnswersTest, CountsAReplyThatMixesVersions) {
  KnownAnswers answers({.maps_follow_version = true});
  const Clock::time_point now = Clock::now();
  EXPECT_EQ(answers.Compare(0, now, ReplyOf(1, 1, 10)), Answer::kUnchecked);
  EXPECT_EQ(answers.Compare(0, now, ReplyOf(2, 2, 20)), Answer::kUnchecked);
  EXPECT_EQ(answers.Compare(1, now, ReplyOf(3, 2, 20)), Answer::kUnchecked);
  EXPECT_EQ(answers.Compare(0, now, ReplyOf(1, 1, 10)), Answer::kRight);
  EXPECT_EQ(answers.Compare(0, now, ReplyOf(1, 2, 20)), Answer::kWrong);
  EXPECT_EQ(answers.Compare(0, now, ReplyOf(1, 2, 10)), Answer::kWrong);
  EXPECT_EQ(answers.Compare(0, now, ReplyOf(2, 2, 20)), Answer::kRight);
  EXPECT_EQ(KnownAnswers({.version = 2}).Compare(0, now, ReplyOf(1, 1, 10)), Answer::kWrong);
}

TEST(KnownAnswersTest, ComparesOnlyAModelsScoresToATolerance) {
  const auto compare = [](bool runs_model, auto first, auto second) {
    KnownAnswers answers({.runs_model = runs_model});
    answers.Compare(0, Clock::now(), {{{{"y", Tensor::Scalar(first)}}, {}}, 1});
    return answers.Compare(0, Clock::now(), {{{{"y", Tensor::Scalar(second)}}, {}}, 1});
  };
  EXPECT_EQ(compare(true, 0.5F, 0.50001F), Answer::kRight);
  EXPECT_EQ(compare(true, 0.5F, 0.501F), Answer::kWrong);
  EXPECT_EQ(compare(true, 0.5F, std::numeric_limits<float>::quiet_NaN()), Answer::kWrong);
  EXPECT_EQ(compare(true, 1'000'000, 1'000'001), Answer::kWrong);
  EXPECT_EQ(compare(false, 0.5F, 0.50001F), Answer::kWrong);
}

TEST(KnownAnswersTest, LetsAWriteChangeAnAnswerButNotChangeItBack) {
  KnownAnswers answers({.may_change = true});
  const Clock::time_point early = Clock::now();
  const Clock::time_point late = early + 1h;
  EXPECT_EQ(answers.Compare(0, early, ReplyOf(1, 1, 10)), Answer::kUnchecked);
  EXPECT_EQ(answers.Compare(0, late, ReplyOf(2, 1, 10)), Answer::kUnchecked);
  EXPECT_EQ(answers.Compare(0, early, ReplyOf(1, 1, 10)), Answer::kUnchecked);
  EXPECT_EQ(answers.Compare(0, late, ReplyOf(2, 1, 10)), Answer::kRight);
  EXPECT_EQ(answers.Compare(0, late, ReplyOf(1, 1, 10)), Answer::kWrong);
}

TEST(WordingTest, RoundsAcrossUnits) {
  EXPECT_EQ(DurationText(152'400ns), "152 us");
  EXPECT_EQ(DurationText(999'700ns), "1 ms");
  EXPECT_EQ(DurationText(2010ms), "2.01 s");
  EXPECT_EQ(NumberText(0.25), "0.25");
  EXPECT_EQ(NumberText(1'234'567.4), "1,234,567");
}

Report ReportOf(Recorder& recorder, const std::string& text) {
  return {.plan = {.scenario = {.name = text, .calls = {{.name = text}, {.name = "other"}}},
                   .loads = {{.rate = 1}}},
          .addresses = {text},
          .server = {text, text, text, 1, text},
          .steps = {{recorder.Finish(1s), {text}}},
          .problems = {text},
          .warnings = {text}};
}

TEST(ReportTest, TextFromFilesAndServersStaysText) {
  const std::string text = "</title><script>\"'&\x1b[2J\xff";
  Recorder recorder({.rate = 1}, /*kinds=*/2, kStart, 1s);
  recorder.Record({0, kStart}, {kStart + 1ms, absl::InternalError(text)});
  const Report report = ReportOf(recorder, text);
  const auto is_inert = AllOf(Not(HasSubstr("\x1b")), Not(HasSubstr("\xff")));

  EXPECT_THAT(HtmlReport(report),
              AllOf(is_inert, Not(HasSubstr("<script")),
                    HasSubstr("<td>&lt;/title&gt;&lt;script&gt;&quot;&#39;&amp;\\x1b[2J\\xff")));
  EXPECT_THAT(SummaryText(report), AllOf(is_inert, HasSubstr("<script>\"'&\\x1b[2J")));
  EXPECT_THAT(JsonReport(report), AllOf(is_inert, HasSubstr(R"(\"'&\u001b[2J\ufffd)")));
}

TEST(ReportTest, InventsNoLatencyForAStepWithoutCalls) {
  Recorder recorder({.rate = 1}, /*kinds=*/2, kStart, 1s);
  const Report report = ReportOf(recorder, "idle");
  EXPECT_THAT(JsonReport(report),
              AllOf(HasSubstr("\"latency_ms\": null"), Not(HasSubstr("\"p50\""))));
  EXPECT_THAT(HtmlReport(report), AllOf(HasSubstr("<td>-</td>"), Not(HasSubstr("nan"))));
}

}  // namespace
}  // namespace tensorops::load
