#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <random>

#include "server/shared_memory/output_area.h"
#include "server/shared_memory/regions.h"
#include "tensorops/v1/pipeline.pb.h"
#include "tests/pipeline/services.h"

namespace tensorops::server {
namespace {

class SharedMemory : public ServicesTest {
 protected:
  static constexpr size_t kSize = 16 * kKiB;

  SharedMemory() : ServicesTest("/tensorops-test") {
    EXPECT_EQ(ftruncate(file_, kSize), 0);
    EXPECT_OK(Own().Register({"r", key_, 0, kSize}));
  }
  ~SharedMemory() override {
    close(file_);
    shm_unlink(key_.c_str());
  }

  Regions::Owned Own() { return Must(regions_.For("unix:", "")); }

  // To a pipeline that gives back its input.
  absl::StatusOr<v1::RunPipelineResponse> EchoShared(const std::string& input, size_t outputs_at) {
    const auto request = FromText<v1::RunPipelineRequest>(
        "pipeline { inputs { key: 'x' value { dtype: DT_INT32 shape: -1 } }"
        "           outputs { key: 'y' value { reference: 'x' } } }"
        "shared { region: 'r' inputs { name: 'x' " +
        input + " } outputs_offset: " + std::to_string(outputs_at) + " }");
    return Send<v1::RunPipelineResponse>("RunPipeline", request);
  }

  const std::string key_ = fmt::format("/tensorops-test-{:x}", std::random_device()());
  const int file_ = shm_open(key_.c_str(), O_RDWR | O_CREAT | O_EXCL, 0600);
  Regions& regions_ = backend_.regions;
};

TEST_F(SharedMemory, IsOnlyForPeersOnThisMachine) {
  for (const char* peer : {"unix:", "ipv4:127.0.0.1:5", "ipv6:[::1]:5", "ipv6:%5B::1%5D:5"}) {
    EXPECT_OK(regions_.For(peer, "").status());
  }
  for (const char* peer : {"", "ipv4:10.127.0.1:5", "ipv6:[::11]:5", "ipv6:%5B1::1%5D:5"}) {
    EXPECT_THAT(regions_.For(peer, "").status(), Fails(Code::kPermissionDenied, "loopback"));
  }
}

TEST_F(SharedMemory, AnIdleRegionIsKeptUntilItsCapacityIsNeededAndOutlastsItsCalls) {
  Config config = backend_.config;
  Regions regions(config);
  Regions::Owned own = Must(regions.For("unix:", ""));
  ASSERT_OK(own.Register({"r", key_, 0, kSize}));
  config.max_shared_regions = 3;
  config.max_shared_bytes = kSize + 200;
  const auto names = [&] {
    std::string joined;
    for (const Region::Description& region : own.List()) joined += region.name;
    return joined;
  };
  const std::shared_ptr<Region> in_use = Must(own.Find("r"));
  in_use->last_use = Region::Clock::now() - 2 * Regions::kEvictableAfter;
  ASSERT_OK(own.Register({"a", key_, 0, 100}));
  Must(own.Find("a"))->last_use = Region::Clock::now() - 3 * Regions::kEvictableAfter;
  ASSERT_OK(own.Register({"b", key_, 0, 100}));
  regions.Sweep();
  EXPECT_EQ(names(), "abr");

  ASSERT_OK(own.Register({"c", key_, 0, 100}));
  EXPECT_EQ(names(), "bcr");
  // Nothing is evicted in vain.
  config.max_shared_bytes = kSize + 199;
  EXPECT_THAT(own.Register({"d", key_, 0, kSize}),
              Fails(Code::kResourceExhausted, "--max-shared-bytes"));
  EXPECT_EQ(names(), "bcr");
  config.max_shared_regions = 4;
  ASSERT_OK(own.Register({"d", key_, 0, 100}));
  EXPECT_EQ(names(), "bcd");

  EXPECT_THAT(own.Find("r").status(), Fails(Reason::kRegionAbsent, "no region \"r\""));
  in_use->bytes().back() = 1;
  EXPECT_OK(in_use->CheckIntact());
}

TEST_F(SharedMemory, AnOutputThatDoesNotFitComesInTheReply) {
  ASSERT_EQ(pwrite(file_, "abcdefgh", 8, 3), 8);
  const std::string input = "dtype: DT_INT32 shape: 2 offset: 3";
  const v1::RunPipelineResponse shared = Must(EchoShared(input, 11));
  ASSERT_EQ(shared.shared_outputs_size(), 1);
  EXPECT_EQ(shared.shared_outputs(0).offset(), 64);
  EXPECT_EQ(std::string_view(Must(Own().Find("r"))->bytes().data() + 64, 8), "abcdefgh");
  for (const size_t outputs_at : {kSize - 7, kSize}) {
    EXPECT_EQ(Must(EchoShared(input, outputs_at)).outputs().at("y").tensor_content(), "abcdefgh");
  }
}

TEST_F(SharedMemory, InputsMustLieBeforeTheOutputs) {
  for (const std::string input : {"shape: 17", "shape: 1 offset: 61", "shape: 4611686018427387904",
                                  "shape: 1 offset: 18446744073709551615"}) {
    EXPECT_THAT(EchoShared("dtype: DT_INT32 " + input, 64), IsInvalid("past outputs_offset"));
  }
  EXPECT_THAT(EchoShared("dtype: DT_INT32 shape: -1", 64), IsInvalid("input \"x\""));
  EXPECT_THAT(EchoShared("dtype: DT_STRING", 64), IsInvalid("cannot be in shared memory"));
  EXPECT_THAT(EchoShared("dtype: DT_INT32 shape: 1", kSize + 1), IsInvalid("outputs_offset"));
}

TEST_F(SharedMemory, ShrinkingFailsTheCallAndNoMore) {
  ASSERT_EQ(ftruncate(file_, 4096), 0);
  EXPECT_THAT(EchoShared("dtype: DT_INT32 shape: 9", 8192), Fails(Reason::kRegionAbsent, "shrunk"));
  regions_.Sweep();
  EXPECT_TRUE(Own().List().empty());
}

TEST_F(SharedMemory, OutputsNeverOverlapAndLikeCallsGetLikeOffsets) {
  const std::shared_ptr<Region> region = Must(Own().Find("r"));
  std::mt19937 random(1);
  for (int model = 0; model < 200; ++model) {
    std::vector<Tensor> outputs;
    for (char i = 1; i <= 4; ++i) outputs.push_back(Vec(std::vector<int8_t>(random() % 4000, i)));
    std::array<std::array<std::optional<size_t>, 4>, 3> offsets;
    for (auto& of_call : offsets) {
      OutputArea area(region, 100, outputs.size());
      std::array<size_t, 4> order = {0, 1, 2, 3};
      std::shuffle(order.begin(), order.end(), random);
      for (const size_t i : order) of_call[i] = area.Store(i, outputs[i]);
      area.Remember(outputs);
      for (const size_t i : order) {
        if (!of_call[i]) continue;
        const std::string_view bytes = outputs[i].bytes();
        const std::span<char> stored = Must(region->Part(*of_call[i], bytes.size()));
        EXPECT_TRUE(*of_call[i] >= 100 && *of_call[i] % 64 == 0);
        EXPECT_EQ(std::string_view(stored.data(), stored.size()), bytes);
      }
    }
    EXPECT_EQ(offsets[1], offsets[2]);
    EXPECT_THAT(offsets[2], testing::Each(testing::Ne(std::nullopt)));
  }
}

}  // namespace
}  // namespace tensorops::server
