#include <atomic>

#include "core/pipeline/pipeline_run.h"
#include "tests/pipeline/services.h"

namespace tensorops {
namespace {

// Gives its first operand, and counts its runs.
class CountedOp final : public StepOp {
 public:
  CountedOp(std::atomic<int>& runs, std::string_view map_name) : runs_(runs), map_name_(map_name) {}

  std::span<const ResultField> results() const override { return {&kResult, 1}; }
  std::string_view map_name() const override { return map_name_; }
  absl::Status Check(const StepTypes&) const override { return absl::OkStatus(); }
  absl::StatusOr<ValueSpec> Infer(const StepTypes& step, size_t, size_t) const override {
    return step.operands[0];
  }
  double constant_string_bytes() const override { return 0; }
  Work EstimateWork(const StepTypes&) const override { return {}; }
  absl::Status Run(StepRun& run) const override {
    ++runs_;
    run.results[0] = run.operands[0];
    return absl::OkStatus();
  }

 private:
  static constexpr ResultField kResult{"output"};
  std::atomic<int>& runs_;
  const std::string_view map_name_;
};

using Repeats = server::ServicesTest;

TEST_F(Repeats, OnlyLookupsAndWhatMakesTheirKeysRunAgainAfterAWrite) {
  LoadMap("m", KeyRange(0, 2), Vec<float>({1, 2}));
  Pipeline pipeline;
  std::map<std::string, std::atomic<int>> runs;
  const auto add = [&](const std::string& name, const std::string& from, std::string_view map) {
    const Pipeline::Binding binding{"input", from};
    EXPECT_OK(pipeline.AddStep(name, std::make_unique<CountedOp>(runs[name], map), {&binding, 1}));
  };
  ASSERT_OK(pipeline.AddInput({"x", {DType::kInt64, {-1}}}));
  add("keys", "x", "");
  add("beside", "x", "");
  add("lookup", "keys.output", "m");
  add("after", "lookup.output", "");
  ASSERT_OK(pipeline.AddOutput("y", "after.output", std::nullopt));

  MapStore& store = **backend_.store();
  OpContext context;
  const Tensor input = KeyRange(0, 3);
  const std::optional<Tensor> given = input;
  PipelineRun run(pipeline, context, {&given, 1});
  const auto reading = store.ReadNames(pipeline.map_names());
  ASSERT_OK(run.Start());
  ASSERT_OK(reading->ReadWhole(context, [&] {
    if (runs["lookup"] == 0) {
      EXPECT_OK(
          BatchInsert(context, *Must(store.Open({}, "m")), {KeyRange(0, 2), Vec<float>({3, 4})}));
    }
    return run.RunLookups(reading->maps);
  }));
  EXPECT_THAT(Must(run.Finish()), testing::ElementsAre(input));
  EXPECT_EQ(runs["keys"], 2);
  EXPECT_EQ(runs["lookup"], 2);
  EXPECT_EQ(runs["beside"], 1);
  EXPECT_EQ(runs["after"], 1);
}

}  // namespace
}  // namespace tensorops
