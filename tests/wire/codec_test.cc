#include <google/protobuf/text_format.h>

#include <random>

#include "core/tensor/builder.h"
#include "tensorops/v1/ops.pb.h"
#include "tensorops/v1/pipeline.pb.h"
#include "tests/support/matchers.h"
#include "wire/message_writer.h"
#include "wire/tensor_decoder.h"

namespace tensorops::wire {
namespace {

absl::StatusOr<Tensor> Decode(const std::string& text, ShortLists short_lists = ShortLists::kPad) {
  const auto message = std::make_shared<v1::Tensor>();
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, message.get())) << text;
  return TensorDecoder(message, short_lists, Budget(1000)).Decode("x", *message);
}

std::string Dims(int64_t size) {
  return fmt::format(" tensor_shape {{ dim {{ size: {} }} }} ", size);
}

Tensor RandomTensor(DType dtype, int64_t rows, std::mt19937& random) {
  std::string bytes(static_cast<size_t>(rows) * 3 * ElementBytes(dtype), 0);
  for (char& byte : bytes) byte = static_cast<char>(random() % (dtype == DType::kBool ? 2 : 256));
  if (dtype != DType::kString) return Must(Tensor::FromBytes(dtype, {rows, 3}, bytes));
  std::vector<std::string_view> strings(static_cast<size_t>(rows) * 3);
  for (auto& text : strings) text = std::string_view(bytes).substr(random() % 9, random() % 200);
  return Shaped({rows, 3}, strings);
}

TEST(Codec, EveryDTypeSurvivesEachEncodingAndProtobufsOwnParser) {
  std::mt19937 random(1);
  int dtypes = 0;
  for (int number = -1; number < 40; ++number) {
    const std::optional<DType> dtype = DTypeFromNumber(number);
    if (!dtype) continue;
    ++dtypes;
    EXPECT_EQ(DTypeName(*dtype), v1::DataType_Name(number));
    for (const Encoding encoding : {Encoding::kPacked, Encoding::kAllPacked, Encoding::kTyped}) {
      for (const int64_t rows : {0, 1, 2000}) {
        const Tensor tensor = RandomTensor(*dtype, rows, random);
        MessageWriter writer;
        Budget budget;
        ASSERT_OK(writer.AddTensor(1, tensor, encoding, budget));
        const size_t size = writer.size();
        const auto parsed = std::make_shared<v1::BucketizeResponse>();
        ASSERT_TRUE(parsed->ParseFromString(std::move(writer).Flatten()));
        EXPECT_EQ(parsed->ByteSizeLong(), size);
        EXPECT_EQ(parsed->output().tensor_content().empty(),
                  encoding == Encoding::kTyped || rows == 0 ||
                      (dtype == DType::kString && encoding == Encoding::kPacked));
        EXPECT_EQ(Must(TensorDecoder(parsed, ShortLists::kRefuse).Decode("x", parsed->output())),
                  tensor);
      }
    }
  }
  EXPECT_EQ(dtypes, 16);
}

TEST(Codec, ALargeTensorIsSentFromWhereItLies) {
  const Tensor tensor = Vec(std::vector<float>(10'000));
  MessageWriter inner;
  inner.AddTensor(1, tensor);
  MessageWriter outer;
  outer.AddMessage(2, std::move(inner));
  EXPECT_EQ(std::move(outer).Finish().back().bytes.data(), tensor.bytes().data());
}

TEST(Codec, StringsInOneRunAreSentFromWhereTheyLie) {
  const std::string text(100, 'x');
  const Tensor tensor = Vec(std::vector<std::string_view>(100, text));
  MessageWriter writer;
  writer.AddTensor(1, tensor);
  const MessageWriter::Piece last = std::move(writer).Finish().back();
  EXPECT_EQ(last.bytes.data(), tensor.values<std::string_view>()[0].data());
  EXPECT_EQ(last.bytes.size(), 10'000);
}

TEST(Codec, PackedStringsAreTheirLengthsAndThenTheirText) {
  EXPECT_EQ(Must(Decode("dtype: DT_STRING tensor_content: '\\002\\000\\001abc'" + Dims(3))),
            Tensor::Vector<std::string_view>({"ab", "", "c"}));
}

TEST(Codec, TheElementsOfAnEntryAreAlignedInItsMessage) {
  using Response = v1::RunPipelineResponse;
  std::mt19937 random(2);
  for (const DType dtype : {DType::kInt8, DType::kHalf, DType::kFloat, DType::kComplex128}) {
    for (size_t letters = 0; letters < 16; ++letters) {
      const std::string name(letters, 'n');
      const Tensor tensor = RandomTensor(dtype, 300, random);
      MessageWriter writer;
      Budget budget;
      writer.AddNumberEntry(Response::kMapIdsFieldNumber, name, UINT64_MAX);
      ASSERT_OK(writer.AddTensorEntry(Response::kOutputsFieldNumber, name, tensor,
                                      Encoding::kPacked, budget));
      const std::string bytes = std::move(writer).Flatten();
      EXPECT_EQ(bytes.find(tensor.bytes()) % std::min<size_t>(ElementBytes(dtype), 8), 0);
      const auto parsed = std::make_shared<Response>();
      ASSERT_TRUE(parsed->ParseFromString(bytes));
      EXPECT_EQ(parsed->map_ids().at(name), UINT64_MAX);
      TensorDecoder decoder(parsed, ShortLists::kRefuse);
      EXPECT_EQ(Must(decoder.Decode("x", parsed->outputs().at(name))), tensor);
    }
  }
}

TEST(Codec, TheEncodedSizeIsChargedBeforeItIsWritten) {
  MessageWriter writer;
  Budget budget(500);
  // Each negative element takes ten bytes as a varint.
  EXPECT_THAT(writer.AddTensor(1, Vec(std::vector<int8_t>(100, -1)), Encoding::kTyped, budget),
              Fails(Reason::kTooLarge, "the reply needs"));
  EXPECT_EQ(writer.size(), 0);
}

TEST(Codec, ShortListsArePaddedOnlyWhereThatIsAllowed) {
  const std::string two_of_three = "dtype: DT_INT32 int_val: [1, 2]" + Dims(3);
  EXPECT_EQ(Must(Decode(two_of_three)), Tensor::Vector({1, 2, 2}));
  EXPECT_EQ(Must(Decode("dtype: DT_DOUBLE" + Dims(2))), Tensor::Vector({0., 0.}));
  EXPECT_EQ(Must(Decode("dtype: DT_STRING string_val: 'a'" + Dims(2))),
            Tensor::Vector<std::string_view>({"a", "a"}));
  EXPECT_THAT(Decode(two_of_three, ShortLists::kRefuse),
              IsInvalid("x.int_val has 2 elements, but shape [3] needs 3"));
  EXPECT_THAT(Decode("dtype: DT_INT64", ShortLists::kRefuse), IsInvalid("has 0 elements"));
  EXPECT_THAT(Decode("dtype: DT_STRING string_val: '" + std::string(100, 'a') + "'" + Dims(20)),
              Fails(Reason::kTooLarge, "x needs 2000 bytes"));
}

TEST(Codec, RefusesWhatTensorFlowWouldMisread) {
  const std::pair<std::string, std::string> cases[] = {
      {"", "x.dtype is missing"},
      {"dtype: 20", "x.dtype is 20"},
      {"dtype: DT_INT32 int_val: [1, 2]", "has 2 elements, but shape [] needs 1"},
      {"dtype: DT_INT64 int_val: 1", "values in int_val, but DT_INT64 needs them in int64_val"},
      {"dtype: DT_UINT8 int_val: 300", "element 0 is 300, but DT_UINT8 needs 0 to 255"},
      {"dtype: DT_INT8 int_val: -129", "needs -128 to 127"},
      {"dtype: DT_HALF half_val: 65536", "needs 0 to 65535"},
      {"dtype: DT_BOOL tensor_content: '\\002'", "x.tensor_content: element 0 is the byte 2"},
      {"dtype: DT_FLOAT tensor_content: 'abc'", "got 3 bytes"},
      {"dtype: DT_FLOAT tensor_content: 'abcd' float_val: 1", "both tensor_content and float_val"},
      {"dtype: DT_STRING tensor_content: 'abcd'", "needs 1 lengths as varints"},
      {"dtype: DT_STRING tensor_content: '\\002abc'", "got 4 bytes"},
      {"dtype: DT_STRING tensor_content: '\\200'", "got 1 bytes"},
      {"dtype: DT_STRING tensor_content: '\\000'" + Dims(1'000'000), "needs 1000000 lengths"},
      {"dtype: DT_STRING tensor_content: '\\000' string_val: ''", "both tensor_content and"},
      {"dtype: DT_COMPLEX64 scomplex_val: 1", "pairs"},
      {"dtype: DT_FLOAT tensor_shape { unknown_rank: true }", "x.tensor_shape: unknown_rank"},
      {"dtype: DT_FLOAT" + Dims(-1), "x.tensor_shape: shape [-1]"},
  };
  for (const auto& [text, error] : cases) EXPECT_THAT(Decode(text), IsInvalid(error)) << text;
}

}  // namespace
}  // namespace tensorops::wire
