// Ops that the library has never seen.

#include "client/cpp/ops.h"

#include <google/protobuf/descriptor.pb.h>
#include <google/protobuf/dynamic_message.h>
#include <google/protobuf/text_format.h>

#include "tensorops/v1/pipeline.pb.h"
#include "tests/client/fake_server.h"
#include "tests/support/matchers.h"

namespace tensorops::client_internal {
namespace {

namespace protobuf = google::protobuf;

constexpr char kProbeFile[] = R"(
  name: "probe.proto" package: "probe" syntax: "proto3" dependency: "tensorops/v1/tensor.proto"
  enum_type { name: "OutputMode" value { name: "OUTPUT_MODE_UNSPECIFIED" number: 0 }
                                 value { name: "OUTPUT_MODE_ONE_HOT" number: 4 } }
  message_type { name: "Inner" field { name: "old" number: 1 type: TYPE_INT32 }
                               field { name: "newer" number: 101 type: TYPE_BOOL } }
  message_type {
    name: "Request"
    field { name: "input" number: 1 label: LABEL_REPEATED type_name: ".tensorops.v1.Tensor" }
    field { name: "bins" number: 2 type: TYPE_INT64 }
    field { name: "salt" number: 3 label: LABEL_REPEATED type: TYPE_UINT64 }
    field { name: "flatten" number: 4 type: TYPE_BOOL }
    field { name: "mode" number: 5 type_name: "OutputMode" }
    field { name: "dtype" number: 6 type_name: ".tensorops.v1.DataType" }
    field { name: "options" number: 7 type_name: "Inner" }
    field { name: "weights" number: 100 type_name: ".tensorops.v1.Tensor" } }
  message_type { name: "Response" field { name: "output" number: 1 type_name: ".tensorops.v1.Tensor" } }
  message_type { name: "Step" oneof_decl { name: "op" }
                 field { name: "probe" number: 10 type_name: "Request" oneof_index: 0 } }
  service { name: "Ops" method { name: "Probe" input_type: "Request" output_type: "Response" } })";

const protobuf::FileDescriptor& ProbeFile() {
  static const auto* const pool = [] {
    protobuf::FileDescriptorProto file;
    EXPECT_TRUE(protobuf::TextFormat::ParseFromString(kProbeFile, &file));
    auto* const made = new protobuf::DescriptorPool(v1::Tensor::descriptor()->file()->pool());
    EXPECT_NE(made->BuildFile(file), nullptr);
    return made;
  }();
  return *pool->FindFileByName("probe.proto");
}

const OpSchema& Probe() {
  static const std::vector<OpSchema> ops = OpsOf(*ProbeFile().FindMessageTypeByName("Step"));
  return ops.at(0);
}

std::string RequestText(const ByName<OpArgument>& arguments) {
  protobuf::DynamicMessageFactory factory;
  const std::unique_ptr<protobuf::Message> request(
      factory.GetPrototype(ProbeFile().FindMessageTypeByName("Request"))->New());
  EXPECT_TRUE(request->ParseFromString(Must(Probe().Encode(arguments)).message.Flatten()));
  protobuf::TextFormat::Printer printer;
  printer.SetSingleLineMode(true);
  std::string text;
  EXPECT_TRUE(printer.PrintToString(*request, &text));
  return text;
}

Route RouteTo(const FakeServer& server) {
  return {Connect({.addresses = {server.address()}}), nullptr, absl::Seconds(60)};
}

absl::StatusOr<OpResult> RunProbe(const FakeServer& server, const ByName<OpArgument>& arguments) {
  return Probe().Decode(RunCall(RouteTo(server), Must(Probe().Encode(arguments)))->Wait());
}

absl::Status GiveSeven(FakeCall& call) {
  call.Read();
  wire::MessageWriter response;
  response.AddTensor(1, Tensor::Scalar(7));
  call.Write(std::move(response).Flatten());
  return absl::OkStatus();
}

TEST(Ops, ANewOneNeedsOnlyItsDescriptors) {
  EXPECT_EQ(Probe().path, "/probe.Ops/Probe");
  EXPECT_EQ(RequestText({{"input", std::vector{Tensor::Scalar(true), Tensor::Scalar<int8_t>(65)}},
                         {"bins", 1000},
                         {"salt", Vec<uint64_t>({UINT64_MAX, 2})},
                         {"flatten", true},
                         {"mode", "one_hot"},
                         {"dtype", DType::kHalf},
                         {"options.old", -3},
                         {"options.newer", true}}),
            R"(input { dtype: DT_BOOL tensor_shape { } tensor_content: "\001" } )"
            R"(input { dtype: DT_INT8 tensor_shape { } tensor_content: "A" } )"
            "bins: 1000 salt: 18446744073709551615 salt: 2 flatten: true mode: OUTPUT_MODE_ONE_HOT "
            "dtype: DT_HALF options { old: -3 newer: true } ");
  const FakeServer server(GiveSeven);
  EXPECT_EQ(Must(RunProbe(server, {{"bins", 1}})).tensors.at("output"), Tensor::Scalar(7));
}

TEST(Ops, NameTheMistake) {
  const auto encode = [](const char* field, const OpArgument& value) {
    return Probe().Encode({{field, value}}).status();
  };
  EXPECT_THAT(encode("bin", 1), IsInvalid("no field \"bin\"; it has input, bins, salt"));
  EXPECT_THAT(encode("salt", -1), IsInvalid("salt: element 0 is -1, which DT_UINT64 cannot hold"));
  EXPECT_THAT(encode("bins", Vec<int64_t>({1, 2})), IsInvalid("needs to be a scalar"));
  EXPECT_THAT(encode("mode", "unspecified"), IsInvalid("mode: it needs to be one of one_hot"));
  EXPECT_THAT(encode("input", Tensor()), IsInvalid("vector of tensors"));
  EXPECT_THAT(encode("dtype", "float"), IsInvalid("needs a DType"));
  EXPECT_THAT(Must(Client::Create()).async().RunOp("absent", {}).Get(),
              IsInvalid("no op \"absent\"; there are bucketize, "));
}

// This fails for a new op with no RPC, or with a kind of field that OpArgument cannot give.
TEST(Ops, CoverEveryStepAndEveryField) {
  const protobuf::OneofDescriptor& steps = *v1::Step::descriptor()->FindOneofByName("op");
  for (int i = 0; i < steps.field_count(); ++i) {
    if (steps.field(i)->number() == v1::Step::kOnnx) continue;
    const OpSchema& op = *Must(FindOp(std::string(steps.field(i)->name())));
    const protobuf::Descriptor& request = *steps.field(i)->message_type();
    for (int j = 0; j < request.field_count(); ++j) {
      EXPECT_TRUE(std::any_of(op.fields.begin(), op.fields.end(), [&](const OpField& field) {
        return field.path.front() == request.field(j);
      })) << request.field(j)->full_name();
    }
  }
}

}  // namespace
}  // namespace tensorops::client_internal
