// What must hold of any device. tests/core/ops runs the golden vectors on each too.

#include <sys/mman.h>

#include <numeric>
#include <thread>

#include "core/calibration/startup.h"
#include "core/calibration/trials.h"
#include "core/runtime/thread_pool.h"
#include "tests/cuda/devices.h"
#include "tests/cuda/emulated_grid.h"
#include "tests/cuda/trees.h"

namespace tensorops::offload {
namespace {

using Kind = Workload::Kind;

class DeviceTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "Emulated") {
      device_ = std::make_shared<EmulatedDevice>();
    } else if (RealGpu().ok()) {
      device_ = *RealGpu();
    } else {
      GTEST_SKIP() << RealGpu().status().message();
    }
    stream_ = Must(device_->NewStream());
  }

  // Each operand has an allocation of exactly its size, so that a sanitizer sees an overrun, which
  // an arena would hide.
  char* Allocate(size_t size, Memory memory = Memory::kDevice) {
    return allocations_.emplace_back(Must(device_->Allocate(memory, size))).get();
  }

  template <typename T = char>
  const T* Upload(std::string_view bytes) {
    char* const pinned = Allocate(bytes.size(), Memory::kPinned);
    char* const copy = Allocate(bytes.size());
    std::ranges::copy(bytes, pinned);
    EXPECT_OK(stream_->Copy(copy, pinned, bytes.size()));
    return reinterpret_cast<const T*>(copy);
  }

  void ExpectOutput(const cuda::Launch& launch, const char* output, std::string_view expected) {
    char* const pinned = Allocate(expected.size(), Memory::kPinned);
    EXPECT_OK(stream_->Run(launch));
    EXPECT_OK(stream_->Copy(pinned, output, expected.size()));
    while (!Must(stream_->IsIdle())) std::this_thread::yield();
    EXPECT_TRUE(std::string_view(pinned, expected.size()) == expected);
    allocations_.clear();
  }

  template <typename T>
  void ExpectSearchesStayInBounds() {
    // The last two lie on each side of what shared memory holds.
    for (const size_t boundaries : {0, 1, 15, 16, 8191, 8192}) {
      for (const auto& [rows, columns] :
           {std::pair{1, 1}, {1027, 1}, {8197, 1}, {1, 3}, {999, 7}}) {
        const Trial trial = AwkwardSearch(DTypeOf<T>(), rows, columns, boundaries);
        SCOPED_TRACE(fmt::format("{}, {} rows", trial.name, rows));
        const Tensor expected = Must(trial.Run({}));
        const Trees trees(trial.boundaries);
        char* const output = Allocate(expected.bytes().size());
        ExpectOutput(
            cuda::BucketizeLaunch<T>{trees.At(Upload(trees.bytes())),
                                     Upload<T>(trial.input.bytes()),
                                     reinterpret_cast<int32_t*>(output), expected.size(), 0},
            output, expected.bytes());
      }
    }
  }

  std::shared_ptr<Device> device_;
  std::vector<std::shared_ptr<char>> allocations_;
  std::unique_ptr<Stream> stream_;
};

INSTANTIATE_TEST_SUITE_P(, DeviceTest, testing::Values("Emulated", "Gpu"),
                         [](const auto& test) { return test.param; });

TEST_P(DeviceTest, SearchesStayInBounds) {
  ExpectSearchesStayInBounds<float>();
  ExpectSearchesStayInBounds<double>();
  ExpectSearchesStayInBounds<int32_t>();
  ExpectSearchesStayInBounds<int64_t>();
}

TEST_P(DeviceTest, GathersStayInBounds) {
  for (const size_t row_bytes : {1, 2, 3, 4, 6, 8, 12, 16, 24, 48, 4099}) {
    for (const size_t bytes : {1, 100, 70'001}) {
      const Tensor table = TypicalTrial({Kind::kGather, row_bytes, bytes}).input;
      const auto rows = static_cast<size_t>(table.shape()[0]);
      SCOPED_TRACE(fmt::format("{} rows of {} bytes", rows, row_bytes));
      std::vector<uint32_t> order(rows);
      std::iota(order.rbegin(), order.rend(), 0);
      std::string expected;
      for (const uint32_t row : order) expected += table.Rows(row, 1).bytes();
      // A range that starts within a row, where there is room for that.
      const size_t first = expected.size() > 32 ? 32 : 0;
      const size_t size = expected.size() - first;
      char* const output = Allocate(size);
      ExpectOutput(cuda::GatherLaunch{Upload(table.bytes()), Upload<uint32_t>(Vec(order).bytes()),
                                      rows, row_bytes, output, first, size},
                   output, expected.substr(first));
    }
  }
}

TEST_P(DeviceTest, PassesTheStartUpCheck) {
  EXPECT_OK(CheckKernels(*OffloadTo(device_, 4 * kMiB), nullptr));
}

TEST_P(DeviceTest, TakesInputsAroundEachChunkBoundaryAndRowsWiderThanAChunk) {
  const auto offload = OffloadTo(device_, kMiB);
  const size_t chunk = offload->most_chunk_bytes();
  std::vector<Trial> trials = {TypicalTrial({Kind::kGather, 2 * chunk + 1, 20 * chunk})};
  for (const size_t chunks : {1, 2, 4, 5, 9, 16, 33}) {
    for (const size_t bytes : {chunks * chunk - 8, chunks * chunk, chunks * chunk + 8}) {
      trials.push_back(AwkwardSearch(DType::kFloat, bytes / 4, 1, 30));
      trials.push_back(AwkwardSearch(DType::kInt64, bytes / 8 / 3, 3, 30));
      trials.push_back(TypicalTrial({Kind::kGather, 8, bytes}));
    }
  }
  ThreadPool few("few", 3);
  ThreadPool many("many", kStreamsPerCall);
  for (const Trial& trial : trials) {
    const Tensor expected = Must(trial.Run({}));
    for (ThreadPool* const pool : {static_cast<ThreadPool*>(nullptr), &few, &many}) {
      EXPECT_EQ(Must(trial.RunOn(*offload, pool)), expected) << trial.name;
    }
  }
}

TEST_P(DeviceTest, ServesManyThreadsAtOnce) {
  constexpr size_t kThreads = 6;
  constexpr size_t kCallsEach = 10;
  const auto offload = OffloadTo(device_, 2 * kMiB, kThreads / 2);
  ThreadPool pool("test", kThreads);
  pool.ParallelFor(kThreads, [&](size_t thread) {
    const Trial trial = thread % 2 == 0 ? AwkwardSearch(DType::kDouble, 5000 + thread, 3, 200)
                                        : TypicalTrial({Kind::kGather, 20 + thread, 150'000});
    const Tensor expected = Must(trial.Run({}));
    for (size_t i = 0; i < kCallsEach; ++i) {
      EXPECT_EQ(Must(trial.Run(ContextOn(*offload, &pool))), expected);
    }
  });
  const Counts counts = offload->counts();
  EXPECT_GT(counts.device_calls, 0);
  EXPECT_EQ(counts.device_calls + counts.fallbacks, kThreads * kCallsEach);
  EXPECT_TRUE(offload->usable());
}

// Address space, of which only the pages that are touched take memory.
template <typename T>
std::shared_ptr<T[]> Sparse(size_t count) {
  void* const data = mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  return {static_cast<T*>(data), [count](T* freed) { munmap(freed, count * sizeof(T)); }};
}

constexpr size_t kPast32Bits = (size_t{1} << 32) + 5;

TEST(EmulatedGrid, SearchesIndexPast32Bits) {
  const auto values = Sparse<float>(kPast32Bits);
  const auto buckets = Sparse<int32_t>(kPast32Bits);
  values[kPast32Bits - 1] = 2.5;
  const Trees trees({{9}, {9}, {1, 2, 3}});
  static_assert((kPast32Bits - 1) % 3 == 2);
  const cuda::BucketizeKernel<float, true, true> kernel = {
      {trees.At(trees.bytes().data()), values.get(), buckets.get(), kPast32Bits, 0}};
  cuda::EmulateBlock(kernel, kernel.tiles() - 1, kernel.tiles());
  EXPECT_EQ(buckets[kPast32Bits - 1], 2);
}

TEST(EmulatedGrid, GathersIndexPast32Bits) {
  constexpr size_t kRowBytes = 7;
  constexpr size_t kRows = kPast32Bits / kRowBytes + 2;
  constexpr size_t kLastRow = (kRows - 1) * kRowBytes;
  const auto table = Sparse<char>(kRows * kRowBytes);
  const auto order = Sparse<uint32_t>(kRows);
  std::ranges::copy(std::string_view("a table"), &table[kLastRow]);
  order[kRows - 1] = kRows - 1;
  constexpr size_t kFirst = kLastRow / cuda::kPacketBytes * cuda::kPacketBytes;
  alignas(cuda::kPacketBytes) char output[kLastRow + kRowBytes - kFirst];
  const cuda::GatherKernel<uint8_t> kernel = {
      {table.get(), order.get(), kRows, kRowBytes, output, kFirst, sizeof output}};
  cuda::EmulateBlock(kernel, 0, 1);
  EXPECT_EQ(std::string_view(&output[kLastRow - kFirst], kRowBytes), "a table");
}

}  // namespace
}  // namespace tensorops::offload
