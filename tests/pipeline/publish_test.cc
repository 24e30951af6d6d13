#include <limits>

#include "server/pipelines/named_pipeline.h"
#include "tensorops/v1/pipeline.pb.h"
#include "tests/pipeline/services.h"

namespace tensorops::server {
namespace {

using ::testing::ElementsAre;

constexpr char kRowsOfIds[] = R"(
  inputs { key: "ids" value { dtype: DT_INT64 shape: -1 } }
  steps { name: "s" bind { key: "keys" value: "ids" } batch_lookup { map_name: "items" } }
  outputs { key: "rows" value { reference: "s.values" } })";

class PublishService : public ServicesTest {
 protected:
  static v1::Tensor MessageOfTensor(const Tensor& tensor) {
    wire::MessageWriter writer;
    writer.AddTensorFields(tensor);
    v1::Tensor message;
    EXPECT_TRUE(message.ParseFromString(std::move(writer).Flatten()));
    return message;
  }

  MapStore& store() { return *Must(backend_.store()); }

  uint64_t Stage(const Tensor& values) {
    const MapSpec spec = {{DType::kInt64}, {values.dtype(), {values.shape()[1]}}};
    const auto import =
        Must(store().BeginImport({}, {.map_name = "", .spec = spec, .staged = true}));
    Budget budget;
    const MapEntries entries = {KeyRange(0, values.shape()[0]), values};
    EXPECT_OK(import->Add({}, Must(EncodeEntries(import->codec(), entries, budget))));
    return Must(import->Commit({})).map_id;
  }

  // It checks that the ids 0 and 1 give `expected`.
  static v1::PublishPipelineRequest Request(uint64_t map_id, const Tensor& expected) {
    auto request = FromText<v1::PublishPipelineRequest>(
        fmt::format("pipeline_name: 'p' activate: true pipeline {{ {} }}", kRowsOfIds));
    if (map_id != 0) (*request.mutable_maps())["items"] = map_id;
    auto& check = *request.add_checks();
    (*check.mutable_inputs())["ids"] = MessageOfTensor(KeyRange(0, 2));
    (*check.mutable_outputs())["rows"] = MessageOfTensor(expected);
    return request;
  }

  absl::StatusOr<int64_t> Publish(const v1::PublishPipelineRequest& request) {
    ASSIGN_OR_RETURN(const auto reply,
                     Send<v1::PublishPipelineResponse>("PublishPipeline", request));
    return reply.version();
  }
  absl::StatusOr<v1::RunPipelineResponse> Ask(const std::string& text,
                                              const std::string& input = "ids") {
    auto request = FromText<v1::RunPipelineRequest>(text);
    (*request.mutable_inputs())[input] = MessageOfTensor(KeyRange(0, 2));
    return Send<v1::RunPipelineResponse>("RunPipeline", request);
  }
  absl::StatusOr<v1::ListPipelinesResponse> List(const std::string& text = "") {
    return Send<v1::ListPipelinesResponse>("ListPipelines",
                                           FromText<v1::ListPipelinesRequest>(text));
  }
  absl::Status Activate(const std::string& text) {
    return Send<v1::ActivatePipelineResponse>("ActivatePipeline",
                                              FromText<v1::ActivatePipelineRequest>(text))
        .status();
  }
  absl::Status Delete(const std::string& text) {
    return Send<v1::DeletePipelineResponse>("DeletePipeline",
                                            FromText<v1::DeletePipelineRequest>(text))
        .status();
  }

  const Tensor ones_ = Filled(0, 2, 2, 1).values;
  const Tensor twos_ = Filled(0, 2, 2, 2).values;
};

TEST_F(PublishService, CallersGetTheActiveVersionOrTheOneThatTheyPin) {
  const uint64_t named = LoadMap("items", KeyRange(0, 2), ones_);
  const uint64_t staged = Stage(twos_);
  EXPECT_EQ(Must(Publish(Request(0, ones_))), 1);
  EXPECT_EQ(Must(Publish(Request(staged, twos_))), 2);

  const v1::RunPipelineResponse active = Must(Ask("pipeline_name: 'p'"));
  EXPECT_EQ(placement_, Placement::kInline);
  EXPECT_EQ(active.version(), 2);
  EXPECT_EQ(active.map_ids().at("items"), staged);
  EXPECT_EQ(active.outputs().at("rows").tensor_content(), twos_.bytes());
  EXPECT_EQ(backend_.map_counters.Get("p.2.items").hits, 2);
  EXPECT_EQ(Must(Ask("pipeline_name: 'p' version: 1")).outputs().at("rows").tensor_content(),
            ones_.bytes());
  EXPECT_EQ(backend_.pipelines.MetricsOf("p")->all.runs_by_code[0], 2);
  EXPECT_THAT(Ask("pipeline_name: 'p' version: 3"), Fails(Code::kNotFound, "no version 3"));
  EXPECT_THAT(Ask(fmt::format("pipeline {{ {} }} version: 1", kRowsOfIds)), IsInvalid("version"));

  ASSERT_OK(Activate("pipeline_name: 'p' version: 1"));
  EXPECT_EQ(Must(Ask("pipeline_name: 'p'")).version(), 1);
  const v1::PipelineInfo info = Must(List()).pipelines(0);
  EXPECT_EQ(info.version(), 1);
  EXPECT_THAT(info.versions(), ElementsAre(1, 2));
  EXPECT_EQ(info.maps().at("items"), named);
  EXPECT_EQ(info.pipeline().steps(0).batch_lookup().map_name(), "items");
  const v1::PipelineInfo second = Must(List("pipeline_name: 'p' version: 2")).pipelines(0);
  EXPECT_EQ(second.active_version(), 1);
  EXPECT_EQ(second.maps().at("items"), staged);
  EXPECT_EQ(Must(List("pipeline_name: 'p' version: 3")).pipelines_size(), 0);

  EXPECT_THAT(Activate("pipeline_name: 'p'"), IsInvalid("1 or more"));
  EXPECT_THAT(Delete("pipeline_name: 'p'"), IsInvalid("all_versions"));
  EXPECT_THAT(Delete("pipeline_name: 'p' version: 2 all_versions: true"), IsInvalid("not both"));
  ASSERT_OK(Delete("pipeline_name: 'p' all_versions: true"));
  EXPECT_EQ(Must(List()).pipelines_size(), 0);
  EXPECT_THAT(Ask("pipeline_name: 'p'"), Fails(Code::kNotFound, "no pipeline"));
}

TEST_F(PublishService, AFailedCheckNamesTheFirstDifferenceAndLeavesNothing) {
  const float nan = std::numeric_limits<float>::quiet_NaN();
  const Tensor stored = Shaped<float>({2, 2}, {nan, 1, 0, 3});
  const std::vector<std::tuple<Tensor, Tensor, std::string>> cases = {
      {stored, Shaped<float>({2, 2}, {nan, 1, -0.F, 4}),
       "checks[0]: output \"rows\" has 0 (0x00000000) at [1, 0], but -0 (0x80000000) was expected; "
       "2 of its 4"},
      {stored, Must(stored.Reshape({4})), "is DT_FLOAT [2, 2], but DT_FLOAT [4] was expected"},
      {Shaped<int8_t>({2, 1}, {1, -2}), Shaped<int8_t>({2, 1}, {1, 2}), "has -2 at [1, 0], but 2"},
      {Shaped<std::string_view>({2, 1}, {"a", "b"}), Shaped<std::string_view>({2, 1}, {"a", "c"}),
       "has \"b\" at [1, 0], but \"c\""}};
  for (const auto& [values, expected, message] : cases) {
    EXPECT_THAT(Publish(Request(Stage(values), expected)), Fails(Reason::kCheckFailed, message));
    EXPECT_EQ(store().bytes_in_use(), 0);
  }
  EXPECT_EQ(Must(Publish(Request(Stage(stored), stored))), 1);
}

TEST_F(PublishService, EveryRefusalDropsTheStagedMapsThatItNamed) {
  using Change = std::function<void(v1::PublishPipelineRequest&)>;
  const std::vector<std::pair<Change, std::string>> cases = {
      {[](auto& request) { request.clear_pipeline(); }, "no outputs"},
      {[](auto& request) { request.set_pipeline_name("a b"); }, "pipeline_name"},
      {[](auto& request) { request.set_version(-1); }, "1 or more"},
      {[](auto& request) { (*request.mutable_maps())["itmes"] = 1; }, "\"itmes\", which no step"},
      {[](auto& request) { request.mutable_checks(0)->clear_outputs(); }, "checks nothing"},
      {[](auto& request) { request.mutable_checks(0)->clear_inputs(); }, "\"ids\" is missing"},
      {[](auto& request) { (*request.mutable_checks(0)->mutable_outputs())["row"]; },
       "no output \"row\""},
      {[](auto& request) {
         request.mutable_pipeline()->mutable_outputs()->at("rows").mutable_spec()->set_dtype(
             v1::DT_INT32);
         request.clear_checks();
       },
       "DT_INT32"}};
  for (const auto& [change, message] : cases) {
    v1::PublishPipelineRequest request = Request(Stage(ones_), ones_);
    change(request);
    EXPECT_THAT(Publish(request), IsInvalid(message));
    EXPECT_EQ(store().bytes_in_use(), 0) << message;
  }
  EXPECT_THAT(Publish(Request(0, ones_)), Fails(Reason::kMapAbsent, "named \"items\""));
  EXPECT_THAT(Publish(Request(7, ones_)), Fails(Reason::kMapAbsent, "id 7"));
  const uint64_t named = LoadMap("mine", KeyRange(0, 2), ones_);
  EXPECT_THAT(Publish(Request(named, twos_)), Fails(Reason::kCheckFailed, ""));
  EXPECT_OK(store().Open({}, "mine"));
}

TEST_F(PublishService, ExternalNamesTakeThePlaceOfTheOthers) {
  LoadMap("items", KeyRange(0, 2), ones_);
  const auto with = [&](const std::string& more) {
    return fmt::format("pipeline {{ {} {} }}", kRowsOfIds, more);
  };
  const std::string renamed = with(
      "external_names { key: 'ids' value: 'item-id' } external_names { key: 'rows' value: 'größe "
      "1' }");
  EXPECT_EQ(Must(Ask(renamed, "item-id")).outputs().count("größe 1"), 1);
  EXPECT_THAT(Ask(renamed), IsInvalid("no input \"ids\""));
  EXPECT_THAT(Ask(with("external_names { key: 's' value: 'x' }")), IsInvalid("neither an input"));
  EXPECT_THAT(Ask(with("external_names { key: 'ids' }")), IsInvalid("has 0 bytes"));
  EXPECT_THAT(Ask(with("outputs { key: 'a' value { reference: 'ids' } } external_names { key: 'a' "
                       "value: 'rows' }")),
              IsInvalid("two outputs are called \"rows\""));
}

TEST_F(PublishService, AFileAndAPublishedPipelineNeverShareAName) {
  LoadMap("items", KeyRange(0, 2), ones_);
  ASSERT_OK(LoadPipeline("file.txtpb", kRowsOfIds));
  v1::PublishPipelineRequest request = Request(0, ones_);
  request.set_pipeline_name("file");
  EXPECT_THAT(Publish(request), Fails(Code::kAlreadyExists, "--pipelines"));
  EXPECT_THAT(Delete("pipeline_name: 'file' all_versions: true"),
              Fails(Code::kFailedPrecondition, "--pipelines"));
  EXPECT_EQ(Must(Ask("pipeline_name: 'file' version: 1")).version(), 1);
  EXPECT_THAT(Ask("pipeline_name: 'file' version: 2"), Fails(Code::kNotFound, "only version 1"));

  request = Request(Stage(twos_), twos_);
  request.set_version(5);
  ASSERT_OK(Publish(request));
  WriteFile(directory_ / "p.txtpb", kRowsOfIds);
  ASSERT_OK(backend_.pipelines.LoadFiles(directory_.path(), kMiB, &store()));
  EXPECT_EQ(Must(Ask("pipeline_name: 'p'")).version(), 5);
  const v1::ListPipelinesResponse list = Must(List());
  ASSERT_EQ(list.pipelines_size(), 2);
  EXPECT_EQ(list.pipelines(0).active_version(), 1);
  EXPECT_EQ(list.pipelines(1).active_version(), 5);

  ASSERT_OK(Delete("pipeline_name: 'p' all_versions: true"));
  backend_.pipelines.Review(store());
  EXPECT_EQ(Must(Ask("pipeline_name: 'p'")).version(), 1);
}

TEST_F(PublishService, ADefinitionFromANewerServerIsRefusedAndNotHalfUnderstood) {
  const uint64_t id = LoadMap("items", KeyRange(0, 2), ones_);
  const std::string field_900 = "\xa0\x38\x01";
  const auto definition = std::make_shared<PipelineDefinition>(
      FromText<v1::Pipeline>(kRowsOfIds).SerializeAsString() + field_900);
  const NewVersion request{"p", {0, 1, definition, {{"items", "", id}}}, true};
  ASSERT_OK(store().Change(
      {}, [&](CatalogContents& catalog) { return AddVersion(request, catalog).status(); }));
  EXPECT_THAT(Ask("pipeline_name: 'p'"), Fails(Code::kFailedPrecondition, "newer server"));
  EXPECT_OK(Delete("pipeline_name: 'p' all_versions: true"));
}

}  // namespace
}  // namespace tensorops::server
