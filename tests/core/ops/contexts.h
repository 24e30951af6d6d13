#pragma once

#include <hwy/targets.h>

#include <functional>

#include "core/cpu/target.h"
#include "core/runtime/context.h"
#include "core/runtime/thread_pool.h"
#include "tests/cuda/devices.h"
#include "tests/support/matchers.h"

namespace tensorops {

// Runs `check` on the emulated device, and on the GPU if there is one.
inline void OnEveryDevice(ThreadPool& pool, const std::function<void(OpContext&)>& check) {
  // The cap makes chunks of 512 KiB. They are never destroyed, since CUDA shuts down first.
  static constexpr size_t kDeviceBytes = 64 * kMiB;
  static auto* const emulated =
      offload::OffloadTo(std::make_shared<offload::EmulatedDevice>(), kDeviceBytes).release();
  static auto* const real = offload::RealGpu().ok()
                                ? offload::OffloadTo(*offload::RealGpu(), kDeviceBytes).release()
                                : nullptr;
  for (offload::Offload* const device : {emulated, real}) {
    if (device == nullptr) continue;
    SCOPED_TRACE(device == real ? "the GPU" : "the emulated GPU");
    device->ResetCounts();
    OpContext context = offload::ContextOn(*device, &pool);
    check(context);
    EXPECT_EQ(device->counts().cpu_calls, 0) << device->last_fallback();
  }
}

// Runs `check` on every device, and on every instruction set that this machine has, with one thread
// and with several.
inline void OnEveryBackend(const std::function<void(OpContext&)>& check) {
  struct RestoreTargets {
    ~RestoreTargets() { hwy::SetSupportedTargetsForTest(0); }
  } const restore;
  ThreadPool pool("test", 3);
  OnEveryDevice(pool, check);
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    ASSERT_EQ(cpu::SimdTargetName(), hwy::TargetName(target));
    for (OpContext context : {OpContext(), OpContext(&pool)}) {
      SCOPED_TRACE(fmt::format("{}, {} threads", hwy::TargetName(target), context.threads()));
      check(context);
    }
  }
}

// A test with one context of each sort that an op must cope with.
class OpTest : public testing::Test {
 protected:
  static constexpr size_t kLimit = 4096;

  OpTest() { cancellation_.Cancel(); }

  static auto IsTooLarge(const std::string& field) { return Fails(Reason::kTooLarge, field); }
  static auto IsCancelled() { return Fails(absl::StatusCode::kCancelled, ""); }

  Cancellation cancellation_;
  OpContext plain_;
  OpContext limited_{nullptr, Budget(kLimit)};
  OpContext cancelled_{nullptr, Budget(), &cancellation_};
};

}  // namespace tensorops
