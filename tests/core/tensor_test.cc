#include "tensorops/tensor.h"

#include "core/base/memory.h"
#include "core/tensor/builder.h"
#include "tests/support/matchers.h"

namespace tensorops {
namespace {

using ::testing::ElementsAre;

TEST(Tensor, ViewsShareElementsAndOutliveTheirSource) {
  Tensor view;
  const int32_t* source_data = nullptr;
  {
    const Tensor source = Shaped<int32_t>({3, 2}, {1, 2, 3, 4, 5, 6});
    source_data = source.values<int32_t>().data();
    view = source.Rows(1, 2);
  }
  EXPECT_EQ(view.shape(), Shape({2, 2}));
  EXPECT_THAT(view.values<int32_t>(), ElementsAre(3, 4, 5, 6));
  EXPECT_EQ(view.values<int32_t>().data(), source_data + 2);
}

TEST(Tensor, StringsAreCopiedAndKeepTheirNuls) {
  std::string text("a\0b", 3);
  const Tensor tensor = Tensor::Vector<std::string_view>({text, ""});
  text[0] = 'z';
  EXPECT_THAT(tensor.values<std::string_view>(), ElementsAre(std::string("a\0b", 3), ""));
}

TEST(Tensor, EqualityIsOfDTypeShapeAndBytes) {
  EXPECT_EQ(Tensor::Scalar(NAN), Tensor::Scalar(NAN));
  EXPECT_NE(Tensor::Scalar(0.0F), Tensor::Scalar(-0.0F));
  EXPECT_NE(Tensor::Scalar<int32_t>(7), Tensor::Scalar<uint32_t>(7));
  EXPECT_NE(Tensor::Scalar(7), Tensor::Vector({7}));
}

TEST(Tensor, FromBytesCopiesWhatIsMisaligned) {
  const auto bytes = std::make_shared<std::string>(std::string("-\1\0\0\0\2\0\0\0", 9));
  const Tensor tensor =
      Must(Tensor::FromBytes(DType::kInt32, {2}, std::string_view(*bytes).substr(1), bytes));
  EXPECT_EQ(reinterpret_cast<uintptr_t>(tensor.bytes().data()) % 4, 0);
  EXPECT_THAT(tensor.values<int32_t>(), ElementsAre(1, 2));
}

TEST(Tensor, RefusesBytesAndShapesThatDisagree) {
  EXPECT_THAT(Tensor::FromBytes(DType::kInt32, {2}, "12345"), IsInvalid("got 5 bytes"));
  EXPECT_THAT(Tensor::FromBytes(DType::kBool, {2}, "\1\2"), IsInvalid("element 1 is the byte 2"));
  EXPECT_THAT(Tensor::Vector({1, 2}).Reshape({3}), IsInvalid("needs 3 elements"));
}

TEST(Shape, CountsWithoutOverflow) {
  constexpr int64_t kHuge = int64_t{1} << 32;
  EXPECT_EQ(Must(CountElements({})), 1);
  EXPECT_EQ(Must(CountElements({kHuge, 0})), 0);
  EXPECT_THAT(CountElements({kHuge, kHuge}), IsInvalid("multiply past"));
  EXPECT_THAT(CountElements({0, kHuge, kHuge}), IsInvalid("multiply past"));
  EXPECT_THAT(CountElements({-1}), IsInvalid("size -1"));
  EXPECT_THAT(CountElements(Shape(255, 1)), IsInvalid("255 axes"));
}

TEST(TensorBuilder, ChargesBeforeItAllocates) {
  Budget budget(100);
  EXPECT_OK(TensorBuilder::Create("a", DType::kFloat, {20}, budget));
  EXPECT_THAT(TensorBuilder::Create("b", DType::kFloat, {6}, budget),
              Fails(Reason::kTooLarge, "b needs 24 bytes, but 20 are left"));
  EXPECT_THAT(TensorBuilder::Create("c", DType::kComplex128, {int64_t{1} << 62}, budget),
              Fails(Reason::kTooLarge, "c needs"));
  EXPECT_OK(TensorBuilder::Create("d", DType::kFloat, {5}, budget));
}

TEST(Buffers, ALargeOneIsReusedWithoutBeingFaultedInAgain) {
  *AllocateBuffer(3 * kMiB) = 'x';
  EXPECT_EQ(*AllocateBuffer(3 * kMiB - 100), 'x');
  ReleaseCachedBuffers();
  EXPECT_EQ(*AllocateBuffer(3 * kMiB), 0);
}

TEST(Buffers, OneThatIsLargerThanTheCacheIsKeptAlone) {
  *AllocateBuffer(3 * kMiB) = 'x';
  *AllocateBuffer(2 * kBufferCacheBytes) = 'y';
  EXPECT_EQ(*AllocateBuffer(2 * kBufferCacheBytes), 'y');
  EXPECT_EQ(*AllocateBuffer(3 * kMiB), 0);
  EXPECT_EQ(*AllocateBuffer(2 * kBufferCacheBytes), 0);
  ReleaseCachedBuffers();
}

TEST(Quoted, KeepsCallersTextShortAndPrintable) {
  EXPECT_EQ(Quoted("a\n\"\x1b\xff"), R"("a\n\"\x1b\xff")");
  EXPECT_EQ(Quoted(std::string(1000, 'k')), "\"" + std::string(128, 'k') + "\"... (1000 bytes)");
}

}  // namespace
}  // namespace tensorops
