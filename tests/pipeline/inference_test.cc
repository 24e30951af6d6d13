#include "inference/inference.pb.h"
#include "tests/pipeline/services.h"

namespace tensorops::server {
namespace {

using inference::ModelInferRequest;
using inference::ModelInferResponse;

class Inference : public ServicesTest {
 protected:
  // To a model that gives back its one input.
  absl::StatusOr<ModelInferResponse> Echo(const std::string& dtype, const std::string& input,
                                          const std::string& rest = "") {
    EXPECT_OK(
        LoadPipeline("echo.txtpb", "inputs { key: 'x' value { shape: -1 dtype: DT_" + dtype +
                                       " } } outputs { key: 'y' value { reference: 'x' } }"
                                       "outputs { key: 'z' value { reference: 'x[...,0]' } }"));
    return Send<ModelInferResponse>(
        "ModelInfer", FromText<ModelInferRequest>("model_name: 'echo' inputs { name: 'x' " + input +
                                                  " } " + rest));
  }

  // The outputs, as "name TYPE[shape]".
  absl::StatusOr<std::vector<std::string>> Outputs(const std::string& model) {
    ASSIGN_OR_RETURN(
        const auto metadata,
        Send<inference::ModelMetadataResponse>(
            "ModelMetadata", FromText<inference::ModelMetadataRequest>("name: '" + model + "'")));
    std::vector<std::string> outputs;
    for (const auto& output : metadata.outputs()) {
      outputs.push_back(output.name() + " " + output.datatype() +
                        ShapeText({output.shape().begin(), output.shape().end()}));
    }
    return outputs;
  }

  bool IsReady(const std::string& request) {
    return Must(Send<inference::ModelReadyResponse>(
                    "ModelReady", FromText<inference::ModelReadyRequest>(request)))
        .ready();
  }
};

TEST_F(Inference, TypedAndRawContentsGiveTheSameRawOutput) {
  struct Case {
    std::string dtype, datatype, contents, raw;
  };
  const auto bytes = [](auto... values) {
    return std::string(Tensor::Vector({values...}).bytes());
  };
  for (const Case& one : std::vector<Case>{
           {"BOOL", "BOOL", "bool_contents: [true, false]", bytes(true, false)},
           {"INT8", "INT8", "int_contents: [-128, 127]", bytes(int8_t{-128}, int8_t{127})},
           {"INT16", "INT16", "int_contents: [-1, 300]", bytes(int16_t{-1}, int16_t{300})},
           {"INT32", "INT32", "int_contents: [-1, 2]", bytes(-1, 2)},
           {"INT64", "INT64", "int64_contents: [-1, 2]", bytes(int64_t{-1}, int64_t{2})},
           {"UINT8", "UINT8", "uint_contents: [0, 255]", bytes(uint8_t{0}, uint8_t{255})},
           {"UINT16", "UINT16", "uint_contents: [0, 300]", bytes(uint16_t{0}, uint16_t{300})},
           {"UINT32", "UINT32", "uint_contents: [1, 2]", bytes(1u, 2u)},
           {"UINT64", "UINT64", "uint64_contents: [1, 2]", bytes(uint64_t{1}, uint64_t{2})},
           {"FLOAT", "FP32", "fp32_contents: [0.5, 2]", bytes(0.5f, 2.0f)},
           {"DOUBLE", "FP64", "fp64_contents: [0.5, 2]", bytes(0.5, 2.0)},
           {"HALF", "FP16", "", "abcd"},
           {"BFLOAT16", "BF16", "", "abcd"},
           {"STRING", "BYTES", "bytes_contents: ['a\\000', '']",
            std::string("\2\0\0\0a\0\0\0\0\0", 10)}}) {
    SCOPED_TRACE(one.dtype);
    const std::string input = "shape: 2 datatype: '" + one.datatype + "' ";
    ModelInferRequest raw;
    raw.add_raw_input_contents(one.raw);
    std::string raw_text;
    EXPECT_TRUE(google::protobuf::TextFormat::PrintToString(raw, &raw_text));
    const ModelInferResponse response = Must(Echo(one.dtype, input, raw_text + "id: 'r1'"));
    EXPECT_EQ(response.id(), "r1");
    EXPECT_EQ(response.outputs(0).datatype(), one.datatype);
    EXPECT_EQ(response.raw_output_contents(0), one.raw);
    const auto typed = Echo(one.dtype, input + "contents { " + one.contents + " }");
    if (one.contents.empty()) {
      EXPECT_THAT(typed, IsInvalid("need raw_input_contents"));
    } else {
      EXPECT_EQ(Must(typed).raw_output_contents(0), one.raw);
    }
  }
}

TEST_F(Inference, OutputsComeAsAskedFor) {
  const std::string input = "shape: 2 datatype: 'UINT8' contents { uint_contents: [65, 66] }";
  const ModelInferResponse response =
      Must(Echo("UINT8", input, "outputs { name: 'z' } outputs { name: 'y' }"));
  EXPECT_EQ(response.outputs(0).name(), "z");
  EXPECT_THAT(response.raw_output_contents(), testing::ElementsAre("A", "AB"));
  EXPECT_THAT(Echo("UINT8", input, "outputs { name: 'w' }"), IsInvalid("no output \"w\""));
  EXPECT_THAT(Echo("UINT8", input, "outputs { name: 'y' } outputs { name: 'y' }"),
              IsInvalid("twice"));
  EXPECT_THAT(
      Echo("UINT8", input, "outputs { name: 'y' parameters { key: 'classification' value {} } }"),
      Fails(Code::kUnimplemented, "classification"));
  EXPECT_THAT(Echo("UINT8", input, "model_version: '2'"), Fails(Code::kNotFound, "no version 2"));
  EXPECT_THAT(Echo("UINT8", input, "inputs { name: 'x' " + input + " }"), IsInvalid("given twice"));
}

TEST_F(Inference, MalformedTensorsAreRefusedByName) {
  const auto echo = [&](const std::string& input, const std::string& rest = "") {
    return Echo("UINT8", input, rest);
  };
  EXPECT_THAT(echo("datatype: 'float'"), IsInvalid("input \"x\": datatype is \"float\""));
  EXPECT_THAT(echo("datatype: 'UINT8' shape: -1"), IsInvalid("input \"x\""));
  EXPECT_THAT(echo("datatype: 'UINT8' shape: 1000000000000"), IsInvalid("has 0 elements"));
  EXPECT_THAT(echo("datatype: 'UINT8' shape: 1 contents { uint_contents: 256 }"),
              IsInvalid("has 256"));
  EXPECT_THAT(echo("datatype: 'UINT8' shape: 1 contents { int_contents: 1 }"),
              IsInvalid("in uint_contents"));
  EXPECT_THAT(echo("datatype: 'INT32' shape: 1 contents { int_contents: 1 }"),
              IsInvalid("declares DT_UINT8"));
  EXPECT_THAT(echo("datatype: 'UINT8' shape: 1", "raw_input_contents: 'ab'"),
              IsInvalid("input \"x\""));
  EXPECT_THAT(echo("datatype: 'UINT8' shape: 1", "raw_input_contents: ['a', 'b']"),
              IsInvalid("one for each"));
  EXPECT_THAT(
      echo("datatype: 'UINT8' shape: 1 contents { uint_contents: 1 }", "raw_input_contents: 'a'"),
      IsInvalid("both contents and"));
  for (const std::string shape : {"1", "1000000000000"}) {
    EXPECT_THAT(echo("datatype: 'BYTES' shape: " + shape, "raw_input_contents: 'abcde'"),
                IsInvalid("four-byte length"));
  }
}

TEST_F(Inference, MetadataIsInferredThroughStepsAndMaps) {
  ASSERT_OK(LoadPipeline("rank.txtpb", R"(
      inputs { key: 'x' value { dtype: DT_FLOAT shape: [-1, 3] } }
      inputs { key: 'splits' value { dtype: DT_INT32 shape: 5 } }
      steps { name: 'bin' bucketize {} bind { key: 'input' value: 'x' } }
      steps { name: 'rows' batch_lookup { map_name: 'm' } bind { key: 'keys' value: 'bin.output' } }
      steps { name: 'sum' batch_lookup { map_name: 'm' combiner: COMBINER_SUM }
              bind { key: 'keys' value: 'bin.output' } }
      steps { name: 'ragged' batch_lookup { map_name: 'm' combiner: COMBINER_SUM }
              bind { key: 'keys' value: 'bin.output[...,0]' } bind { key: 'row_splits' value: 'splits' } }
      steps { name: 'mix' stateless_shuffle { seed: [1, 2] return_permutation: true }
              bind { key: 'value' value: 'ragged.values' } }
      outputs { key: 'a' value { reference: 'rows.values' } }
      outputs { key: 'b' value { reference: 'rows.found' } }
      outputs { key: 'c' value { reference: 'sum.values' } }
      outputs { key: 'd' value { reference: 'mix.output' } }
      outputs { key: 'e' value { reference: 'mix.permutation' } }
      outputs { key: 'f' value { reference: 'bin.output' spec { dtype: DT_INT32 shape: [8, 3] } } })"));
  EXPECT_FALSE(IsReady("name: 'rank'"));
  EXPECT_THAT(Outputs("rank"), Fails(Reason::kMapAbsent, "step \"rows\""));
  LoadMap("m", KeyRange(0, 1), Shaped<Half>({1, 2}, {{0}, {0}}));
  EXPECT_THAT(Must(Outputs("rank")),
              testing::ElementsAre("a FP16[-1, 3, 2]", "b BOOL[-1, 3]", "c FP32[-1, 2]",
                                   "d FP32[4, 2]", "e INT64[4]", "f INT32[8, 3]"));
  EXPECT_TRUE(IsReady("name: 'rank' version: '1'"));
  EXPECT_FALSE(IsReady("name: 'rank' version: '2'"));
  EXPECT_FALSE(IsReady("name: 'other'"));
  EXPECT_THAT(Outputs("other"), Fails(Code::kNotFound, "other"));

  ASSERT_OK(LoadPipeline("wrong.txtpb", R"(
      inputs { key: 'k' value { dtype: DT_INT64 shape: -1 } }
      steps { name: 'rows' batch_lookup { map_name: 'm' } bind { key: 'keys' value: 'k' } }
      outputs { key: 'y' value { reference: 'rows.values' spec { dtype: DT_HALF shape: [-1, 9] } } })"));
  EXPECT_FALSE(IsReady("name: 'wrong'"));
  EXPECT_THAT(Outputs("wrong"), IsInvalid("output \"y\": it is DT_HALF [-1, 2]"));

  backend_.phase = Backend::Phase::kDraining;
  EXPECT_FALSE(IsReady("name: 'rank'"));
  EXPECT_FALSE(
      Must(Send<inference::ServerReadyResponse>("ServerReady", inference::ServerReadyRequest()))
          .ready());
  EXPECT_TRUE(
      Must(Send<inference::ServerLiveResponse>("ServerLive", inference::ServerLiveRequest()))
          .live());
}

}  // namespace
}  // namespace tensorops::server
