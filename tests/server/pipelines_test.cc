#include <csignal>
#include <filesystem>
#include <thread>

#include "tests/server/test_server.h"

namespace tensorops {
namespace {

constexpr char kRun[] = "PipelineService/RunPipeline";

std::string ConstantBucket(const std::string& boundaries) {
  return "steps { name: 's' bucketize { input { dtype: DT_FLOAT float_val: 5 } boundaries: [" +
         boundaries + "] } } outputs { key: 'y' value { reference: 's.output' } }";
}

TEST(NamedPipelines, ReloadOnHangupAndHaveTheirOwnMetrics) {
  const TempDir pipelines;
  WriteFile(pipelines / "a.txtpb", ConstantBucket("1"));
  const TestServer server({"--pipelines=" + pipelines.path()});
  const auto run = [&](const std::string& name) {
    return server.Call(kRun, "pipeline_name: '" + name + "'", {{{"tensorops-encoding", "typed"}}});
  };
  EXPECT_THAT(Must(run("a")), HasSubstr("int_val: [1]"));
  EXPECT_THAT(
      server.Call("inference.GRPCInferenceService/ModelInfer", "model_name: 'a' outputs {}"),
      IsInvalid("no output"));
  EXPECT_EQ(server.Metric(R"(tensorops_pipeline_runs_total{pipeline="a",status="OK"})"), 1);
  EXPECT_EQ(
      server.Metric(R"(tensorops_pipeline_runs_total{pipeline="a",status="INVALID_ARGUMENT"})"), 1);
  EXPECT_EQ(server.Metric(R"(tensorops_pipeline_seconds_count{pipeline="a"})"), 2);

  std::filesystem::remove(pipelines / "a.txtpb");
  WriteFile(pipelines / "b.txtpb", ConstantBucket("2, 1"));
  server.Signal(SIGHUP);
  ASSERT_TRUE(server.Reaches("pipeline_reload_ok", 0));
  EXPECT_TRUE(
      Eventually([&] { return server.log().find("\"b.txtpb\": step") != std::string::npos; }));
  EXPECT_OK(run("a"));

  WriteFile(pipelines / "b.txtpb", ConstantBucket("1, 2"));
  server.Signal(SIGHUP);
  ASSERT_TRUE(server.Reaches("pipeline_reload_ok", 1));
  EXPECT_THAT(Must(run("b")), HasSubstr("int_val: [2]"));
  EXPECT_THAT(run("a"), Fails(Code::kNotFound, "\"a\""));
  EXPECT_THAT(server.Scrape(), Not(HasSubstr("pipeline=\"a\"")));
}

TEST(NamedPipelines, ABadDirectoryIsRefusedAtStart) {
  const TempDir pipelines;
  WriteFile(pipelines / "a.json", "{");
  for (const std::string& path : {pipelines.path(), pipelines / "absent"}) {
    TestServer server({"--pipelines=" + path});
    EXPECT_EQ(server.AwaitExit(), 1);
    EXPECT_THAT(server.log(), HasSubstr("--pipelines " + path));
  }
}

TEST(Pipeline, SeesASwapWholeOrNotAtAll) {
  constexpr int kTables = 8;
  const TestServer server;
  const Client client = server.Connect();
  std::string request = "pipeline { ";
  std::vector<SwapPair> pairs;
  for (int i = 0; i < kTables; ++i) {
    pairs.push_back({fmt::format("t{}", i), fmt::format("next{}", i)});
    ASSERT_OK(LoadTable(client, pairs.back().first_name, 1, 1, 1));
    ASSERT_OK(LoadTable(client, pairs.back().second_name, 1, 1, 2));
    request += fmt::format(
        "steps {{ name: 't{0}' batch_lookup {{ map_name: 't{0}' keys {{ dtype: DT_INT64 int64_val: "
        "0 }} }} }}"
        "outputs {{ key: 't{0}' value {{ reference: 't{0}.values' }} }}",
        i);
  }
  const std::jthread swapper([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) EXPECT_OK(client.SwapMaps(pairs));
  });
  int ones = 0;
  int twos = 0;
  for (int call = 0; call < 20'000 && std::min(ones, twos) < 100; ++call) {
    const std::string reply =
        Must(server.Call(kRun, request + "}", {{{"tensorops-encoding", "typed"}}}));
    const bool has_one = reply.find("float_val: [1]") != std::string::npos;
    ASSERT_NE(has_one, reply.find("float_val: [2]") != std::string::npos) << reply;
    ++(has_one ? ones : twos);
  }
  EXPECT_GE(std::min(ones, twos), 100);
}

}  // namespace
}  // namespace tensorops
