#include <filesystem>
#include <map>

#include "core/tensor/shape.h"
#include "server/pipelines/named_pipeline.h"
#include "tensorops/v1/pipeline.pb.h"
#include "tests/pipeline/services.h"

namespace tensorops::server {
namespace {

using Named = std::map<std::string, Tensor>;

std::string Input(const std::string& name, const std::string& dtype, const std::string& shape) {
  return fmt::format("inputs {{ key: '{}' value {{ dtype: DT_{} shape: [{}] }} }} ", name, dtype,
                     shape);
}

std::string Step(const std::string& name, const std::string& op,
                 const std::map<std::string, std::string>& bind) {
  std::string text = fmt::format("steps {{ name: '{}' {} ", name, op);
  for (const auto& [field, reference] : bind) {
    text += fmt::format("bind {{ key: '{}' value: '{}' }} ", field, reference);
  }
  return text + "} ";
}

std::string Output(const std::string& name, const std::string& reference,
                   const std::string& spec = "") {
  return fmt::format("outputs {{ key: '{}' value {{ reference: '{}' {} }} }} ", name, reference,
                     spec);
}

std::string Binned(const std::string& boundaries) {
  return Input("x", "FLOAT", "-1") +
         Step("bin", "bucketize { boundaries: [" + boundaries + "] }", {{"input", "x"}}) +
         Output("y", "bin.output");
}

constexpr char kMask[] =
    "tuple_mask { dtype: DT_INT32 tensor_shape { dim { size: 3 } dim { size: 2 } } "
    "int_val: [0, 2, 1, 1, 0, 1] }";

class Pipelines : public ServicesTest {
 protected:
  absl::StatusOr<Named> Call(const std::string& source, const Named& inputs) {
    auto request = FromText<v1::RunPipelineRequest>(source);
    for (const auto& [name, tensor] : inputs) {
      wire::MessageWriter writer;
      writer.AddTensorFields(tensor);
      EXPECT_TRUE((*request.mutable_inputs())[name].ParseFromString(std::move(writer).Flatten()));
    }
    ASSIGN_OR_RETURN(const auto response, Send<v1::RunPipelineResponse>("RunPipeline", request));
    map_ids_ = {response.map_ids().begin(), response.map_ids().end()};
    const auto kept = std::make_shared<v1::RunPipelineResponse>(response);
    wire::TensorDecoder decoder(kept, wire::ShortLists::kRefuse);
    Named outputs;
    for (const auto& [name, tensor] : kept->outputs())
      outputs[name] = Must(decoder.Decode(name, tensor));
    return outputs;
  }

  absl::StatusOr<Named> Run(const std::string& pipeline, const Named& inputs = {}) {
    return Call("pipeline { " + pipeline + " }", inputs);
  }

  absl::StatusOr<Named> RunNamed(const std::string& name) {
    return Call("pipeline_name: '" + name + "'", {{"x", Vec<float>({5})}});
  }

  std::map<std::string, uint64_t> map_ids_;
};

TEST_F(Pipelines, BoundariesFromAMapIndexATable) {
  const uint64_t edges =
      LoadMap("edges", Vec<std::string_view>({"price"}), Shaped<float>({1, 2}, {0, 10}));
  const uint64_t table =
      LoadMap("table", KeyRange(0, 3), Shaped<float>({3, 2}, {1, 2, 3, 4, 5, 6}));
  const std::string pipeline =
      Input("dense", "FLOAT", "-1, 2") +
      Step("edges",
           "tensor_map_lookup { map_name: 'edges' key { dtype: DT_STRING string_val: 'price' } }",
           {}) +
      Step("bin", "bucketize {}", {{"input", "dense[...,1]"}, {"boundaries", "edges.value"}}) +
      Step("rows", "batch_lookup { map_name: 'table' }", {{"keys", "bin.output"}}) +
      Step("mean", "batch_lookup { map_name: 'table' combiner: COMBINER_MEAN }",
           {{"keys", "bin.output"}}) +
      Step("both", "bucketize {}",
           {{"input", "dense"},
            {"column_boundaries.0", "mean.values"},
            {"column_boundaries.1", "edges.value"}}) +
      Output("rows", "rows.values") + Output("mean", "mean.values") +
      Output("both", "both.output") + Output("first", "rows.values[..., 0]");
  EXPECT_EQ(Must(Run(pipeline, {{"dense", Shaped<float>({2, 2}, {3.5, 99, 0, -1})}})),
            (Named{{"rows", Shaped<float>({2, 2}, {5, 6, 1, 2})},
                   {"mean", Vec<float>({3, 4})},
                   {"both", Shaped<int32_t>({2, 2}, {1, 2, 0, 0})},
                   {"first", Vec<float>({5, 1})}}));
  EXPECT_EQ(map_ids_, (std::map<std::string, uint64_t>{{"edges", edges}, {"table", table}}));
  EXPECT_EQ(backend_.map_counters.Get("table").hits, 4u);
}

TEST_F(Pipelines, ASeedCanBeBound) {
  const std::string pipeline = Input("rows", "INT64", "-1") + Input("seed", "INT32", "-1") +
                               Step("mix", "stateless_shuffle { return_permutation: true }",
                                    {{"value", "rows"}, {"seed", "seed"}}) +
                               Output("rows", "mix.output") + Output("order", "mix.permutation");
  const Tensor expected = Vec<int64_t>({0, 3, 8, 1, 5, 4, 9, 7, 6, 2});
  EXPECT_EQ(Must(Run(pipeline, {{"rows", KeyRange(0, 10)}, {"seed", Vec<int32_t>({1, 2})}})),
            (Named{{"rows", expected}, {"order", expected}}));
  EXPECT_THAT(Run(pipeline, {{"rows", KeyRange(0, 10)}, {"seed", Vec<int32_t>({1, 2, 3})}}),
              IsInvalid("step \"mix\": seed"));
  EXPECT_THAT(
      Run(Input("k", "INT64", "1") +
              Step("mix", "stateless_shuffle { counter: [2, 3] }", {{"value", "k"}, {"key", "k"}}) +
              Output("y", "mix.output"),
          {{"k", Vec<int64_t>({-1})}}),
      IsInvalid("key is bound to DT_INT64 [1] {-1}"));
}

TEST_F(Pipelines, ListsAreBoundByElementOrWhole) {
  const std::string split = fmt::format("split_dedup_data {{ {} }}", kMask);
  const std::string pipeline =
      Input("i", "INT32", "3") + Input("f", "FLOAT", "1") +
      Step("merge", fmt::format("merge_dedup_data {{ {} }}", kMask),
           {{"integer_tensor", "i"}, {"float_tensor", "f"}}) +
      Step("whole", split, {{"input", "merge.output"}}) +
      Step("parts", split,
           {{"input.0", "merge.output.0"}, {"input.1", "f"}, {"input.2", "merge.output.2"}}) +
      Output("last", "merge.output.2") + Output("i", "parts.integer_tensor") +
      Output("f", "whole.float_tensor");
  const Named inputs = {{"i", Vec<int32_t>({1, 2, 3})}, {"f", Vec<float>({0.5})}};
  EXPECT_EQ(Must(Run(pipeline, inputs)),
            (Named{{"last", Vec<int32_t>({3})}, {"i", inputs.at("i")}, {"f", inputs.at("f")}}));
  EXPECT_THAT(Run(pipeline + Output("more", "merge.output.3"), inputs),
              IsInvalid("output \"more\": element 3"));
  EXPECT_THAT(Run(pipeline + Output("all", "merge.output"), inputs), IsInvalid("is a list"));
}

TEST_F(Pipelines, ElementsAreOrderedByNumberAndNotAsText) {
  std::map<std::string, std::string> bind = {{"input", "x"}};
  for (int i = 0; i < 12; ++i) {
    bind[fmt::format("column_boundaries.{}", i)] = fmt::format("edges[...,{}]", i);
  }
  const Tensor steps = Vec<float>({0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11});
  EXPECT_EQ(Must(Run(Input("x", "FLOAT", "12") + Input("edges", "FLOAT", "1, 12") +
                         Step("bin", "bucketize {}", bind) + Output("y", "bin.output"),
                     {{"x", steps}, {"edges", Must(steps.Reshape({1, 12}))}}))["y"],
            Vec(std::vector<int32_t>(12, 1)));
}

TEST_F(Pipelines, AColumnOfStringsOutlivesItsRequest) {
  EXPECT_EQ(Must(Run(Input("s", "STRING", "-1, -1") + Output("y", "s[...,1]"),
                     {{"s", Shaped<std::string_view>({2, 2}, {"a", "b", "c", ""})}}))["y"],
            Vec<std::string_view>({"b", ""}));
}

// None of these is given its inputs or its maps, so each is refused before it could run.
TEST_F(Pipelines, IsCheckedBeforeItRuns) {
  const auto with = [](const std::string& op, const std::map<std::string, std::string>& bind,
                       const std::string& output = "x") {
    return Input("x", "FLOAT", "-1") + Input("text", "STRING", "2, 2") + Step("s", op, bind) +
           Output("y", output);
  };
  const std::string bin = "bucketize {}";
  const std::string merge = fmt::format("merge_dedup_data {{ {} }}", kMask);
  const std::map<std::string, std::string> x = {{"input", "x"}};
  const std::vector<std::pair<std::string, std::string>> cases = {
      {Input("x", "FLOAT", ""), "no outputs"},
      {Input("a-b", "FLOAT", "") + Output("y", "x"), "an input's name is \"a-b\""},
      {Input("x", "FLOAT", "-2") + Output("y", "x"), "input \"x\" has the shape [-2]"},
      {Input("x", "INVALID", "") + Output("y", "x"), "the dtype of input \"x\" is missing"},
      {Binned("1") + Step("x", bin, x), "already names"},
      {with("", {}), "step \"s\": it has no op"},
      {with(bin, {}), "step \"s\": input is neither bound nor given"},
      {with(bin, {{"input", "s.output"}}),
       "step \"s\": input: \"s\" is neither an input nor an earlier"},
      {with(bin, {{"input", "x[3]"}}), "input: \"x[3]\" is not a reference"},
      {with(bin, {{"input", "x.output"}}), "has no fields"},
      {with(bin, {{"inputs", "x"}}), "can be bound are input, boundaries, column_boundaries.N"},
      {with(bin, {{"input.0", "x"}}), "bind has \"input.0\""},
      {with(bin, {{"input", "text"}}), "step \"s\": input is DT_STRING"},
      {with(bin, {{"input", "text[...,2]"}}), "has no column 2"},
      {with(bin, {{"input", "x"}, {"boundaries", "text"}}), "boundaries is DT_STRING"},
      {with(bin, {{"input", "x"}, {"column_boundaries.1", "x"}}), "but column_boundaries.0 is not"},
      {with(bin, {{"input", "x"}, {"column_boundaries.00", "x"}}), "bind has"},
      {with("bucketize { boundaries: 1 }", {{"input", "x"}, {"boundaries", "x"}}),
       "both bound and constant"},
      {with("bucketize { boundaries: 1 }", {{"input", "x"}, {"column_boundaries.0", "x"}}),
       "got both"},
      {with("bucketize { boundaries: [2, 1] }", x), "step \"s\": boundaries must be ascending"},
      {with("bucketize { input { dtype: DT_FLOAT tensor_shape { dim { size: 9 } } } }", {}),
       "input.float_val has 0"},
      {with(bin, x, "s"), "must name a tensor of the step's response: output"},
      {with(bin, x, "s.output.0"), "is one tensor"},
      {with("stateless_shuffle { seed: [1, 2, 3] }", {{"value", "x"}}), "step \"s\": seed"},
      {with("stateless_shuffle { seed: [1, 2] }", {{"value", "x"}}, "s.permutation"),
       "return_permutation"},
      {with("split_dedup_data {}", {{"input", "x"}, {"input.0", "x"}}),
       "both as a whole and by element"},
      {Input("n", "INT64", "3") + with("stateless_shuffle {}", {{"value", "x"}, {"seed", "n"}}),
       "step \"s\": seed"},
      {with(merge, {{"integer_tensor", "text"}, {"float_tensor", "x"}}),
       "integer_tensor is DT_STRING"},
      {Input("n", "INT64", "4") + with(merge, {{"integer_tensor", "n"}, {"float_tensor", "x"}}),
       "has the shape [4], but needs [3]"},
      {with("batch_lookup { map_name: 'm' combiner: COMBINER_SUM }",
            {{"keys", "x"}, {"row_splits", "x"}}),
       "row_splits is DT_FLOAT"},
      {with("batch_lookup {}", {{"keys", "x"}}), "map_name is \"\""},
      {with("batch_lookup { map_name: 'm' }", {{"keys", "x"}, {"map_name", "x"}}),
       "bind has \"map_name\""},
      {with("batch_lookup { map_name: 'm' }", {{"keys", "x"}, {"skip_key", "x"}}),
       "need a combiner"},
      {with("batch_lookup { map_name: 'm' }", {{"keys", "x"}}, "s.map_id"), "values, found"},
      {Binned("1") + Output("z", "bin.output", "spec { dtype: DT_INT64 shape: -1 }"),
       "declares DT_INT64 [-1]"},
  };
  for (const auto& [pipeline, message] : cases)
    EXPECT_THAT(Run(pipeline), IsInvalid(message)) << pipeline;
}

TEST_F(Pipelines, InputsAndOutputsMustBeAsDeclared) {
  const Tensor floats = Vec<float>({1, 2});
  EXPECT_THAT(Run(Binned("1")), IsInvalid("input \"x\" is missing"));
  EXPECT_THAT(Run(Binned("1"), {{"x", floats}, {"z", floats}}), IsInvalid("no input \"z\""));
  EXPECT_THAT(
      Run(Binned("1"), {{"x", Vec<double>({1})}}),
      IsInvalid("input \"x\": it is DT_DOUBLE [1], but the pipeline declares DT_FLOAT [-1]"));
  EXPECT_THAT(Run(Binned("1"), {{"x", Tensor::Scalar(1.0f)}}), IsInvalid("it is DT_FLOAT []"));
  EXPECT_THAT(
      Run(Binned("1") + Output("z", "x", "spec { dtype: DT_FLOAT shape: 3 }"), {{"x", floats}}),
      IsInvalid("output \"z\": it is DT_FLOAT [2]"));
  EXPECT_THAT(Run(Binned("1") + Output("z", "x[...,2]"), {{"x", floats}}),
              IsInvalid("no column 2"));
  EXPECT_THAT(Call("", {}), IsInvalid("neither pipeline_name nor pipeline"));
}

TEST_F(Pipelines, AFailedStepIsNamedAndKeepsItsReason) {
  const std::string pipeline = Input("k", "INT64", "-1") +
                               Step("find", "batch_lookup { map_name: 'm' }", {{"keys", "k"}}) +
                               Output("y", "find.values");
  EXPECT_THAT(Run(pipeline, {{"k", KeyRange(0, 2)}}), Fails(Reason::kMapAbsent, "step \"find\""));
  LoadMap("m", KeyRange(0, 1), Vec<float>({1}));
  EXPECT_THAT(Run(pipeline, {{"k", KeyRange(0, 2)}}),
              Fails(Reason::kKeyAbsent, "step \"find\": keys[1]"));
  EXPECT_EQ(backend_.map_counters.Get("m").misses, 1u);
}

TEST_F(Pipelines, StepsShareThePoolAndTheCallsLimit) {
  LoadMap("m", KeyRange(0, 1000), Filled(0, 1000, 64, 2).values);
  const auto run = [&](int steps, const std::string& combiner) {
    std::string pipeline = Input("k", "INT64", "-1");
    for (int i = 0; i < steps; ++i) {
      pipeline += Step(fmt::format("s{}", i), "batch_lookup { map_name: 'm' " + combiner + " }",
                       {{"keys", "k"}});
    }
    return Run(pipeline + Output("y", fmt::format("s{}.values[...,0]", steps - 1)),
               {{"k", KeyRange(0, 1000)}});
  };
  EXPECT_EQ(Must(run(20, ""))["y"], Vec(std::vector<float>(1000, 2)));
  EXPECT_EQ(backend_.map_counters.Get("m").hits, 20'000u);
  EXPECT_THAT(run(40, ""), Fails(Reason::kTooLarge, "--max-message-bytes"));
  EXPECT_EQ(Must(run(40, "combiner: COMBINER_SUM"))["y"], Tensor::Scalar(2000.0f));
  EXPECT_THAT(run(1025, ""), Fails(Reason::kTooLarge, "at most 1024 steps"));
  EXPECT_EQ(backend_.inflight_bytes.used(), 0u);
}

TEST_F(Pipelines, ALastAxisOf1MayBeAddedOrLeftOut) {
  const auto shape_of = [&](const std::string& declared, const Shape& given) {
    const Tensor x = Must(Vec(std::vector<float>(Must(CountElements(given)))).Reshape(given));
    const auto outputs = Run(Input("x", "FLOAT", declared) + Output("y", "x"), {{"x", x}});
    return outputs.ok() ? ShapeText(outputs->at("y").shape()) : "refused";
  };
  EXPECT_EQ(shape_of("-1, 1", {3}), "[3, 1]");
  EXPECT_EQ(shape_of("-1", {3, 1}), "[3]");
  EXPECT_EQ(shape_of("-1, 4", {0}), "[0, 4]");
  EXPECT_EQ(shape_of("-1, 2", {3}), "refused");
  EXPECT_EQ(shape_of("-1, -1", {3}), "refused");
  EXPECT_EQ(shape_of("-1", {1, 3}), "refused");
}

TEST_F(Pipelines, ARunsThreadFollowsFromItsInputsAndItsMaps) {
  const std::string pooling = "batch_lookup { map_name: 'm' combiner: COMBINER_SUM }";
  const std::string pipeline =
      Input("k", "INT64", "-1") + Step("s", pooling, {{"keys", "k"}}) + Output("y", "s.values");
  ASSERT_OK(LoadPipeline("sum.txtpb", pipeline));
  size_t looked_up = 0;
  const auto placement = [&](int64_t keys) {
    const Tensor zeros = Vec(std::vector<int64_t>(static_cast<size_t>(keys)));
    EXPECT_EQ(Must(Call("pipeline_name: 'sum'", {{"k", zeros}}))["y"].values<float>()[0],
              2 * static_cast<float>(keys));
    EXPECT_EQ(backend_.map_counters.Get("m").hits, looked_up += static_cast<size_t>(keys));
    EXPECT_EQ(backend_.inflight_bytes.used(), 0u);
    return placement_;
  };
  LoadMap("m", KeyRange(0, 8000), Filled(0, 8000, 1024, 2).values);
  EXPECT_EQ(placement(10), Placement::kInline);
  EXPECT_EQ(placement(1000), Placement::kCompute);
  is_alone_ = true;
  EXPECT_EQ(placement(10), Placement::kInline);
  EXPECT_EQ(placement(1000), Placement::kInlineWithHelp);
  EXPECT_EQ(placement(16000), Placement::kCompute);

  LoadMap("m", KeyRange(0, 8000), Filled(0, 8000, 2, 2).values);
  EXPECT_EQ(placement(8000), Placement::kInline) << "narrow rows are less work";
  EXPECT_OK(Run(pipeline, {{"k", KeyRange(0, 1)}}));
  EXPECT_EQ(placement_, Placement::kCompute) << "it has to be compiled";
}

TEST_F(Pipelines, WorkThatAllocatesNothingIsLimitedToo) {
  const std::string text(kMiB, 't');
  LoadMap("text", KeyRange(0, 1), Vec<std::string_view>({text}));
  LoadMap("by_text", Vec<std::string_view>({text}), Vec<int32_t>({7}));
  LoadMap("wide", KeyRange(0, 1), Filled(0, 1, kMiB / sizeof(float), 1).values);
  const std::string hashing =
      Step("t", "batch_lookup { map_name: 'text' }", {{"keys", "k"}}) +
      Step("s", "batch_lookup { map_name: 'by_text' }", {{"keys", "t.values"}});
  const std::string pooling =
      Step("s", "batch_lookup { map_name: 'wide' combiner: COMBINER_SUM }", {{"keys", "k"}});
  for (const std::string& steps : {hashing, pooling}) {
    const std::string pipeline = Input("k", "INT64", "-1") + steps + Output("y", "s.found");
    ASSERT_OK(LoadPipeline("p.txtpb", pipeline));
    EXPECT_OK(Call("pipeline_name: 'p'", {{"k", Vec(std::vector<int64_t>(4))}}));
    EXPECT_EQ(placement_, Placement::kCompute);
    EXPECT_THAT(Run(pipeline, {{"k", Vec(std::vector<int64_t>(1000))}}),
                Fails(Reason::kTooLarge, "would read more than"));
  }
}

TEST_F(Pipelines, FilesAreReadAsPeopleSaveThem) {
  WriteFile(directory_ / ".b.json.swp", "x");
  WriteFile(directory_ / "README.md", "x");
  ASSERT_OK(LoadPipeline("a.txtpb", "\xef\xbb\xbf# Prices\r\n" + Binned("1,\r\n2") + "\r\n\r\n"));
  ASSERT_OK(LoadPipeline("b.v2.JSON",
                         "\xef\xbb\xbf"
                         R"({"inputs": {"x": {"dtype": "DT_FLOAT", "shape": [-1]}},
      "steps": [{"name": "s", "bind": {"input": "x"}, "bucketize": {"boundaries": [1]}}],
      "outputs": {"y": {"reference": "s.output"}}})"
                         "\r\n"));
  EXPECT_EQ(Must(RunNamed("a"))["y"], Vec<int32_t>({2}));
  EXPECT_EQ(Must(RunNamed("b.v2"))["y"], Vec<int32_t>({1}));
  EXPECT_THAT(RunNamed("README"), Fails(Code::kNotFound, "no pipeline \"README\""));
  const auto list =
      Must(Send<v1::ListPipelinesResponse>("ListPipelines", v1::ListPipelinesRequest()));
  ASSERT_EQ(list.pipelines_size(), 2);
  EXPECT_EQ(list.pipelines(1).name(), "b.v2");
  const auto one = Must(Send<v1::ListPipelinesResponse>(
      "ListPipelines", FromText<v1::ListPipelinesRequest>("pipeline_name: 'a'")));
  ASSERT_EQ(one.pipelines_size(), 1);
  EXPECT_EQ(one.pipelines(0).name(), "a");
  EXPECT_EQ(list.pipelines(1).pipeline().steps(0).name(), "s");
}

TEST_F(Pipelines, ABadFileLeavesTheWholeRunningSet) {
  ASSERT_OK(LoadPipeline("a.txtpb", Binned("1")));
  WriteFile(directory_ / "a.txtpb", Binned("1, 2"));
  const std::vector<std::array<std::string, 3>> cases = {
      {"b.txtpb", "\n stepz {}", "\"b.txtpb\": line 2"},
      {"b.txtpb", Binned("2, 1"), "\"b.txtpb\": step \"bin\": boundaries"},
      {"b.txtpb", "", "no outputs"},
      {"b.json", "{\"stepz\": []}", "stepz"},
      {"b.json", R"({"steps": [{"bucketize": {"boundaries": [1, null, 3]}}]})", "has null"},
      {"b.json", std::string("\xff\xfe{\0}\0", 6), "UTF-16"},
      {"b.json", std::string(8 * kMiB + 1, ' '), "--max-message-bytes"},
      {"b c.txtpb", Binned("1"), "\"b c\""},
      {"a.TXTPB", Binned("1"), "two files"},
  };
  for (const auto& [file, text, message] : cases) {
    EXPECT_THAT(LoadPipeline(file, text), IsInvalid(message));
    EXPECT_FALSE(backend_.pipelines.last_load_ok());
    EXPECT_EQ(Must(RunNamed("a"))["y"], Vec<int32_t>({1}));
    std::filesystem::remove(directory_ / file);
  }
  ASSERT_OK(LoadPipeline("b.txtpb", Binned("")));
  EXPECT_EQ(Must(RunNamed("a"))["y"], Vec<int32_t>({2}));
  EXPECT_EQ(backend_.pipelines.MetricsOf("a")->all.runs_by_code[0], cases.size() + 1);
}

}  // namespace
}  // namespace tensorops::server
