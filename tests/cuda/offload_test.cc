// The policy above a device, against one that injects faults.

#include <thread>

#include "core/calibration/startup.h"
#include "core/calibration/trials.h"
#include "core/ops/bucketize.h"
#include "core/ops/shuffle.h"
#include "tests/cuda/devices.h"

namespace tensorops::offload {
namespace {

using Code = absl::StatusCode;
using Kind = Workload::Kind;
using testing::ElementsAre;

constexpr size_t kNever = EmulatedDevice::kNever;

class OffloadTest : public testing::Test {
 protected:
  OffloadTest() { Start({.device_bytes = kMiB}); }

  void Start(Options options) {
    options.on_failure = [this](const absl::Status&, bool set_aside) {
      failures_.push_back(set_aside);
    };
    offload_.reset();
    device_ = std::make_shared<EmulatedDevice>();
    offload_ = Must(Offload::Create(device_, options));
  }

  // Runs the trial, checks its answer, and tells whether that came from the device.
  bool RanOnDevice(const Trial& trial) {
    const uint64_t before = offload_->counts().device_calls;
    EXPECT_EQ(Must(trial.Run(ContextOn(*offload_))), Must(trial.Run({}))) << trial.name;
    return offload_->counts().device_calls != before;
  }

  // Leaves the trial's first chunk in a stream of the device, which stays stalled.
  void CancelOnStalledDevice(const Trial& trial) {
    device_->SetFaults({.stalled = true});
    Cancellation cancellation;
    const std::jthread canceller([&] {
      while (device_->record().queued_steps == 0) std::this_thread::yield();
      cancellation.Cancel();
    });
    EXPECT_THAT(trial.Run(ContextOn(*offload_, nullptr, &cancellation)),
                Fails(Code::kCancelled, ""));
  }

  // An op that finds an abandoned lease polls it, and each poll moves the emulated device on.
  bool ComesBackFor(const Trial& trial) {
    for (int i = 0; i < 100; ++i) {
      if (RanOnDevice(trial)) return true;
    }
    return false;
  }

  // Each is 24 chunks long.
  const Trial search_ = AwkwardSearch(DType::kFloat, 4000, 3, 20);
  const Trial shuffle_ = TypicalTrial({Kind::kGather, 24, 48'000});
  std::shared_ptr<EmulatedDevice> device_;
  std::unique_ptr<Offload> offload_;
  // For each that was reported, whether it set the device aside.
  std::vector<bool> failures_;
};

TEST_F(OffloadTest, TheEmulatedDeviceDoesNothingUntilItIsPolled) {
  const auto host = Must(device_->Allocate(Memory::kPinned, 2));
  const auto memory = Must(device_->Allocate(Memory::kDevice, 1));
  const auto stream = Must(device_->NewStream());
  host.get()[0] = host.get()[1] = 'a';
  ASSERT_OK(stream->Copy(memory.get(), host.get(), 1));
  ASSERT_OK(stream->Copy(host.get() + 1, memory.get(), 1));
  host.get()[0] = 'b';
  EXPECT_EQ(host.get()[1], 'a');
  while (!Must(stream->IsIdle())) {
  }
  EXPECT_EQ(host.get()[1], 'b');
}

TEST_F(OffloadTest, ChunksOverlapOnFourStreamsAndTheirBytesAreCounted) {
  EXPECT_TRUE(RanOnDevice(search_));
  EXPECT_EQ(device_->record().kernels, 24);
  EXPECT_EQ(device_->record().most_busy_streams, 4);
  EXPECT_EQ(device_->record().queued_steps, 0);
  // The trees have 32, 8 and 1 leaves, and two words of header each.
  EXPECT_EQ(offload_->counts().uploaded_bytes, 48'000 + 4 * (32 + 8 + 1 + 6));
  EXPECT_EQ(offload_->counts().downloaded_bytes, 48'000);
}

TEST_F(OffloadTest, PreparedBoundariesUseTheDeviceToo) {
  OpContext context = ContextOn(*offload_);
  const auto prepared = Must(PreparedBoundaries::Flat(search_.boundaries[0], context.budget()));
  OpContext cpu;
  EXPECT_EQ(Must(prepared.Bucketize(context, search_.input)),
            Must(Bucketize(cpu, search_.input, search_.boundaries[0])));
  EXPECT_EQ(offload_->counts().device_calls, 1);
}

TEST_F(OffloadTest, MemoryIsTakenOnceAndWithinTheCap) {
  const Trial larger_than_the_cap = AwkwardSearch(DType::kDouble, 200'000, 1, 20);
  EXPECT_TRUE(RanOnDevice(larger_than_the_cap));
  for (int i = 0; i < 30; ++i) EXPECT_TRUE(RanOnDevice(shuffle_));
  EXPECT_EQ(device_->record().allocations, 2);
  EXPECT_EQ(device_->record().device_bytes, kMiB);
  EXPECT_EQ(device_->record().pinned_bytes, kMiB / 4);
}

TEST_F(OffloadTest, WhatDoesNotFitRunsOnTheCpuAndIsNoFailureOfTheDevice) {
  const Trial table = TypicalTrial({Kind::kGather, 64, kMiB});
  const Trial trees = AwkwardSearch(DType::kFloat, 10, 1, 140'000);
  for (const Trial& trial : {table, trees, table, trees}) EXPECT_FALSE(RanOnDevice(trial));
  EXPECT_THAT(offload_->last_fallback(), Fails(Code::kResourceExhausted, "the device is full"));
  EXPECT_EQ(offload_->counts().fallbacks, 4);
  EXPECT_EQ(offload_->counts().cpu_calls, 4);
  EXPECT_THAT(failures_, ElementsAre());
  EXPECT_TRUE(RanOnDevice(shuffle_));
}

TEST_F(OffloadTest, AnOpDoesNotQueueBehindOneThatWaitsForTheDevice) {
  Start({.device_bytes = kMiB, .timeout = std::chrono::hours(1)});
  device_->SetFaults({.stalled = true});
  const std::jthread waiting([&] { EXPECT_TRUE(RanOnDevice(search_)); });
  while (device_->record().queued_steps == 0) std::this_thread::yield();
  EXPECT_FALSE(RanOnDevice(shuffle_));
  EXPECT_THAT(offload_->last_fallback(), Fails(Code::kResourceExhausted, "busy"));
  device_->SetFaults({});
}

TEST_F(OffloadTest, AFailureAtAnyCallSpoilsNeitherThatAnswerNorTheNext) {
  // Its buffers lie otherwise, so the order within a stream would not shield it from stale work.
  const Trial next = AwkwardSearch(DType::kDouble, 700, 1, 3000);
  for (const Trial& trial : {search_, shuffle_}) {
    size_t calls = 0;
    for (;; ++calls) {
      SCOPED_TRACE(fmt::format("{} fails after {} calls", trial.name, calls));
      // With a lane to spare, the next op runs while the device still has the last one's work.
      Start({.device_bytes = kMiB, .lanes = 2});
      device_->SetFaults({.calls_before_failure = calls});
      if (RanOnDevice(trial)) break;
      EXPECT_EQ(offload_->counts().fallbacks, 1);
      EXPECT_TRUE(RanOnDevice(next));
    }
    EXPECT_EQ(calls, device_->record().calls);
  }
}

TEST_F(OffloadTest, AShuffleThatFallsBackStillGivesItsPermutation) {
  const ShuffleOptions options = {.seed = {3, 4}, .return_permutation = true};
  OpContext cpu;
  const ShuffleResult expected = Must(StatelessShuffle(cpu, shuffle_.input, options));
  device_->SetFaults({.calls_before_failure = 40});
  OpContext context = ContextOn(*offload_);
  const ShuffleResult actual = Must(StatelessShuffle(context, shuffle_.input, options));
  EXPECT_EQ(offload_->counts().fallbacks, 1);
  EXPECT_EQ(actual.output, expected.output);
  EXPECT_EQ(actual.permutation, expected.permutation);
}

TEST_F(OffloadTest, ADeviceThatKeepsFailingIsSetAside) {
  device_->SetFaults({.calls_before_failure = 9, .failures = kNever});
  for (int i = 0; i < Offload::kFailuresToSetAside; ++i) {
    EXPECT_TRUE(offload_->usable());
    EXPECT_FALSE(RanOnDevice(search_));
  }
  EXPECT_FALSE(offload_->usable());
  EXPECT_THAT(failures_, ElementsAre(false, false, true));

  const size_t calls = device_->record().calls;
  EXPECT_FALSE(RanOnDevice(search_));
  EXPECT_EQ(device_->record().calls, calls);
  EXPECT_EQ(offload_->counts().fallbacks, 3);
  EXPECT_EQ(offload_->counts().cpu_calls, 4);
}

TEST_F(OffloadTest, FailuresWithSuccessesBetweenThemDoNotSetItAside) {
  for (int i = 0; i < 10 * Offload::kFailuresToSetAside; ++i) {
    device_->SetFaults({.calls_before_failure = 9});
    EXPECT_FALSE(RanOnDevice(search_));
    EXPECT_TRUE(ComesBackFor(search_));
  }
  EXPECT_EQ(failures_, std::vector<bool>(10 * Offload::kFailuresToSetAside, false));
}

TEST_F(OffloadTest, ADeviceThatDoesNotAnswerIsSetAsideAtOnce) {
  Start({.device_bytes = kMiB, .timeout = std::chrono::milliseconds(5)});
  device_->SetFaults({.stalled = true});
  EXPECT_FALSE(RanOnDevice(search_));
  EXPECT_THAT(offload_->last_fallback(), Fails(Code::kUnavailable, "has not answered for 0.005 s"));
  EXPECT_THAT(failures_, ElementsAre(true));
}

TEST_F(OffloadTest, ACancelledOpLeavesAtOnceAndItsLeaseWaitsForTheDevice) {
  Start({.device_bytes = kMiB, .timeout = std::chrono::hours(1)});
  CancelOnStalledDevice(search_);
  EXPECT_EQ(offload_->counts().fallbacks, 0);
  EXPECT_FALSE(RanOnDevice(shuffle_));
  device_->SetFaults({});
  EXPECT_TRUE(ComesBackFor(shuffle_));
  EXPECT_THAT(failures_, ElementsAre());
}

TEST_F(OffloadTest, AStallThatOnlyCancelledOpsHaveMetSetsItAsideToo) {
  Start({.device_bytes = kMiB, .timeout = std::chrono::milliseconds(20)});
  device_->SetFaults({.stalled = true});
  Cancellation cancellation;
  const auto leave_work = [&](Transfer& transfer) {
    cancellation.set_deadline(Cancellation::Clock::now() + std::chrono::milliseconds(5));
    return transfer.Upload("work", transfer.resident());
  };
  while (device_->record().queued_steps == 0) {
    offload_->TryRun(ContextOn(*offload_, nullptr, &cancellation), {}, {4, 0}, leave_work)
        .IgnoreError();
  }
  std::this_thread::sleep_for(std::chrono::milliseconds(21));
  EXPECT_FALSE(RanOnDevice(search_));
  EXPECT_THAT(failures_, ElementsAre(true));
}

TEST_F(OffloadTest, TellsBeforehandWhichInputsNeverTouchTheDevice) {
  EXPECT_TRUE(offload_->MayTake(4));
  EXPECT_FALSE(offload_->MayTake(0));
  offload_->OffloadOnlyPast({{Kind::kGather, 1, std::nullopt}, {Kind::kSearch4, 1, kMiB}});
  EXPECT_TRUE(offload_->MayTake(kMiB));
  EXPECT_FALSE(offload_->MayTake(kMiB - 1));
  EXPECT_FALSE(RanOnDevice(search_));
  EXPECT_FALSE(RanOnDevice(shuffle_));
  EXPECT_EQ(device_->record().calls, 0);
}

TEST_F(OffloadTest, TheDeviceDoesNotChangeWhatFitsABudget) {
  const Trial narrow_rows = TypicalTrial({Kind::kGather, 4, 4000});
  for (const Trial& trial : {search_, shuffle_, narrow_rows}) {
    for (size_t limit = 1000; limit < 70'000; limit += 3000) {
      const OpContext cpu(nullptr, Budget(limit));
      OpContext device = cpu;
      device.set_offload(offload_.get());
      EXPECT_EQ(trial.Run(device).status(), trial.Run(cpu).status());
    }
  }
}

TEST_F(OffloadTest, StartUpNamesWhatIsWrong) {
  EXPECT_THAT(Offload::Create(device_, {.device_bytes = 1024}), IsInvalid("at least 262144"));
  device_->SetFaults({.calls_before_failure = 50});
  EXPECT_THAT(CheckKernels(*offload_, nullptr),
              Fails(Code::kInternal, "did not run on the device: injected failure"));
  device_->SetFaults({.out_of_memory = true});
  EXPECT_THAT(Offload::Create(device_, {}), Fails(Code::kInternal, "lack of memory"));
}

TEST_F(OffloadTest, TheStartUpCheckFindsOneWrongBitInItsFirstOrLastKernel) {
  ASSERT_OK(CheckKernels(*offload_, nullptr));
  const size_t kernels = device_->record().kernels;
  device_->SetFaults({.kernels_before_wrong_bit = 0});
  EXPECT_THAT(CheckKernels(*offload_, nullptr),
              Fails(Code::kInternal,
                    "Bucketize of DT_FLOAT by 100 boundaries differs from the CPU's at byte 2047"));
  device_->SetFaults({.kernels_before_wrong_bit = kernels - 1});
  EXPECT_THAT(CheckKernels(*offload_, nullptr), Fails(Code::kInternal, "48-byte rows differs"));
}

TEST_F(OffloadTest, OnlyWorkPastAMeasuredCrossoverIsOffloaded) {
  Start({.device_bytes = 8 * kMiB});
  // The device wins searches of floats by 100 boundaries from 1 MiB.
  // It is a shade faster at shuffles, and wins only small searches of doubles.
  const auto model = [](const Workload& work, bool on_device, auto) -> absl::StatusOr<double> {
    if (!on_device) return 1;
    if (work.kind == Kind::kGather) return 0.95;
    if (work.kind == Kind::kSearch8) return work.input_bytes < 4 * kMiB ? 0.5 : 2;
    return work.kind == Kind::kSearch4 && work.weight == 100 && work.input_bytes >= kMiB ? 0.5 : 2;
  };
  const std::vector<Crossover> crossovers = Must(MeasureCrossovers(*offload_, nullptr, model));
  EXPECT_EQ(DescribeWins(crossovers),
            "Bucketize of 4-byte values with 100 boundaries from 1024 KiB");

  offload_->OffloadOnlyPast(crossovers);
  EXPECT_TRUE(RanOnDevice(TypicalTrial({Kind::kSearch4, 100, kMiB})));
  EXPECT_TRUE(RanOnDevice(TypicalTrial({Kind::kSearch4, 3999, kMiB})));
  for (const Workload& work : {Workload{Kind::kSearch4, 100, kMiB - 4},
                               {Kind::kSearch4, 99, kMiB},
                               {Kind::kSearch4, 4000, kMiB},
                               {Kind::kSearch4, 1, kMiB},
                               {Kind::kSearch8, 100, kMiB},
                               {Kind::kColumnSearch4, 100, kMiB},
                               {Kind::kGather, 256, kMiB}}) {
    EXPECT_FALSE(RanOnDevice(TypicalTrial(work)));
  }
  EXPECT_EQ(offload_->counts().fallbacks, 0);
  EXPECT_FALSE(DeviceWins(crossovers, {Kind::kSearch4, 100, kMiB, /*extra_bytes=*/2 * kMiB}));
}

TEST_F(OffloadTest, AFailureWhileMeasuringIsNotTakenForATiming) {
  device_->SetFaults({.calls_before_failure = 0});
  EXPECT_THAT(MeasureCrossovers(*offload_, nullptr), Fails(Code::kInternal, "injected failure"));
}

TEST(Arena, ReusesGapsAndKeepsAlignment) {
  const std::shared_ptr<char> memory(new char[1000], std::default_delete<char[]>());
  Arena arena(memory, 1000);
  const std::span first = arena.Take(1);
  const std::span second = arena.Take(257);
  EXPECT_EQ(second.data(), memory.get() + 256);
  EXPECT_TRUE(arena.Take(233).empty());
  EXPECT_EQ(arena.Take(232).data(), memory.get() + 768);
  arena.Return(first);
  EXPECT_TRUE(arena.Take(257).empty());
  arena.Return(second);
  EXPECT_EQ(arena.Take(768).data(), memory.get());
  EXPECT_TRUE(arena.Take(1).empty());
}

}  // namespace
}  // namespace tensorops::offload
